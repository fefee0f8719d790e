"""Limits on the size of JSON and protobuf, checked before they are parsed."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from shadowloop.records.errors import TooLarge
from shadowloop.server.config.store import (
    MAX_ENVELOPE_BYTES,
    MAX_REQUEST_BYTES,
    MAX_REQUEST_JSON_VALUES,
    MAX_REQUEST_SPANS,
    MAX_SPAN_BYTES,
    MAX_SPAN_FIELDS,
    MIB,
)

_UP_TO_LONE_SURROGATE = re.compile(
    rb"(?:[^\\]++|\\ud[89ab]\w\w\\ud[c-f]\w\w|\\(?!ud[89a-f]\w\w).)*+\\u(\w{4})",
    re.IGNORECASE | re.DOTALL,
)
_BEFORE_A_VALUE = b",[{"
_CHUNK_BYTES = 2**20

SMALL_SPAN_BYTES = 2 * MAX_SPAN_FIELDS
"""A span up to this size cannot exceed a limit, so `excess_of` need not read it."""

_MAX_OUTER_FIELDS = 8 * MAX_REQUEST_SPANS  # each may have its own resource and scope
_RESOURCES, _SCOPES, _ENTRIES = 1, 2, 2  # the numbers of these fields, for spans and logs alike
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_TOO_MANY = f"the request has over {MAX_REQUEST_SPANS:,} spans or logs; send smaller batches"


def load_json(data: bytes, max_values: int = MAX_REQUEST_JSON_VALUES) -> object:
    """Parse JSON. A lone surrogate becomes U+FFFD.

    Raises `orjson.JSONDecodeError` or `TooLarge`.
    """
    if len(data) > max_values and _has_more_values(data, max_values):
        raise TooLarge(f"the JSON has over {max_values:,} values; split it into smaller parts")
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    repaired, position = bytearray(data), 0
    while found := _UP_TO_LONE_SURROGATE.match(data, position):
        position = found.end()
        repaired[found.start(1) : position] = b"fffd"
    return orjson.loads(repaired)


def check_bytes(size: int) -> None:
    """Raise `TooLarge` if a request of this size is over the limit."""
    if size > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES // MIB} MiB"
        raise TooLarge(f"the request is over {limit}, decompressed; send smaller batches")


def check_entries(entries: int) -> None:
    """Raise `TooLarge` if a request has too many spans or logs."""
    if entries > MAX_REQUEST_SPANS:
        raise TooLarge(_TOO_MANY)


def check_envelope(size: int, total: int) -> None:
    """Raise `TooLarge` if this envelope, or the `total` of those so far, is too large."""
    if size > MAX_ENVELOPE_BYTES:
        limit = f"{MAX_ENVELOPE_BYTES // 2**10} KiB"
        raise TooLarge(f"a resource with its scope is over {limit}; put large values on spans")
    if total > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES // MIB} MiB"
        raise TooLarge(f"the resources, once for each scope, are over {limit}; send less at a time")


def check_protobuf(request: bytes) -> None:
    """Raise `TooLarge` if a request is over a limit. The parser refuses what is malformed."""
    wire = _WireReader(request, _MAX_OUTER_FIELDS)
    entries = envelopes = 0
    try:
        for resource in wire.split(_RESOURCES, 0, len(request))[0]:
            scopes, resource_bytes = wire.split(_SCOPES, *resource)
            for scope in scopes:
                found, scope_bytes = wire.split(_ENTRIES, *scope)
                entries += len(found)
                envelopes += resource_bytes + scope_bytes
                check_entries(entries)
                check_envelope(resource_bytes + scope_bytes, envelopes)
    except _TooManyFields:
        raise TooLarge(_TOO_MANY) from None


def excess_of(body: bytes, descriptor: Any) -> str | None:
    """Return why a span or log with this protobuf descriptor is too large, or None."""
    if len(body) > MAX_SPAN_BYTES:
        return f"it is over {MAX_SPAN_BYTES // MIB} MiB"
    wire = _WireReader(body, MAX_SPAN_FIELDS)
    pending = [(descriptor, 0, len(body))]
    try:
        while pending:
            descriptor, *bounds = pending.pop()
            known = descriptor.fields_by_number
            for number, start, end in wire.fields(*bounds):
                if start < end and number in known and (inner := known[number].message_type):
                    pending.append((inner, start, end))
    except _TooManyFields:
        return f"it has over {MAX_SPAN_FIELDS:,} fields (an attribute takes four)"
    return None


def _has_more_values(data: bytes, limit: int) -> bool:
    """Return whether the JSON has more than `limit` values, without parsing it.

    Three bytes can become a Python object of a hundred.
    """
    if sum(map(data.count, _BEFORE_A_VALUE)) <= limit:
        return False
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    values, was_in_string = 0, False
    for start in range(0, len(text), _CHUNK_BYTES):
        part = text[start : start + _CHUNK_BYTES]
        in_string = np.logical_xor.accumulate(part == ord('"')) ^ was_in_string
        outside = part[~in_string].tobytes()
        values += sum(map(outside.count, _BEFORE_A_VALUE))
        was_in_string = in_string[-1]
        if values > limit:
            return True
    return False


class _TooManyFields(Exception):
    pass


class _WireReader:
    """Reads only the tags and lengths of protobuf fields, and no more than `limit` of them."""

    def __init__(self, data: bytes, limit: int) -> None:
        self._data = data
        self._left = limit

    def split(self, wanted: int, start: int, end: int) -> tuple[list[tuple[int, int]], int]:
        """Return the bounds of a message's fields of this number, and the size of its others."""
        found, others = [], 0
        for number, first, last in self.fields(start, end):
            if number == wanted:
                found.append((first, last))
            else:
                others += last - first
        return found, others

    def fields(self, at: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield the number, start and end of each length-delimited field of a message."""
        while at < end:
            self._left -= 1
            if self._left < 0:
                raise _TooManyFields
            tag, at = self._varint(at)
            if tag & 7 == _DELIMITED:
                length, start = self._varint(at)
                at = start + length
                yield tag >> 3, start, min(at, end)
            elif tag & 7 == _VARINT:
                _, at = self._varint(at)
            else:
                at += _FIXED_BYTES.get(tag & 7, 0)

    def _varint(self, at: int) -> tuple[int, int]:
        value = shift = 0
        for byte in self._data[at : at + 10]:
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        return value, at + shift // 7
