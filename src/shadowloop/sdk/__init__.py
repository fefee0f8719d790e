"""Decorators that record an agent's loop as spans, and their export."""
