"""Transcripts as the OTLP requests that the SDK would send for them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shadowloop as sl
from tests.support.playback import player, recorded_model

Transcript = dict[str, Any]

SPANS_PER_REQUEST = 512
OPEN_CONVERSATIONS = 50


def record(
    transcripts: Iterable[Transcript], conversation: Callable[[int], str] = "conversation-{}".format
) -> Iterator[Sequence[ReadableSpan]]:
    """Each transcript's spans, from the real SDK, in the order in which they ended.

    `conversation` names each one's conversation from its number.
    """
    exporter = InMemorySpanExporter()
    sl.configure(tracer_provider=TracerProvider(), exporter=exporter)
    for number, transcript in enumerate(transcripts):
        play = player(transcript, recorded_model(transcript))
        play(conversation=conversation(number))
        if not sl.flush():
            raise RuntimeError("the SDK dropped spans of the workload")
        yield exporter.get_finished_spans()
        exporter.clear()


def interleave(runs: Iterable[Sequence[ReadableSpan]]) -> Iterator[ReadableSpan]:
    """A span from each open conversation in turn. When one ends, the next opens."""
    waiting = map(iter, runs)
    active = deque(itertools.islice(waiting, OPEN_CONVERSATIONS))
    while active:
        run = active.popleft()
        span = next(run, None)
        if span is None:
            active.extend(itertools.islice(waiting, 1))
        else:
            yield span
            active.append(run)


def requests(
    spans: Iterable[ReadableSpan], size: int = SPANS_PER_REQUEST
) -> tuple[list[bytes], int]:
    """The request bodies, and the number of spans in them."""
    bodies, count, remaining = [], 0, iter(spans)
    while batch := list(itertools.islice(remaining, size)):
        bodies.append(encode_spans(batch).SerializeToString())
        count += len(batch)
    return bodies, count


def count_steps(transcripts: Iterable[Transcript]) -> int:
    return sum(
        message["role"] == "assistant"
        for transcript in transcripts
        for message in transcript["messages"]
    )
