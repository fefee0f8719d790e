"""Queries on the derived tables."""
