"""The rules that tell a runaway from healthy work."""
