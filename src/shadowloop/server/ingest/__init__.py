"""Turning requests and files into facts.

A receiver passes a request's body to `otlp` (protobuf) or `otlp_json`. They check it against
`limits`, and return a `SpanBatch` with one fact for each valid span. `masking` then hides secrets
and personal data, and the receiver commits the facts to `storage`. A span is not interpreted here:
that is the work of `normalize`.

`importer` does the same for the files of `shadowloop import`, and `decisions` reads what human
operators did.
"""
