"""The scores of a replay, and pass^k for stored trials."""
