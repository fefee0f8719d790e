"""OTLP from Kafka: a consumer group, its dead letters and its lag."""
