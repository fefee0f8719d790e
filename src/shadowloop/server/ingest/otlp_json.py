"""Reading OTLP in JSON: the specification's form, protobuf's own, and Grafana Tempo's."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, EncodeError, Message
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from shadowloop.records import attributes
from shadowloop.records.errors import InputError
from shadowloop.server.ingest.limits import check_entries, check_envelope
from shadowloop.server.ingest.otlp import LogBatch, SpanBatch

_Object = dict[str, Any]

_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_HEX = re.compile(r"(?:[0-9a-fA-F]{2})+")
_MALFORMED = (json_format.ParseError, DecodeError, EncodeError, TypeError, OverflowError)
_FAILED_FIELD = re.compile(r"Failed to parse (\w+) field: ")


def signal_of(document: object) -> type[SpanBatch] | None:
    """Return the kind of batch for a saved document: traces, logs, or None for neither."""
    keys = document.keys() if isinstance(document, dict) else ()
    return next(
        (kind for kind in (SpanBatch, LogBatch) if any(key in keys for key in kind.json_keys[0])),
        None,
    )


def read_json_request(document: object, kind: type[SpanBatch]) -> SpanBatch:
    """Read a request. Unlike a file, it has a limit on the number of its spans."""
    check_entries(sum(len(entries) for _, _, entries in _scopes(document, kind)))
    return read_json(document, kind=kind)


def read_json(
    document: object, agent: str | None = None, kind: type[SpanBatch] = SpanBatch
) -> SpanBatch:
    """Read a parsed document. `agent` is kept with the resource, for spans that name none."""
    batch, envelopes = kind(), 0
    last, resource = None, b""
    for resource_spans, scope_spans, entries in _scopes(document, kind):
        if resource_spans is not last:
            last, resource = resource_spans, _resource(resource_spans, agent)
        envelope = resource + _scope(scope_spans)  # Protobuf reads the two as one message.
        envelopes += len(envelope)
        check_envelope(len(envelope), envelopes)
        for raw in entries:
            try:
                batch.read(_encode(_with_base64_ids(raw), kind.message()), envelope)
            except _MALFORMED as error:
                batch.rejected[f"the {kind.kind} is malformed: {_describe_error(error)}"] += 1
    return batch


def _scopes(
    document: object, kind: type[SpanBatch]
) -> Iterator[tuple[_Object, _Object, list[Any]]]:
    """Yield the resource, the scope and the entries of each scope that has any."""
    resources, scopes, entries = kind.json_keys
    if not isinstance(document, dict):
        raise InputError(f'expected a JSON object with "{resources[0]}"')
    for resource_spans in _objects(document, *resources):
        for scope_spans in _objects(resource_spans, *scopes):
            if listed := _list(scope_spans, *entries):
                yield resource_spans, scope_spans, listed


def _resource(resource_spans: _Object, agent: str | None) -> bytes:
    part = _envelope_part({key: resource_spans.get(key) for key in ("resource", "schemaUrl")})
    if agent:
        part.resource.attributes.add(key=attributes.IMPORTED_AGENT).value.string_value = agent
    return part.SerializeToString()


def _scope(scope_spans: _Object) -> bytes:
    scope = scope_spans.get("scope") or scope_spans.get("instrumentationLibrary")
    scopes = [{"scope": scope, "schemaUrl": scope_spans.get("schemaUrl")}]
    return _envelope_part({"scopeSpans": scopes}).SerializeToString()


def _envelope_part(raw: _Object) -> ResourceSpans:
    try:
        return ResourceSpans.FromString(_encode(raw, ResourceSpans()))
    except _MALFORMED as error:
        raise InputError(f"a resource or scope is malformed: {_describe_error(error)}") from None


def _describe_error(error: Exception) -> str:
    """Return the field that is wrong, without the value that protobuf's parser quotes.

    Reasons are stored and logged apart from any trace, where no erasure finds them.
    """
    if not isinstance(error, json_format.ParseError):
        return str(error)[:200]
    message, fields, position = str(error), [], 0
    while found := _FAILED_FIELD.match(message, position):
        fields.append(found[1])
        position = found.end()
    place = f'"{".".join(fields)[:200]}"' if fields else "a field"
    return f"{place} has a value that OTLP does not allow there"


def _encode(raw: _Object, message: Message) -> bytes:
    return json_format.ParseDict(raw, message, ignore_unknown_fields=True).SerializeToString()


def _with_base64_ids(raw: object) -> _Object:
    """Return a span or a link with its ids in base64, as protobuf's parser wants them.

    The specification writes ids in hex. Base64 of 8 or 16 bytes ends in `=`, so is never hex.
    """
    if not isinstance(raw, dict):
        raise TypeError("expected an object")
    converted = dict(raw)
    for key in _ID_KEYS:
        if isinstance(value := raw.get(key), str) and _HEX.fullmatch(value):
            converted[key] = base64.b64encode(bytes.fromhex(value)).decode()
    if isinstance(links := raw.get("links"), list):
        converted["links"] = [_with_base64_ids(link) for link in links]
    return converted


def _list(parent: _Object, *keys: str) -> list[Any]:
    key = next((key for key in keys if parent.get(key) is not None), None)
    if key is not None and not isinstance(parent[key], list):
        raise InputError(f'"{key}" must be a list')
    return parent[key] if key else []


def _objects(parent: _Object, *keys: str) -> list[_Object]:
    entries = _list(parent, *keys)
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'each entry of "{keys[0]}" must be an object')
    return entries
