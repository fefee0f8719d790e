"""The OTLP receiver and the wiring of `serve`."""
