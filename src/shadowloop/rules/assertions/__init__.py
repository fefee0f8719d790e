"""Assertions on how an agent behaves. Each is a check that follows a conversation's events."""
