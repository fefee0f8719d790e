"""A stored span as plain values, and the normalized form that a dialect gives it."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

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

OWN_DIALECT = "shadowloop SDK"

_OBJECT_TOKENS = 64  # what a message's Python objects weigh, beside its text


class SpanEvent(NamedTuple):
    """An event of a span, or a log that names the span."""

    time_ns: int
    name: str
    values: Mapping[str, Any]


class StoredSpan(NamedTuple):
    """An OTLP span decoded into plain values, still in its sender's dialect."""

    group: str
    span_id: str
    parent_id: str | None
    name: str
    start_ns: int | None
    end_ns: int | None
    is_entry: bool
    """Whether its parent, if it has one, is in a process that may never report."""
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
    """Decode the fact of a span."""
    span = trace_pb2.Span.FromString(fact.body)
    parent_id = span.parent_span_id.hex() if any(span.parent_span_id) else None
    is_remote = span.flags & _PARENT_IS_REMOTE == _PARENT_IS_REMOTE
    status = span.status
    resource, scope, sender = _decode_envelope(fact.envelope)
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
            SpanEvent(event.time_unix_nano, event.name, _values(event.attributes))
            for event in span.events
        ],
    )


def decode_log(fact: Fact) -> tuple[str, SpanEvent]:
    """Return the id of the span that a log belongs to, and the log as its event."""
    record = LogRecord.FromString(fact.body)
    values = {**_values(record.attributes), **fields(_value(record.body))}
    return record.span_id.hex(), SpanEvent(fact.time_ns, event_name(record), values)


@lru_cache(maxsize=256)
def _decode_envelope(envelope: bytes) -> tuple[Mapping[str, Any], str, str | None]:
    """Return the resource's attributes, the scope's name and the sender's digest."""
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
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _values(value.kvlist_value.values)
    if kind == "bytes_value":
        return base64.b64encode(value.bytes_value).decode()
    return getattr(value, kind) if kind else None


@dataclass(frozen=True, slots=True)
class AgentSpan:
    """What the span around a whole run says about it."""

    is_implied: bool = False
    """Whether it is a graph or a workflow, whose span does not say that it is an agent."""
    is_guessed: bool = False
    """Whether it may be only a helper or a wrapper, so that it is no run without a call."""
    is_attached: bool = False
    """Whether `sl.attach` made it, for a framework that may have recorded the agent too."""
    case: str | None = None
    trial: int | None = None
    success: bool | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    declared_effects: Mapping[str, Effect] = field(default_factory=dict)
    read_only_hints: Mapping[str, bool] = field(default_factory=dict)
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


class PromptContext(NamedTuple):
    """What assembly needs to know of a prompt."""

    user_messages: int
    opening: int | None
    """A hash of the user's latest message."""
    estimated_tokens: int
    offers_tools: bool
    results: tuple[ToolResult, ...]
    """The tool results since the model's last reply."""
    prompt_view: PromptView
    added_tokens: int
    """The size of the part that no earlier prompt already keeps in memory."""


class ModelSpan(NamedTuple):
    """What a span says about one model call."""

    model: str | None
    usage: Usage | None
    cost_usd: float | None
    finish_reason: str | None
    first_chunk_s: float | None
    decision: Message | None
    """The model's reply, with the tool calls that it asked for."""
    context: PromptContext | None
    prompt: Prompt | None
    node: str | None = None
    link: ResponseLink | None = None
    response_id: str | None = None

    @property
    def tokens(self) -> tuple[int | None, int | None] | None:
        return (self.usage.input_tokens, self.usage.output_tokens) if self.usage else None


class ToolSpan(NamedTuple):
    """What a span says about one execution of a tool."""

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


Fragment = Literal["start", "end", "block"]
"""The part of a call that a span records: its start, its end, or one block of its reply."""

SpanDetail = AgentSpan | StepSpan | ModelSpan | ToolSpan | SideCallSpan


class NormalizedSpan(NamedTuple):
    """A span in the form that is the same for every dialect."""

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
    """The id of its run's span. Only our SDK gives this and `step`; otherwise both are inferred."""
    step: int | None
    detail: SpanDetail | None
    """What the span records. None for one that only links others, such as an HTTP request's."""
    in_tool: bool = False
    sender: str | None = None
    fragment: Fragment | None = None

    @property
    def source(self) -> tuple[str, str | None]:
        """The instrumentation that made it. Some back ends, such as Tempo, lose the scope."""
        return self.scope, self.dialect

    @property
    def is_own_sdk(self) -> bool:
        return self.dialect == OWN_DIALECT

    @property
    def order(self) -> tuple[int, bool, str]:
        """A sort key: by start time, and a tool after a model call that began with it."""
        return self.start_ns or 0, isinstance(self.detail, ToolSpan), self.span_id


class MessageHistory:
    """The messages of a conversation so far, with running totals."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._user_messages = 0
        self._opening: int | None = None
        self._tokens = 0
        self._weight = 0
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

    def context(self, system: Sequence[Message], tools: str | None) -> PromptContext:
        """Return the context of a model call that is given the messages so far."""
        system_tokens, tools_tokens = estimate_tokens(system), estimate_text_tokens(tools)
        tokens = self._tokens + system_tokens + tools_tokens
        weight = self._tokens + _OBJECT_TOKENS * len(self.messages)
        added, self._weight = weight - self._weight, weight
        last_system, last_tools = self._preamble
        added += system_tokens * (system is not last_system) + tools_tokens * (
            tools is not last_tools
        )
        self._preamble = system, tools
        return PromptContext(
            user_messages=self._user_messages,
            opening=self._opening,
            estimated_tokens=tokens,
            offers_tools=bool(tools),
            results=tuple(self._results),
            prompt_view=PromptView(system, self.messages, len(self.messages), tools),
            added_tokens=added,
        )
