"""Queries behind the lists of agents, runs and trials."""
