"""Turning spans, transcripts and decisions into runs. These are pure functions."""
