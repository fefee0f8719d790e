"""What the span receiver and the shadow queue share: one Kafka consumer, and topic set-up."""
