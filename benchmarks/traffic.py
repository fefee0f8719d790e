"""Ever new conversations, from requests that are recorded once and altered for each lap."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks.workload import Transcript, count_steps, interleave, record, requests

_MARK = "lap-zzzzzz"  # each lap's own is as long, so that it can be swapped in the bytes


class Request(NamedTuple):
    body: bytes
    spans: int


class Traffic:
    """A lap is the transcripts under new ids, cases and times.

    Every message but the system prompt names its lap too, so no cache knows it from the last.
    """

    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        runs = record(map(_marked, transcripts), lambda number: f"{_MARK}-{number}")
        bodies, self.spans_a_lap = requests(interleave(runs))
        self.steps_a_lap = count_steps(transcripts)
        self._messages = [ExportTraceServiceRequest.FromString(body) for body in bodies]
        self._began_ns = min(span.start_time_unix_nano for span in spans_of(self._messages[0]))
        self._laps = itertools.count()

    def lap(self) -> Iterator[Request]:
        """Finish one before starting the next: they are made of the same messages."""
        number, now_ns = next(self._laps), time.time_ns()
        later_ns, self._began_ns = now_ns - self._began_ns, now_ns
        for message in self._messages:
            spans = spans_of(message)
            for span in spans:
                span.trace_id = span.trace_id[:12] + number.to_bytes(4)
                span.start_time_unix_nano += later_ns
                span.end_time_unix_nano += later_ns
            body = message.SerializeToString().replace(_MARK.encode(), b"lap-%06x" % number)
            yield Request(body, len(spans))

    def bodies(self, laps: int) -> list[bytes]:
        return [request.body for _ in range(laps) for request in self.lap()]


def spans_of(message: ExportTraceServiceRequest) -> list[Span]:
    scopes = (scope for resource in message.resource_spans for scope in resource.scope_spans)
    return [span for scope in scopes for span in scope.spans]


def _marked(transcript: Transcript) -> Transcript:
    messages = [_with_mark(message) for message in transcript["messages"]]
    return {**transcript, "case": f"{transcript['case']}/{_MARK}", "messages": messages}


def _with_mark(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    if message["role"] == "system" or not text or not isinstance(text, str):
        return message
    if text.startswith(('{"', '[{"')):  # JSON stays JSON
        return {**message, "content": text.replace('{"', f'{{"{_MARK}": 0, "', 1)}
    return message if text.startswith(("[", "{")) else {**message, "content": f"{text} {_MARK}"}
