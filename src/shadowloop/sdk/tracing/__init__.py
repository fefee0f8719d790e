"""The spans of a run in progress."""
