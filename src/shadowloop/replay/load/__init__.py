"""The condition `load`: many large conversations at once, none of which may see another."""
