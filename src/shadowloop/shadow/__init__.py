"""Mirroring recorded steps to a candidate model."""
