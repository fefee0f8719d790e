"""Breakers, comparison and prices: pure functions of records."""
