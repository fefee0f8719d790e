"""Kafka's clients, and the export through one. Imported only where Kafka is asked for."""
