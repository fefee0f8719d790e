"""A run's outcomes to its shadows: what both modes share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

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
    """`pairs` are those of step mode. Run mode's is made with the case, from `summary`."""

    run: Run
    summary: RunSummary
    pairs: tuple[Pair, ...] = ()


def effective_outcomes(
    run: Run, outcomes: Iterable[Outcome]
) -> dict[tuple[str, str, str], Outcome]:
    """The one outcome that counts for each candidate, definition and step of a run."""
    standing: dict[tuple[str, str, str], Outcome] = {}
    ranked = sorted(
        outcomes,
        key=lambda each: (_PRECEDENCE[each.result], each.is_deferred, each.started_ns, each.worker),
    )
    has_content = {step.step_id for step in run.steps if step.decision and step.turn is not None}
    for outcome in ranked:
        if outcome.reason in (NO_PROMPT, NO_REPLY) and outcome.step_id in has_content:
            continue
        for step_id in outcome.step_ids:
            standing.setdefault((outcome.candidate, outcome.definition, step_id), outcome)
    return standing


def by_candidate(run: Run, outcomes: Sequence[Outcome]) -> Iterator[ByStep]:
    """For each candidate and definition, the standing outcomes in the order of the run's steps."""
    if not outcomes:
        return
    grouped: dict[tuple[str, str], dict[str, Outcome]] = defaultdict(dict)
    for (candidate, definition, step_id), outcome in effective_outcomes(run, outcomes).items():
        grouped[candidate, definition][step_id] = outcome
    for _, found in sorted(grouped.items()):
        if known := {
            step.step_id: found[step.step_id] for step in run.steps if step.step_id in found
        }:
            yield known


def place_of(run: Run, step: Step, outcome: Outcome) -> QuestionLocation:
    """`step` is the one that the outcome answers, or the first of its turn."""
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
    return choice_arguments(step.shown.tools if step.shown else None)


def counts_in_gate(outcome: Outcome, *, reference_answered: bool) -> bool:
    """A step that was skipped counts as unknown, unless there was nothing to compare in it."""
    is_skipped = outcome.result == "skipped" and not outcome.is_deferred
    return outcome.is_judged or (is_skipped and reference_answered)


def is_whole(run: Run, outcomes: ByStep) -> bool:
    """Steps that were left out on purpose hide nothing, unless the reference acted in them."""
    acted = {call.step for call in run.calls if call.effect != "read"}
    return all(
        (outcome := outcomes.get(step.step_id)) is not None
        and (outcome.is_judged or (outcome.result == "left_out" and step.number not in acted))
        for step in run.steps
    )


def empty_shadow(run: Run, outcomes: ByStep) -> Run:
    """The shadow run, less its steps and calls. At least one outcome must be judged."""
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
