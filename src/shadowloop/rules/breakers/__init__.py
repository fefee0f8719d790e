"""The breaker rules, which tell a runaway from healthy work. `monitor` is the entry point."""
