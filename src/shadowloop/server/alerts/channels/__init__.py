"""The kinds of channel that alerts are sent to."""
