"""The path of finished spans to a collector or to Kafka."""
