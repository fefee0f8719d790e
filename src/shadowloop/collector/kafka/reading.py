"""A message's bytes to facts, by the receivers' rules. No header says which encoding they have."""

import codecs
import re

import orjson

from shadowloop.ingest.json_bytes import load_json
from shadowloop.ingest.otlp import SpanBatch, read_protobuf
from shadowloop.ingest.otlp_json import read_json_request, signal_of
from shadowloop.ingest.sizes import check_bytes
from shadowloop.records.errors import InputError

_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_FIRST_FIELD = b"\n"  # how every request begins in protobuf


def read_message(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    """`kind` is what its topic holds. Raises `InputError` where nothing of it can be used."""
    check_bytes(len(body))
    batch = _from_json(body, kind) if _JSON_OBJECT.match(body) else _from_protobuf(body, kind)
    if batch.kind == "span" and batch.rejected and not batch.accepted:
        [(reason, _)] = batch.rejected.most_common(1)
        raise InputError(f"none of its spans is valid: {reason}")
    return batch


def _from_json(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    try:
        document = load_json(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if body.startswith(_FIRST_FIELD):  # and its length, in protobuf, reads as a brace
            return _from_protobuf(body, kind)
        raise InputError(f"the body is not valid JSON: {error}") from None
    signal = signal_of(document)
    if document and signal is None:
        raise InputError(f'the body is JSON without "{kind.json_keys[0][0]}"')
    return read_json_request(document, signal or kind)


def _from_protobuf(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    batch = read_protobuf(body, kind)
    # Much that is no request parses as one with unknown fields.
    if body and not (body.startswith(_FIRST_FIELD) or batch.accepted or batch.rejected):
        raise InputError("the body is not an OTLP export request in protobuf")
    return batch
