"""Shadow work shared through Kafka, which only says who does it: the store says what is left."""
