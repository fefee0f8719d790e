"""Choosing which of a run's outcomes count, and what shadows of both modes have in common."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shadowloop.records.base import derive_id
from shadowloop.records.runs import MirroredRun, Run, Step
from shadowloop.rules.comparison.fields import choice_arguments
from shadowloop.server.facts.outcomes import NO_PROMPT, NO_REPLY, Outcome
from shadowloop.server.pipeline.pairs import Pair, QuestionLocation
from shadowloop.server.pipeline.run_summaries import RunSummary

# Where a step was tried twice, an answer beats a failure, and then the first attempt counts.
_PRECEDENCE = {"answered": 0, "failed": 1, "skipped": 2, "over_budget": 3, "left_out": 4}
_FIRST_TRIAL = "0"

ByStep = Mapping[str, Outcome]


@dataclass(frozen=True, slots=True)
class Shadow:
    """What one candidate did with one recorded run, as a run of its own."""

    run: Run
    summary: RunSummary
    pairs: tuple[Pair, ...] = ()
    """One for each step, in step mode. Run mode's single pair is in `summary`."""
    turns: Mapping[int, Sequence[Step]] = field(default_factory=dict)
    """Its steps, by the recorded step or the first step of the turn that they stand in for."""


def effective_outcomes(
    run: Run, outcomes: Iterable[Outcome]
) -> dict[tuple[str, str, str], Outcome]:
    """Return the one outcome that counts for each candidate, definition and step of a run."""
    effective: dict[tuple[str, str, str], Outcome] = {}
    ranked = sorted(
        outcomes,
        key=lambda outcome: (
            _PRECEDENCE[outcome.result],
            outcome.is_deferred,
            outcome.started_ns,
            outcome.worker,
        ),
    )
    has_content = {step.step_id for step in run.steps if step.decision and step.turn is not None}
    for outcome in ranked:
        if outcome.reason in (NO_PROMPT, NO_REPLY) and outcome.step_id in has_content:
            continue
        for step_id in outcome.step_ids:
            effective.setdefault((outcome.candidate, outcome.definition, step_id), outcome)
    return effective


def by_candidate(run: Run, outcomes: Sequence[Outcome]) -> Iterator[ByStep]:
    """Yield each candidate's outcomes that count, by step and in the order of the run's steps."""
    if not outcomes:
        return
    grouped: dict[tuple[str, str], dict[str, Outcome]] = defaultdict(dict)
    for (candidate, definition, step_id), outcome in effective_outcomes(run, outcomes).items():
        grouped[candidate, definition][step_id] = outcome
    for _, found in sorted(grouped.items()):
        if in_order := {
            step.step_id: found[step.step_id] for step in run.steps if step.step_id in found
        }:
            yield in_order


def location_of(run: Run, step: Step, outcome: Outcome) -> QuestionLocation:
    """Return where an outcome is compared. `step` is its step, or the first of its turn."""
    return QuestionLocation(
        agent=run.agent,
        candidate=outcome.candidate,
        definition=outcome.definition,
        run_id=run.run_id,
        reference_run_id=run.run_id,
        step=step.number,
        step_ids=outcome.step_ids,
    )


def choices_at(step: Step) -> frozenset[str]:
    """Return the arguments that the step's tool definitions restrict."""
    return choice_arguments(step.prompt_view.tools if step.prompt_view else None)


def counts_in_gate(outcome: Outcome, *, reference_answered: bool) -> bool:
    """Return whether the gate counts the step.

    A step that was skipped counts as unknown, unless there was nothing to compare in it.
    """
    is_skipped = outcome.result == "skipped" and not outcome.is_deferred
    return outcome.is_judged or (is_skipped and reference_answered)


def is_whole(run: Run, outcomes: ByStep) -> bool:
    """Return whether every step that matters was judged.

    Steps that were left out on purpose hide nothing, unless the reference acted in them.
    """
    acted = {call.step for call in run.calls if call.effect != "read"}
    return all(
        (outcome := outcomes.get(step.step_id)) is not None
        and (outcome.is_judged or (outcome.result == "left_out" and step.number not in acted))
        for step in run.steps
    )


def empty_shadow(run: Run, outcomes: ByStep) -> Run:
    """Return the shadow run without its steps and calls. At least one outcome must be judged."""
    judged = [outcome for outcome in outcomes.values() if outcome.is_judged]
    first = judged[0]
    started_ns = min(outcome.started_ns for outcome in judged)
    return Run(
        run_id=derive_id(run.run_id, first.candidate, first.definition, _FIRST_TRIAL),
        trace_id=run.trace_id,
        root_run_id=run.root_run_id or run.run_id,
        agent=run.agent,
        version=first.candidate,
        received_ns=started_ns,
        source="shadow",
        mode=first.mode,
        mirror=MirroredRun(run.run_id, first.definition),
        case=run.case_id,
        conversation_id=run.conversation_id,
        started_ns=started_ns,
        complete=len(outcomes) == len(run.steps),
        status="error" if any(outcome.result == "failed" for outcome in judged) else "ok",
        labels=run.labels,
        declared_effects=run.declared_effects,
    )
