"""One adapter for each convention of span attributes. Each translates to the GenAI conventions."""
