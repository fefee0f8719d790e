"""A run's outcomes to its shadow runs, each step beside the step that it mirrors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shadowloop.assembly.conversations import judge_call
from shadowloop.records.config import Agent
from shadowloop.records.ids import derive_id
from shadowloop.records.messages import ToolRequest
from shadowloop.records.outcomes import NO_PROMPT, NO_REPLY, Outcome
from shadowloop.records.runs import Mirror, Run, Step, ToolCall, seconds_between
from shadowloop.rules.comparison import Call, Difference, comparable, compare

# Where a step was tried twice, an answer beats a failure, and then the first attempt counts.
_PRECEDENCE = {"answered": 0, "failed": 1, "skipped": 2, "over_budget": 3, "left_out": 4}
_FIRST_TRIAL = "0"


@dataclass(frozen=True, slots=True)
class MirroredStep:
    """`difference` is None where the candidate was not asked."""

    step: Step
    outcome: Outcome
    difference: Difference | None


@dataclass(frozen=True, slots=True)
class Shadow:
    """`run` is None where the candidate was asked about none of the steps."""

    run: Run | None
    steps: tuple[MirroredStep, ...]


def standing_outcomes(run: Run, outcomes: Iterable[Outcome]) -> dict[tuple[str, str, str], Outcome]:
    """The one outcome that counts for each candidate, definition and step of a run."""
    standing: dict[tuple[str, str, str], Outcome] = {}
    ranked = sorted(
        outcomes, key=lambda each: (_PRECEDENCE[each.result], each.started_ns, each.worker)
    )
    has_content = {step.step_id for step in run.steps if step.decision and step.turn is not None}
    for outcome in ranked:
        if outcome.reason in (NO_PROMPT, NO_REPLY) and outcome.step_id in has_content:
            continue
        standing.setdefault((outcome.candidate, outcome.definition, outcome.step_id), outcome)
    return standing


def build_shadows(run: Run, outcomes: Iterable[Outcome], agent: Agent) -> Iterator[Shadow]:
    by_candidate: dict[tuple[str, str], dict[str, Outcome]] = defaultdict(dict)
    for (candidate, definition, step_id), outcome in standing_outcomes(run, outcomes).items():
        by_candidate[candidate, definition][step_id] = outcome
    for (candidate, definition), by_step in sorted(by_candidate.items()):
        steps = tuple(
            _mirrored(step, by_step[step.step_id], agent)
            for step in run.steps
            if step.step_id in by_step
        )
        asked = [each for each in steps if each.difference is not None]
        complete = len(steps) == len(run.steps)
        shadow = _shadow_run(run, candidate, definition, asked, complete, agent) if asked else None
        yield Shadow(shadow, steps)


def _mirrored(step: Step, outcome: Outcome, agent: Agent) -> MirroredStep:
    if outcome.result not in ("answered", "failed") or step.decision is None:
        return MirroredStep(step, outcome, None)

    def calls(requests: Iterable[ToolRequest]) -> list[Call]:
        return [comparable(request.name, request.arguments, agent) for request in requests]

    chosen = calls(outcome.requests) if outcome.result == "answered" else None
    return MirroredStep(step, outcome, compare(calls(step.decision.requests), chosen))


def _shadow_run(
    run: Run,
    candidate: str,
    definition: str,
    asked: list[MirroredStep],
    complete: bool,
    agent: Agent,
) -> Run:
    outcomes = [each.outcome for each in asked]
    chosen = [
        ToolCall(each.step.number, request.name, request.arguments, executed=False)
        for each in asked
        for request in each.outcome.requests
    ]
    started_ns = min(outcome.started_ns for outcome in outcomes)
    return Run(
        run_id=derive_id(run.run_id, candidate, definition, _FIRST_TRIAL),
        trace_id=run.trace_id,
        agent=run.agent,
        version=candidate,
        received_ns=started_ns,
        source="shadow",
        mode="step",
        mirror=Mirror(run.run_id, definition),
        case=run.case_id,
        conversation_id=run.conversation_id,
        started_ns=started_ns,
        complete=complete,
        status="error" if any(outcome.result == "failed" for outcome in outcomes) else "ok",
        labels=run.labels,
        steps=tuple(_shadow_step(each.step, each.outcome) for each in asked),
        calls=tuple(judge_call(call, run, agent) for call in chosen),
    )


def _shadow_step(mirrored: Step, outcome: Outcome) -> Step:
    reported = outcome.usage.input_tokens if outcome.usage else None
    duration_s = seconds_between(outcome.started_ns, outcome.ended_ns)
    return Step(
        number=mirrored.number,
        step_id=mirrored.step_id,
        turn=mirrored.turn,
        model=outcome.model,
        started_ns=outcome.started_ns,
        duration_s=duration_s,
        model_s=duration_s,
        usage=outcome.usage,
        context_tokens=mirrored.context_tokens if reported is None else reported,
        tokens_estimated=reported is None,
        finish_reason=outcome.finish_reason,
        cost_usd=outcome.cost_usd,
        error=outcome.reason,
    )
