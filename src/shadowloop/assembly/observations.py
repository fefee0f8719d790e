"""What a dialect makes of one span. These are small: prompts share their messages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shadowloop.records.faults import FaultKind
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, Prompt, Shown, ToolResult, Usage
from shadowloop.records.runs import Effect, Finding, Link, Status

OWN_DIALECT = "shadowloop SDK"


@dataclass(frozen=True, slots=True)
class AgentSeen:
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
class StepSeen:
    """The span around one iteration. It adds nothing but its times."""


class ContextSeen(NamedTuple):
    """What assembly needs of a prompt. `results` are the tool results since the last reply.

    `added_tokens` are those that no earlier prompt keeps in memory.
    """

    user_messages: int
    opening: int | None
    estimated_tokens: int
    offers_tools: bool
    results: tuple[ToolResult, ...]
    shown: Shown
    added_tokens: int


class ModelSeen(NamedTuple):
    model: str | None
    usage: Usage | None
    cost_usd: float | None
    finish_reason: str | None
    first_chunk_s: float | None
    decision: Message | None
    context: ContextSeen | None
    prompt: Prompt | None
    node: str | None = None
    link: Link | None = None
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


class ToolSeen(NamedTuple):
    tool: str
    call_id: str | None
    arguments: str | None
    result: str | None
    effect: Effect | None
    result_type: str | None = None
    fault: FaultKind | None = None


class SideCallSeen(NamedTuple):
    """A model call that decides nothing, such as an embedding. It costs, but is no step."""

    cost_usd: float | None


Seen = AgentSeen | StepSeen | ModelSeen | ToolSeen | SideCallSeen


class Observation(NamedTuple):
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
        return self.start_ns or 0, isinstance(self.seen, ToolSeen), self.span_id
