"""A scripted support agent that goes through the real SDK, collector and mirror."""
