"""`/metrics`: figures on the agents and on the collector, for Prometheus."""
