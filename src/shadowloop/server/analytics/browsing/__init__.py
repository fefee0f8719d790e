"""The queries behind the lists of agents, runs and trials, and behind one run's page."""
