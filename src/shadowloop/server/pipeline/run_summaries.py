"""What one run did, kept in the index so that comparing a case reloads no facts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.runs import (
    SIDE_EFFECT_RULES,
    TRIP_RULES,
    Effect,
    Mode,
    OperatorAction,
    Run,
    Source,
    Status,
    ToolCall,
)
from shadowloop.rules.comparison.calls import ANY_ARGUMENTS, Call, comparable
from shadowloop.rules.comparison.fields import choice_arguments
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.comparison.operators import defined_arguments
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.reviews import Review
from shadowloop.server.normalize.steps import known_total, run_cost
from shadowloop.server.pipeline.pair_summaries import PairSummary
from shadowloop.server.pipeline.pairs import JudgeAnswer, Pair, PathCall


class Write(NamedTuple):
    """A call that changed something, and the turn in which it was made."""

    turn: int | None
    call: Call


@dataclass(frozen=True, slots=True)
class ShadowSummary:
    """The part of a summary that only a shadow has."""

    run_id: str
    """The id of the mirrored run."""
    definition: str
    mode: Mode
    is_whole: bool
    """Whether no part of the mirrored run went unjudged."""
    pair: Pair | None = None
    """In run mode, the comparison with the mirrored run."""
    extra: tuple[Write, ...] = ()
    """In run mode, the writes that only the shadow made."""


@dataclass(frozen=True, slots=True)
class RunSummary:
    """What one run did, as far as comparing it with the other runs of its case needs."""

    run_id: str
    agent: str
    version: str | None
    source: Source
    case: str
    trial: int | None
    conversation_key: str
    is_sub_agent: bool
    can_continue: bool
    """Whether it has a conversation id, so that more turns may follow."""
    time_ns: int
    received_ns: int
    began_ns: int
    active_ns: int
    has_times: bool
    complete: bool
    status: Status | None
    success: bool | None
    labels: Mapping[str, str]
    cost_usd: float | None
    answered: bool
    """Whether it did anything, and neither failed nor tripped a breaker."""
    starts_afresh: bool
    """Whether it begins at the first turn of a conversation."""
    turns: int | None
    steps: int
    writes: tuple[Write, ...]
    decision: Decision
    """Its reads, handoffs and replies. The writes are above, with their turns."""
    path: tuple[PathCall, ...]
    model_s: float | None = None
    choices: tuple[str, ...] = ()
    """The `tool.argument` paths of its calls that are never prose."""
    omitted_arguments: tuple[tuple[str, str], ...] = ()
    """Each tool and argument that a write or a handoff could have been given, and was not."""
    operator_decisions: tuple[tuple[OperatorAction, ...], ...] = ()
    """As in `Run`. `with_matched_columns` reads them, and fills in the next field."""
    unmatched_columns: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()
    """The breaker rules that it tripped, and the side effects that it was stopped from."""
    assertions: tuple[str, ...] = ()
    shadow: ShadowSummary | None = None
    pairs: tuple[PairSummary, ...] = ()
    """Each candidate's summary of this run."""
    reviews: tuple[Review, ...] = ()
    answers: Mapping[str, JudgeAnswer] = field(default_factory=dict)
    """These and `reviews` are about the pairs that are made with the whole case."""

    @property
    def by_human(self) -> bool:
        return self.source == "human"

    @classmethod
    def of(cls, run: Run, agent: AgentConfig, shadow: ShadowSummary | None = None) -> "RunSummary":
        """Summarize a run that has been annotated, so that each of its calls has an effect."""
        by_human = run.source == "human"
        turn_of = {step.number: step.turn for step in run.steps}
        turns = [turn for turn in turn_of.values() if turn is not None]
        compared = comparable_calls(run.calls, agent, by_human=by_human)
        # A shadow's calls are never executed, and count as soon as they are chosen.
        done = [
            (call, form)
            for call, form in zip(run.calls, compared, strict=True)
            if not call.failed and (call.executed is not False or shadow)
        ]
        return cls(
            run_id=run.run_id,
            agent=run.agent,
            version=run.version,
            source=run.source,
            case=run.case_id,
            trial=run.trial,
            conversation_key=run.conversation_key,
            is_sub_agent=run.parent_run_id is not None,
            can_continue=run.conversation_id is not None,
            time_ns=run.started_ns or run.received_ns,
            received_ns=run.received_ns,
            began_ns=run.began_ns,
            active_ns=run.active_ns or run.received_ns,
            has_times=run.started_ns is not None,
            complete=run.complete,
            status=run.status,
            success=run.success,
            labels=run.labels,
            cost_usd=run_cost(run),
            answered=(bool(run.steps or run.calls) or by_human or shadow is not None)
            and run.status not in ("error", "tripped"),
            starts_afresh=bool(turns) and turns[0] <= 1,
            turns=max(turns, default=None),
            steps=len(run.steps),
            writes=tuple(
                Write(turn_of.get(call.step or 1), form)
                for call, form in done
                if call.effect == "write"
            ),
            decision=_decision(run, [(call.effect, form) for call, form in done]),
            model_s=known_total([step.model_s for step in run.steps]),
            choices=_choices(run),
            omitted_arguments=_omitted_arguments(run),
            operator_decisions=run.operator_decisions,
            findings=run.broken_rules(*TRIP_RULES, *SIDE_EFFECT_RULES),
            assertions=run.broken_assertions,
            path=tuple(map(PathCall.of, (call.step for call in run.calls), compared)),
            shadow=shadow,
        )

    def encode(self) -> str:
        return _CODEC.dump_json(self, exclude_defaults=True).decode()

    @classmethod
    def decode(cls, data: str) -> "RunSummary":
        return _CODEC.validate_json(data)


_CODEC = TypeAdapter(RunSummary)


def comparable_calls(
    calls: Iterable[ToolCall], agent: AgentConfig, *, by_human: bool
) -> list[Call]:
    """Return the calls as they are compared. A person's call without arguments matches any."""
    return [
        Call(call.tool, ANY_ARGUMENTS)
        if by_human and call.arguments is None
        else comparable(call.tool, call.arguments, agent)
        for call in calls
    ]


def hands_off(calls: Iterable[ToolCall]) -> bool:
    """Return whether any of the calls is a handoff that succeeded."""
    return any(call.effect == "handoff" and not call.failed for call in calls)


def _decision(run: Run, calls: Iterable[tuple[Effect | None, Call]]) -> Decision:
    # A run that is its own case has no other trial, so its words need not be stored twice.
    has_words = run.case_id != run.run_id and run.mirror is None
    own_steps = [step for step in run.steps if not step.in_tool] if has_words else []
    replies = [step.reply for step in own_steps if step.reply]
    decision = Decision.of(
        (call for call in calls if call[0] != "write"),
        replies if any(step.decision for step in own_steps) else None,
        (step.finish_reason for step in own_steps),
    )
    lacks_content = any(step.decision is None and not step.error for step in own_steps)
    return (
        replace(decision, lacks_content=lacks_content)
        if own_steps
        else replace(decision, reads=None)
    )


def _choices(run: Run) -> tuple[str, ...]:
    offered = {step.prompt_view.tools for step in run.steps if step.prompt_view}
    prefixes = tuple({f"{call.tool}." for call in run.calls})
    paths = {path for tools in offered for path in choice_arguments(tools)}
    return tuple(sorted(path for path in paths if path.startswith(prefixes)))


def _omitted_arguments(run: Run) -> tuple[tuple[str, str], ...]:
    offered = {step.prompt_view.tools for step in run.steps if step.prompt_view}
    omitted = {
        (call.tool, name)
        for call in run.calls
        if call.effect != "read"
        for tools in offered
        for name in defined_arguments(tools).get(call.tool, ())
        if f'"{name}"' not in (call.arguments or "")
    }
    return tuple(sorted(omitted))
