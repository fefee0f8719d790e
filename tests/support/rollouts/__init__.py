"""Planted candidates whose right verdicts are known, and the rollouts that try them."""
