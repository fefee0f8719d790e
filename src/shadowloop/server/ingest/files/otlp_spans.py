"""Building OTLP JSON from the records that a tracing back end exports."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from shadowloop.formats.values import fields, json_text, parse_json, text
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.server.ingest.files.file_format import Located

Json = dict[str, Any]

_HEX = re.compile(r"[0-9a-f]+")
_PARENT_IS_REMOTE = 0x300
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LEAST_TIME_NS = 10**17  # In 1973. A smaller number is in a coarser unit.


def otlp_document(spans: list[Json], resource: Mapping[str, Any], scope: str = "") -> Json:
    """Return the document for spans of one resource and one instrumentation."""
    scopes = [{"scope": {"name": scope}, "spans": spans}]
    return {"resourceSpans": [{"resource": {"attributes": _pairs(resource)}, "scopeSpans": scopes}]}


def otlp_span(
    *,
    trace_id: object,
    span_id: object,
    parent_id: object,
    name: object,
    start: object,
    end: object,
    attributes: Mapping[str, Any],
    error: str | None = None,
    events: Iterable[tuple[object, object, Mapping[str, Any]]] = (),
    kind: str = "internal",
    is_final: bool = False,
) -> Json:
    """Return a span. Its ids may have any form, and its times any that `time_ns` reads.

    Args:
        error: The status message of a span that failed, which may be empty.
        events: The name, the time and the attributes of each.
        is_final: Whether its run is complete without its parent, which the export may lack.
    """
    if not trace_id or not span_id:
        raise InputError("a span has no id, or no trace id")
    return {
        "traceId": hex_id(trace_id, 32),
        "spanId": hex_id(span_id, 16),
        "parentSpanId": hex_id(parent_id, 16) if parent_id else "",
        "name": text(name) or "",
        "kind": f"SPAN_KIND_{kind.upper()}",
        "flags": _PARENT_IS_REMOTE if is_final else 0,
        "startTimeUnixNano": time_ns(start),
        "endTimeUnixNano": time_ns(end),
        "attributes": _pairs(attributes),
        "status": {} if error is None else {"code": "STATUS_CODE_ERROR", "message": error},
        "events": [
            {"name": text(title) or "", "timeUnixNano": time_ns(at), "attributes": _pairs(values)}
            for title, at, values in events
        ],
    }


def hex_id(given: object, digits: int) -> str:
    """Return an id in hex. One that came from OpenTelemetry stays the same, and others are hashed.

    So a span that was also received live is not stored as a second one.
    """
    plain = str(given).lower().removeprefix("0x").removeprefix("tr-").replace("-", "")
    if len(plain) <= digits and _HEX.fullmatch(plain):
        return plain.zfill(digits)
    try:
        decoded = base64.b64decode(str(given), validate=True).hex()
    except (binascii.Error, ValueError):
        decoded = ""
    return decoded if len(decoded) == digits else derive_id(str(given))[:digits].zfill(digits)


def time_ns(given: object) -> int:
    """Return a time in Unix nanoseconds, or 0 if there is none.

    It is ISO 8601 text, in UTC if it has no zone, or a Unix time in any unit down to nanoseconds.
    """
    if not given or given == "NaT":
        return 0
    number = parse_json(given)
    if isinstance(number, (int, float)) and number > 0:
        while number < _LEAST_TIME_NS:
            number *= 1000
        return int(number)
    try:
        time = datetime.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"{str(given)[:40]!r} is not a time") from None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _EPOCH.resolution * 1000


def records(values: Iterator[Located], *wrappers: str, column: str = "") -> Iterator[Located]:
    """Yield the records in a file's values, each of which is one or holds many.

    Args:
        wrappers: The keys under which an API's response lists records.
        column: A column that shows the default JSON of pandas, which is an object for each column.
    """
    for located in values:
        value = located.value
        if not isinstance(value, dict):
            raise InputError(f"{located.location}: expected an object")
        listed = next((value[key] for key in wrappers if isinstance(value.get(key), list)), None)
        if isinstance(index := value.get(column), dict):
            listed = [{name: fields(value[name]).get(row) for name in value} for row in index]
        if listed is None:
            yield located
            continue
        entries = (
            Located(f"{located.location}, record {number}", entry)
            for number, entry in enumerate(listed, start=1)
        )
        yield from records(entries, *wrappers)


def _pairs(values: Mapping[str, Any]) -> list[Json]:
    return [
        {"key": key, "value": _any_value(value)}
        for key, value in values.items()
        if value is not None
    ]


def _any_value(value: object) -> Json:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int) and abs(value) < 2**63:
        return {"intValue": value}
    if isinstance(value, float):
        return {"doubleValue": value}
    if isinstance(value, list) and all(isinstance(item, (str, int, float)) for item in value):
        return {"arrayValue": {"values": [_any_value(item) for item in value]}}
    return {"stringValue": json_text(value)}
