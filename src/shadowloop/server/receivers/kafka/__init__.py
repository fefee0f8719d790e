"""The receiver of OTLP from Kafka."""
