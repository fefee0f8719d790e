"""The wiring of `serve`."""
