"""Assembly: turning facts into the derived tables."""
