"""Detection and masking of secrets and personal data."""
