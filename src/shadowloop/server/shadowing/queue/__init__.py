"""Sharing shadow work among processes through a Kafka topic."""
