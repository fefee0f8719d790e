"""Conditions that vary the user's side of a case."""
