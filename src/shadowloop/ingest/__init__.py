"""Bytes to facts: OTLP requests and files of transcripts."""
