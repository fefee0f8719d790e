"""A step's cost to the caller, against bare OpenTelemetry spans with the same attributes."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import shadowloop as sl
from benchmarks.workload import Transcript, count_steps, record
from shadowloop.records import attributes
from tests.support.playback import player, recorded_model

ROUNDS = 7
_STRUCTURED = (
    attributes.INPUT_MESSAGES,
    attributes.OUTPUT_MESSAGES,
    attributes.TOOL_DEFINITIONS,
    attributes.TOOL_ARGUMENTS,
)


class _Discard(SpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


class _BareSpan:
    """One of the SDK's spans, to be made again by hand from content that is already in shape."""

    def __init__(self, span: ReadableSpan, run: Sequence[ReadableSpan]) -> None:
        values: dict[str, Any] = dict(span.attributes or {})
        self._name, self._kind = span.name, span.kind
        self._content = {key: json.loads(values.pop(key)) for key in _STRUCTURED if key in values}
        self._plain = values
        self._children = [_BareSpan(each, run) for each in run if each.parent == span.context]

    def make(self, tracer: trace.Tracer) -> None:
        content = {key: json.dumps(value) for key, value in self._content.items()}
        with tracer.start_as_current_span(
            self._name, kind=self._kind, attributes=self._plain | content
        ):
            for child in self._children:
                child.make(tracer)


def measure(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """The SDK's figure includes the loop that plays the transcript; the baseline has none."""
    roots = [_BareSpan(run[-1], run) for run in record(transcripts)]
    bare_provider = TracerProvider()
    bare_provider.add_span_processor(BatchSpanProcessor(_Discard(), max_queue_size=2**20))
    tracer = bare_provider.get_tracer("bare")
    sl.configure(tracer_provider=TracerProvider(), exporter=_Discard())
    agents = [player(transcript, recorded_model(transcript)) for transcript in transcripts]
    steps = count_steps(transcripts)

    def microseconds_a_step(work: Callable[[], object]) -> float:
        started = time.thread_time()
        work()
        return (time.thread_time() - started) / steps * 1e6

    bare, ours = [], []
    for _ in range(ROUNDS):
        bare.append(microseconds_a_step(lambda: [root.make(tracer) for root in roots]))
        ours.append(microseconds_a_step(lambda: [play("conversation") for play in agents]))
        if not sl.flush() or sl.stats().errors:
            raise RuntimeError(f"the SDK did not record every span: {sl.stats()}")
    return {
        "bare spans, µs a step": statistics.median(bare),
        "shadowloop, µs a step": statistics.median(ours),
        "ratio": statistics.median(mine / theirs for mine, theirs in zip(ours, bare, strict=True)),
    }
