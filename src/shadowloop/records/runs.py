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

# By default, these rules of the breaker only warn, and let the run go on.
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
    """Return the name of a user's assertion, or raise `ValueError` if it is invalid or taken."""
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
# Where a call's result came from. A call with "none" was only chosen.
Answer = Literal["recorded", "stand_in", "live", "fault", "none"]

# Values of a call's `result_type`, beside the shapes of Python values. An exception's name follows
# RAISED. AS_SHOWN is a result known only from a later prompt, in the form that it had there.
TEXT, JSON, RAISED, AS_SHOWN = "text", "json", "raised ", "as shown"

_CLOCK_SKEW_NS = 60 * 10**9


@dataclass(frozen=True, slots=True)
class Finding:
    """A rule that a run broke, and where."""

    step: int | None
    rule: str
    detail: str
    is_assertion: bool = False
    evidence: str | None = None
    """The details, as the text of a JSON object."""

    judge_model: str | None = None
    """The model that made this finding, if it is model-labelled."""

    only_warns: bool = False
    """True if this finding stops no run by default, although others of its rule do."""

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
    """A call of a tool, or a decision to make one."""

    step: int | None
    """None for a call that was made before the run's first model call."""

    tool: str
    arguments: str | None
    result: str | None = None
    failed: bool | None = None
    effect: Effect | None = None
    """The effect that the SDK declared. The configuration classifies the other calls."""

    duration_s: float | None = None
    executed: bool | None = None
    """False for a call that was only chosen: by a shadow, or in a run that stopped."""

    origin: Origin = "model"
    """Who wanted the call: a model, the agent's own code, or another tool."""

    call_id: str | None = None
    paused: bool = False
    """True for a call that is waiting for approval."""

    answer: str | None = None
    """Where a run-mode shadow's call got its result from."""

    result_type: str | None = None
    """The type of the value or exception behind the text of `result`, as the SDK recorded it."""

    fault: FaultKind | None = None
    """The fault that a replay or a test injected."""


@dataclass(frozen=True, slots=True)
class LogEvent:
    """A record in the application's log that held personal data. Only these are kept of it."""

    step: int
    kinds: tuple[str, ...]
    place: str | None


@dataclass(frozen=True, slots=True)
class ResponseLink:
    """A step's place in a history that the provider keeps."""

    response_id: str | None
    previous_id: str | None
    conversation: str | None
    continues: bool
    """True if the step's prompt holds only the end of that history."""


@record
class Step:
    """One model call of a run."""

    number: int
    step_id: str
    """An id that stays the same when a late span changes the step's number."""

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
    """True if the model was called from inside a tool."""

    finish_reason: str | None = None
    cost_usd: float | None = None
    error: str | None = None
    decision: Message | None = None
    """The model's message."""

    prompt: Prompt | None = None
    """The request. It is large, so it is loaded only for mirroring."""

    node: str | None = None
    link: ResponseLink | None = None
    prompt_view: PromptView | None = field(default=None, compare=False, repr=False)
    """The messages that the model saw, for assertions."""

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
    """One invocation of an agent, with its steps, tool calls and findings."""

    run_id: str
    trace_id: str
    agent: str
    received_ns: int
    version: str | None = None
    parent_run_id: str | None = None
    root_run_id: str | None = None
    """For a sub-agent or a shadow, the outermost recorded run."""

    source: Source = "live"
    mode: Mode | None = None
    mirror: MirroredRun | None = None
    case: str | None = None
    trial: int | None = None
    conversation_id: str | None = None
    opening: int | None = None
    """A hash of the user message that the run answers."""

    started_ns: int | None = None
    ended_ns: int | None = None
    complete: bool = True
    status: Status | None = "ok"
    error: str | None = None
    """What its span says of the error that ended it."""

    success: bool | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    declared_effects: Mapping[str, Effect] = field(default_factory=dict)
    read_only_hints: Mapping[str, bool] = field(default_factory=dict)
    """Whether each tool only reads, by its MCP annotations. `init` uses them as evidence."""

    limits: Limits | None = None
    """The limits that the SDK's breaker reported, if there was one."""

    side_costs_usd: tuple[float | None, ...] = ()
    """The costs of model calls that are not steps, such as embeddings."""

    steps: tuple[Step, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    findings: tuple[Finding, ...] = ()
    """At first those that the SDK's breaker reported. Assembly adds the others."""

    context: str | None = None
    """JSON that the agent recorded for a candidate."""

    called_by_tool: bool = False
    blocked: tuple[Finding, ...] = ()
    """The calls that the SDK did not let through."""

    logged: tuple[LogEvent, ...] = ()
    input_length: int | None = None
    """The number of characters that the user wrote."""

    arrival: Arrival | None = None
    operator_decisions: tuple[tuple[OperatorAction, ...], ...] = ()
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
        return tuple(sorted({finding.rule for finding in self.findings if finding.is_assertion}))

    def broken_rules(self, *among: str) -> tuple[str, ...]:
        """Return those of the given rules that the run broke, without mere warnings."""
        broken = {finding.rule for finding in self.findings if not finding.only_warns}
        return tuple(sorted(broken.intersection(among)))


def seconds_between(start_ns: int | None, end_ns: int | None) -> float | None:
    """Return a duration, or None if a time is missing or a clock ran backwards."""
    if start_ns is None or end_ns is None or end_ns < start_ns:
        return None
    return (end_ns - start_ns) / 1e9


@dataclass(frozen=True, slots=True)
class TurnStep:
    """A model call that a candidate made in a turn."""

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
    """A tool call that a candidate made in a turn."""

    step: int | None
    """The number of the step, from 1 within the turn."""

    tool: str
    arguments: str | None
    answer: Answer
    result: str | None = None
    failed: bool = False
    effect: Effect | None = None
    """The effect that the candidate's code declared."""

    origin: Origin = "model"
    fault: FaultKind | None = None
    """The fault that a replay injected."""


@dataclass(frozen=True, slots=True)
class TurnTrace:
    """What a candidate did in one turn. Its fields are part of the stored format."""

    step_ids: tuple[str, ...] = ()
    """The reference's steps in this turn."""

    steps: tuple[TurnStep, ...] = ()
    calls: tuple[TurnCall, ...] = ()
    findings: tuple[Finding, ...] = ()
    delegated: tuple[TurnCall, ...] = ()
    """The calls of the reference's sub-agents, which are in runs of their own.

    The calls of the candidate's sub-agents are all in `calls`.
    """
