"""The formats of the JSON files that `shadowloop import` reads.

Each format is an adapter that turns a file's JSON values into transcripts or OTLP JSON documents.
To add one, write a module with a `FileFormat`, and list it in `registry.FORMATS`.
"""
