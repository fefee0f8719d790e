"""Spans to the collector, as OTLP over HTTP."""
