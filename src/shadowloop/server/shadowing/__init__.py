"""Mirroring recorded runs to candidates."""
