"""Drift: what has moved in an agent's traffic."""
