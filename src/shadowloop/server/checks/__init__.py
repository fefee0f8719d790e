"""Assertions and judgements that only the server applies. They are pure functions."""
