"""Spans to Kafka messages: one trace each, and under a size."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.sdk.otlp.encoding import encode

_FRAMING_BYTES = 200  # the key, and the headers of a record and of its batch


class Parcel(NamedTuple):
    """`key` is the trace id in hex, as the Collector's exporter writes it."""

    key: bytes
    body: bytes
    spans: Sequence[ReadableSpan]

    def halves(self, limit_bytes: int) -> Iterator["Parcel"]:
        middle = len(self.spans) // 2
        yield from _parcels(self.key, self.spans[:middle], limit_bytes)
        yield from _parcels(self.key, self.spans[middle:], limit_bytes)


def pack(spans: Iterable[ReadableSpan], limit_bytes: int) -> Iterator[Parcel]:
    """A span that is over the limit by itself goes alone: compressed, it may still fit."""
    traces = defaultdict(list)
    for span in spans:
        traces[span.context.trace_id].append(span)
    for trace_id, together in traces.items():
        yield from _parcels(b"%032x" % trace_id, together, limit_bytes)


def _parcels(key: bytes, spans: Sequence[ReadableSpan], limit_bytes: int) -> Iterator[Parcel]:
    parcel = Parcel(key, encode(spans), spans)
    if len(spans) > 1 and len(parcel.body) + _FRAMING_BYTES > limit_bytes:
        yield from parcel.halves(limit_bytes)
    else:
        yield parcel
