"""A stored span as plain values, and the normalized form that a dialect gives it."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1 import trace_pb2

from shadowloop.formats.values import fields
from shadowloop.records.attributes import SENT_LIVE
from shadowloop.records.base import derive_id
from shadowloop.records.faults import FaultKind
from shadowloop.records.limits import Limits
from shadowloop.records.messages import (
    Message,
    Prompt,
    PromptView,
    ToolResult,
    Usage,
    estimate_text_tokens,
    estimate_tokens,
)
from shadowloop.records.runs import Effect, Finding, ResponseLink, Status
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.otlp import event_name

_PARENT_IS_REMOTE = 0x300
_ENTRY_KINDS = (trace_pb2.Span.SPAN_KIND_SERVER, trace_pb2.Span.SPAN_KIND_CONSUMER)


class SpanEvent(NamedTuple):
    """An event of a span, or a log that names the span."""

    time_ns: int
    name: str
    values: Mapping[str, Any]


class StoredSpan(NamedTuple):
    """`is_entry` marks a span whose parent, if any, is in a process that may never report."""

    group: str
    span_id: str
    parent_id: str | None
    name: str
    start_ns: int | None
    end_ns: int | None
    is_entry: bool
    failed: bool
    status_message: str
    lost_attributes: int
    lost_events: int
    attributes: Mapping[str, Any]
    resource: Mapping[str, Any]
    scope: str
    events: Sequence[SpanEvent]
    sender: str | None = None
    """A digest of its resource, if it was sent live."""


def decode_span(fact: Fact) -> StoredSpan:
    span = trace_pb2.Span.FromString(fact.body)
    parent_id = span.parent_span_id.hex() if any(span.parent_span_id) else None
    is_remote = span.flags & _PARENT_IS_REMOTE == _PARENT_IS_REMOTE
    status = span.status
    resource, scope, sender = _open_envelope(fact.envelope)
    return StoredSpan(
        group=fact.group,
        span_id=span.span_id.hex(),
        parent_id=parent_id,
        name=span.name,
        start_ns=span.start_time_unix_nano or None,
        end_ns=span.end_time_unix_nano or None,
        is_entry=parent_id is None or is_remote or span.kind in _ENTRY_KINDS,
        failed=status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        status_message=status.message,
        lost_attributes=span.dropped_attributes_count,
        lost_events=span.dropped_events_count,
        attributes=_values(span.attributes),
        resource=resource,
        scope=scope,
        sender=sender,
        events=[
            SpanEvent(each.time_unix_nano, each.name, _values(each.attributes))
            for each in span.events
        ],
    )


def decode_log(fact: Fact) -> tuple[str, SpanEvent]:
    """The id of the span that a log belongs to, and the log as its event."""
    record = LogRecord.FromString(fact.body)
    values = {**_values(record.attributes), **fields(_value(record.body))}
    return record.span_id.hex(), SpanEvent(fact.time_ns, event_name(record), values)


@lru_cache(maxsize=256)
def _open_envelope(envelope: bytes) -> tuple[Mapping[str, Any], str, str | None]:
    parsed = trace_pb2.ResourceSpans.FromString(envelope)
    resource = _values(parsed.resource.attributes)
    sender = derive_id(parsed.resource.SerializeToString()) if SENT_LIVE in resource else None
    return resource, parsed.scope_spans[0].scope.name, sender


def _values(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    # Nearly all values are text or whole numbers, and asking for the kind first is slow.
    return {
        pair.key: (value := pair.value).string_value or value.int_value or _value(value)
        for pair in pairs
    }


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(each) for each in value.array_value.values]
    if kind == "kvlist_value":
        return _values(value.kvlist_value.values)
    if kind == "bytes_value":
        return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind) if kind else None


OWN_DIALECT = "shadowloop SDK"


@dataclass(frozen=True, slots=True)
class AgentSpan:
    """`is_implied` marks a graph or workflow, whose span does not say that it is an agent.

    `is_attached` marks our own record of a framework's agent, which may have recorded itself too.
    """

    is_implied: bool = False
    is_attached: bool = False
    case: str | None = None
    trial: int | None = None
    success: bool | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    declared_effects: Mapping[str, Effect] = field(default_factory=dict)
    tools: str | None = None
    step_count: int | None = None
    limits: Limits | None = None
    trip: Finding | None = None
    warnings: tuple[Finding, ...] = ()
    blocked: tuple[Finding, ...] = ()
    context: str | None = None


@dataclass(frozen=True, slots=True)
class StepSpan:
    """The span around one iteration. It adds nothing but its times."""


class ContextSpan(NamedTuple):
    """What assembly needs of a prompt. `results` are the tool results since the last reply.

    `added_tokens` are those that no earlier prompt keeps in memory.
    """

    user_messages: int
    opening: int | None
    estimated_tokens: int
    offers_tools: bool
    results: tuple[ToolResult, ...]
    shown: PromptView
    added_tokens: int


class ModelSpan(NamedTuple):
    model: str | None
    usage: Usage | None
    cost_usd: float | None
    finish_reason: str | None
    first_chunk_s: float | None
    decision: Message | None
    context: ContextSpan | None
    prompt: Prompt | None
    node: str | None = None
    link: ResponseLink | None = None
    response_id: str | None = None

    @property
    def tokens(self) -> tuple[int | None, int | None] | None:
        return (self.usage.input_tokens, self.usage.output_tokens) if self.usage else None

    @property
    def wording(self) -> tuple[str | None, ...] | None:
        """As much of the decision as every instrumentation records alike."""
        if self.decision is None:
            return None
        return self.decision.text, *(request.id for request in self.decision.requests)


class ToolSpan(NamedTuple):
    tool: str
    call_id: str | None
    arguments: str | None
    result: str | None
    effect: Effect | None
    result_type: str | None = None
    fault: FaultKind | None = None


class SideCallSpan(NamedTuple):
    """A model call that decides nothing, such as an embedding. It costs, but is no step."""

    cost_usd: float | None


Seen = AgentSpan | StepSpan | ModelSpan | ToolSpan | SideCallSpan


class NormalizedSpan(NamedTuple):
    """`seen` is None for a span that only links others, such as an HTTP request's.

    `run_span` and `step` are given by our own SDK. For other spans they are inferred.
    """

    span_id: str
    parent_id: str | None
    start_ns: int | None
    end_ns: int | None
    received_ns: int
    is_entry: bool
    status: Status
    error: str | None
    dialect: str | None
    scope: str
    service: str
    service_version: str | None
    agent: str | None
    version: str | None
    conversation: str | None
    run_span: str | None
    step: int | None
    seen: Seen | None
    in_tool: bool = False
    sender: str | None = None

    @property
    def source(self) -> tuple[str, str | None]:
        """Some back ends, such as Tempo, give every span of a service one scope."""
        return self.scope, self.dialect

    @property
    def is_ours(self) -> bool:
        return self.dialect == OWN_DIALECT

    @property
    def order(self) -> tuple[int, bool, str]:
        """By start time, and a tool after a model call that began at the same instant."""
        return self.start_ns or 0, isinstance(self.seen, ToolSpan), self.span_id


_OBJECT_TOKENS = 64  # what a message's Python objects weigh, beside its text


class MessageHistory:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._user_messages = 0
        self._opening: int | None = None
        self._tokens = 0
        self._held = 0
        self._preamble: tuple[Sequence[Message], str | None] = (), None
        self._results: list[ToolResult] = []

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._tokens += estimate_tokens([message])
        if message.role == "assistant":
            self._results.clear()
            return
        self._results.extend(message.results)
        if message.opens_turn:
            self._user_messages += 1
            self._opening = hash(message.text)

    def context(self, system: Sequence[Message], tools: str | None) -> ContextSpan:
        of_system, of_tools = estimate_tokens(system), estimate_text_tokens(tools)
        tokens = self._tokens + of_system + of_tools
        held = self._tokens + _OBJECT_TOKENS * len(self.messages)
        added, self._held = held - self._held, held
        last_system, last_tools = self._preamble
        added += of_system * (system is not last_system) + of_tools * (tools is not last_tools)
        self._preamble = system, tools
        return ContextSpan(
            user_messages=self._user_messages,
            opening=self._opening,
            estimated_tokens=tokens,
            offers_tools=bool(tools),
            results=tuple(self._results),
            shown=PromptView(system, self.messages, len(self.messages), tools),
            added_tokens=added,
        )
