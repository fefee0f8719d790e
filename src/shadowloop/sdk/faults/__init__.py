"""Put a fault in place of a tool's answer. Only a replay and a test load any of this."""
