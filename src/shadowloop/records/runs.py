"""A run with its steps, tool calls and findings, and a candidate's trace of one turn.

None means unknown throughout.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from shadowloop.records.base import record
from shadowloop.records.faults import FaultKind
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, Prompt, PromptView, Usage

# The rules that, unless told otherwise, let the run go on, and then all of them.
WARNING_RULES = ("context_window", "truncated_reply", "filtered_reply", "repeated_across_turns")
RULES = (
    "repeated_call",
    "repeated_text",
    "context_growth",
    "max_steps",
    "max_tokens",
    "max_cost_usd",
    "max_seconds",
    *WARNING_RULES,
)
TRIP_RULES = tuple(rule for rule in RULES if rule not in WARNING_RULES)
SIDE_EFFECT_RULES = ("blocked_connection", "blocked_write", "hosted_tool")
CROSSTALK = "crosstalk"


def check_rule_name(name: str) -> str:
    """For a name that the user gives to an assertion."""
    if not re.fullmatch(r"[\w.-]{1,80}", name):
        raise ValueError(f'the name "{name}" may hold up to 80 letters, digits, _, . and -')
    if name in (*RULES, *SIDE_EFFECT_RULES, CROSSTALK):
        raise ValueError(f'"{name}" is a built-in rule; give your own another name')
    return name


Effect = Literal["read", "write", "handoff"]
Source = Literal["live", "shadow", "human", "replay"]
Origin = Literal["model", "application", "tool"]
Mode = Literal["run", "step"]
Status = Literal["ok", "error", "tripped", "cancelled", "paused"]

# Values of a call's `result_type`, beside the shapes of `sdk.shapes`. An exception's name follows
# RAISED. AS_SHOWN is a result known only from a later prompt, in the form that it had there.
TEXT, JSON, RAISED, AS_SHOWN = "text", "json", "raised ", "as shown"

_CLOCK_SKEW_NS = 60 * 10**9


@dataclass(frozen=True, slots=True)
class Finding:
    """`evidence` is a JSON object. One that names a `judge_model` is model-labelled.

    `only_warns` marks a finding that stops no run by default, though others of its rule do.
    """

    step: int | None
    rule: str
    detail: str
    is_assertion: bool = False
    evidence: str | None = None
    judge_model: str | None = None
    only_warns: bool = False

    @property
    def is_warning(self) -> bool:
        return self.only_warns or self.rule in WARNING_RULES


@dataclass(frozen=True, slots=True)
class OperatorAction:
    """One use of a tool by an operator."""

    tool: str
    arguments: str | None
    """The text of a JSON object, or None where they were not noted."""
    columns: str | None = None
    """A table's further cells, as a JSON object. Those that match an argument give its value."""


@record
class ToolCall:
    """`step` is None for a call made before the run's first model call.

    `executed` is False for a call that was only chosen: by a shadow, or in a run that stopped.
    `effect` is what the SDK declared; the configuration classes the rest.
    `origin` is who wanted it: a model, the agent's own code, or another tool.
    `paused` marks a call that is waiting for approval.
    `answer` is where a run-mode shadow's call got its result from.
    `result_type` is what the SDK noted of the value or exception behind the text of `result`.
    """

    step: int | None
    tool: str
    arguments: str | None
    result: str | None = None
    failed: bool | None = None
    effect: Effect | None = None
    duration_s: float | None = None
    executed: bool | None = None
    origin: Origin = "model"
    call_id: str | None = None
    paused: bool = False
    answer: str | None = None
    result_type: str | None = None
    fault: FaultKind | None = None  # that a replay or a test injected


@dataclass(frozen=True, slots=True)
class LogEvent:
    """A record in the application's log that held personal data. Only these are kept of it."""

    step: int
    kinds: tuple[str, ...]
    place: str | None


@dataclass(frozen=True, slots=True)
class ResponseLink:
    """A step's place in history that a provider keeps. One that `continues` has only its end."""

    response_id: str | None
    previous_id: str | None
    conversation: str | None
    continues: bool


@record
class Step:
    """`step_id` stays the same when a late span changes the step's number.

    `decision` is the model's message. `prompt` is loaded only for mirroring, since it is large.
    """

    number: int
    step_id: str
    turn: int | None = None
    model: str | None = None
    started_ns: int | None = None
    duration_s: float | None = None
    model_s: float | None = None
    first_chunk_s: float | None = None
    usage: Usage | None = None
    context_tokens: int | None = None
    tokens_estimated: bool = False
    offers_tools: bool = False
    in_tool: bool = False
    finish_reason: str | None = None
    cost_usd: float | None = None
    error: str | None = None
    decision: Message | None = None
    prompt: Prompt | None = None
    node: str | None = None
    link: ResponseLink | None = None
    shown: PromptView | None = field(default=None, compare=False, repr=False)

    @property
    def reply(self) -> str:
        """What the model said to the user. It is empty in a step that calls a tool."""
        decision = self.decision
        return decision.text.strip() if decision and not decision.requests else ""


@dataclass(frozen=True, slots=True)
class MirroredRun:
    """What makes a run a shadow: the run that it mirrors, and the candidate's definition."""

    run_id: str
    definition: str


@record
class Arrival:
    """When the last span of a run that was sent live reached the store."""

    at_ns: int
    sender: str
    """A digest of that span's resource, which stands for the clock that it was timed by."""


@record
class Run:
    """`limits` and `findings` start as what the SDK's breaker reported, where there was one.

    `opening` is a hash of the user message that the run answers. `side_costs_usd` are those of
    model calls that are not steps, such as embeddings. `context` is JSON for a candidate.
    """

    run_id: str
    trace_id: str
    agent: str
    received_ns: int
    version: str | None = None
    parent_run_id: str | None = None
    root_run_id: str | None = None  # of a sub-agent or a shadow: the outermost recorded run
    source: Source = "live"
    mode: Mode | None = None
    mirror: MirroredRun | None = None
    case: str | None = None
    trial: int | None = None
    conversation_id: str | None = None
    opening: int | None = None
    started_ns: int | None = None
    ended_ns: int | None = None
    complete: bool = True
    status: Status | None = "ok"
    success: bool | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    declared_effects: Mapping[str, Effect] = field(default_factory=dict)
    limits: Limits | None = None
    side_costs_usd: tuple[float | None, ...] = ()
    steps: tuple[Step, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    findings: tuple[Finding, ...] = ()
    context: str | None = None
    called_by_tool: bool = False
    blocked: tuple[Finding, ...] = ()  # calls that the SDK did not let through
    logged: tuple[LogEvent, ...] = ()
    input_length: int | None = None  # characters that the user wrote
    arrival: Arrival | None = None
    unmatched_decisions: tuple[tuple[OperatorAction, ...], ...] = ()
    """Operators' actions by file, before they are matched to the agent's tools and arguments."""

    @property
    def began_ns(self) -> int:
        """When it began, by the server's clock.

        A live run that seems to come late may be from a clock that is behind, so it counts from
        the arrival of its first span. A millionth of its lag keeps a backlog in its own order.
        """
        lag_ns = max(self.received_ns - (self.started_ns or self.received_ns), 0)
        is_late = self.arrival and self.arrival.at_ns - (self.ended_ns or 0) > _CLOCK_SKEW_NS
        return self.received_ns - (lag_ns // 10**6 if is_late else lag_ns)

    @property
    def active_ns(self) -> int | None:
        """When it ended or was last heard of, by the server's clock. None if that is not known.

        History has only its own times, which count unless they are later than its import.
        """
        if self.arrival:
            return self.arrival.at_ns
        if self.ended_ns is None:
            return None
        duration_ns = max(self.ended_ns - (self.started_ns or self.ended_ns), 0)
        return min(self.ended_ns, self.received_ns + duration_ns + _CLOCK_SKEW_NS)

    @property
    def case_id(self) -> str:
        return self.case or self.conversation_id or self.run_id

    @property
    def conversation_key(self) -> str:
        """The conversation that this run belongs to, whether or not the agent named one.

        A run with no conversation id is a conversation of its own, together with its sub-agents.
        """
        return self.conversation_id or self.root_run_id or self.run_id

    @property
    def broken_assertions(self) -> tuple[str, ...]:
        return tuple(sorted({found.rule for found in self.findings if found.is_assertion}))

    def broken_rules(self, *among: str) -> tuple[str, ...]:
        broken = {found.rule for found in self.findings if not found.only_warns}
        return tuple(sorted(broken.intersection(among)))


def seconds_between(start_ns: int | None, end_ns: int | None) -> float | None:
    """A duration, or None where a time is missing or a clock ran backwards."""
    if start_ns is None or end_ns is None or end_ns < start_ns:
        return None
    return (end_ns - start_ns) / 1e9


# Where a call's result came from. A call with "none" was only chosen.
Answer = Literal["recorded", "stand_in", "live", "fault", "none"]


@dataclass(frozen=True, slots=True)
class TurnStep:
    model: str | None
    started_ns: int
    ended_ns: int
    usage: Usage | None = None
    context_tokens: int | None = None
    finish_reason: str | None = None
    cost_usd: float | None = None
    offers_tools: bool = False
    text: str = ""


@dataclass(frozen=True, slots=True)
class TurnCall:
    """`step` counts from 1 within the turn. `effect` is what the candidate's code declared."""

    step: int | None
    tool: str
    arguments: str | None
    answer: Answer
    result: str | None = None
    failed: bool = False
    effect: Effect | None = None
    origin: Origin = "model"
    fault: FaultKind | None = None  # that a replay injected


@dataclass(frozen=True, slots=True)
class TurnTrace:
    """`step_ids` are the reference's steps in this turn.

    `delegated` are the calls of the reference's sub-agents in it. They are in runs of their own,
    whereas all of the candidate's are here.
    """

    step_ids: tuple[str, ...] = ()
    steps: tuple[TurnStep, ...] = ()
    calls: tuple[TurnCall, ...] = ()
    findings: tuple[Finding, ...] = ()
    delegated: tuple[TurnCall, ...] = ()
