"""OTLP traces in JSON to facts: the specification's form, protobuf's own, and Grafana Tempo's."""

import base64
import re
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, EncodeError, Message
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from shadowloop.ingest.otlp import SpanBatch
from shadowloop.ingest.otlp_logs import LogBatch
from shadowloop.records import attributes
from shadowloop.records.errors import InputError

_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_HEX = re.compile(r"(?:[0-9a-fA-F]{2})+")
_MALFORMED = (json_format.ParseError, DecodeError, EncodeError, TypeError, OverflowError)


def signal_of(document: object) -> type[SpanBatch] | None:
    """Whether a saved document holds traces, logs or neither."""
    keys = document.keys() if isinstance(document, dict) else ()
    return next(
        (kind for kind in (SpanBatch, LogBatch) if any(key in keys for key in kind.json_keys[0])),
        None,
    )


def read_json(
    document: object, agent: str | None = None, kind: type[SpanBatch] = SpanBatch
) -> SpanBatch:
    """`agent` is kept with the resource, for runs whose spans name none."""
    resources, scopes, entries = kind.json_keys
    if not isinstance(document, dict):
        raise InputError(f'expected a JSON object with "{resources[0]}"')
    batch = kind()
    for resource_spans in _objects(document, *resources):
        for scope_spans in _objects(resource_spans, *scopes):
            envelope = _envelope(resource_spans, scope_spans, agent)
            for raw in _list(scope_spans, *entries):
                try:
                    body = _encode(_with_base64_ids(raw), kind.message())
                    batch.add(kind.message.FromString(body), body, envelope)
                except _MALFORMED as error:
                    batch.rejected[f"the {kind.kind} is malformed: {str(error)[:200]}"] += 1
    return batch


def _envelope(
    resource_spans: dict[str, Any], scope_spans: dict[str, Any], agent: str | None
) -> bytes:
    scope = scope_spans.get("scope") or scope_spans.get("instrumentationLibrary")
    envelope = {
        "resource": resource_spans.get("resource"),
        "schemaUrl": resource_spans.get("schemaUrl"),
        "scopeSpans": [{"scope": scope, "schemaUrl": scope_spans.get("schemaUrl")}],
    }
    try:
        parsed = ResourceSpans.FromString(_encode(envelope, ResourceSpans()))
    except _MALFORMED as error:
        raise InputError(f"a resource or scope is malformed: {str(error)[:200]}") from None
    if agent:
        parsed.resource.attributes.add(key=attributes.IMPORTED_AGENT).value.string_value = agent
    return parsed.SerializeToString()


def _encode(raw: dict[str, Any], message: Message) -> bytes:
    return json_format.ParseDict(raw, message, ignore_unknown_fields=True).SerializeToString()


def _with_base64_ids(raw: object) -> dict[str, Any]:
    """The specification writes ids in hex. Base64 of 8 or 16 bytes ends in `=`, so is never hex."""
    if not isinstance(raw, dict):
        raise TypeError("expected an object")
    converted = dict(raw)
    for key in _ID_KEYS:
        if isinstance(value := raw.get(key), str) and _HEX.fullmatch(value):
            converted[key] = base64.b64encode(bytes.fromhex(value)).decode()
    if isinstance(links := raw.get("links"), list):
        converted["links"] = [_with_base64_ids(link) for link in links]
    return converted


def _list(parent: dict[str, Any], *keys: str) -> list[Any]:
    key = next((key for key in keys if parent.get(key) is not None), None)
    if key is not None and not isinstance(parent[key], list):
        raise InputError(f'"{key}" must be a list')
    return parent[key] if key else []


def _objects(parent: dict[str, Any], *keys: str) -> list[dict[str, Any]]:
    entries = _list(parent, *keys)
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'each entry of "{keys[0]}" must be an object')
    return entries
