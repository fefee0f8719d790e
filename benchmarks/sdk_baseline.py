"""The SDK's own spans, made again by hand on the plain OpenTelemetry SDK, with no agent's loop."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shadowloop as sl
from benchmarks import sdk_tracers
from benchmarks.sdk_player import Conversation, Play, player
from shadowloop.records import attributes

_STRUCTURED = (
    attributes.INPUT_MESSAGES,
    attributes.OUTPUT_MESSAGES,
    attributes.TOOL_DEFINITIONS,
    attributes.TOOL_ARGUMENTS,
)


class _BareSpan:
    """Its content is already in the conventions' shape, and only needs `json.dumps`."""

    def __init__(self, span: ReadableSpan, others: Sequence[ReadableSpan]) -> None:
        values: dict[str, Any] = dict(span.attributes or {})
        self._name, self._kind = span.name, span.kind
        self._content = {key: json.loads(values.pop(key)) for key in _STRUCTURED if key in values}
        self._plain = values
        self._children = [
            _BareSpan(other, others) for other in others if other.parent == span.context
        ]

    def make(self, tracer: trace.Tracer) -> None:
        content = {key: json.dumps(value) for key, value in self._content.items()}
        with tracer.start_as_current_span(
            self._name, kind=self._kind, attributes=self._plain | content
        ):
            for child in self._children:
                child.make(tracer)


def bare_player(
    sink: str, conversations: Sequence[Conversation]
) -> tuple[list[Play], Callable[[], object]]:
    """A function for each conversation, and one that flushes."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{sink}/v1/traces")))
    tracer = provider.get_tracer("bare")

    def make(roots: Sequence[_BareSpan]) -> None:
        for root in roots:
            root.make(tracer)

    ours, recorded = sdk_tracers.shadowloop(sink), InMemorySpanExporter()
    sl.configure(exporter=recorded)
    plays: list[Play] = []
    for play in player(ours, conversations):
        play()
        ours.flush()
        spans = recorded.get_finished_spans()
        recorded.clear()
        roots = [_BareSpan(span, spans) for span in spans if span.parent is None]
        plays.append(functools.partial(make, roots))
    return plays, provider.force_flush
