"""Codecs for each model API's wire format.

A `parse_*` function turns wire data into the records of `records.messages`, and a `dump_*` function
does the reverse. Parsers accept dicts and the client libraries' objects alike, and treat a value of
the wrong type as absent.
"""
