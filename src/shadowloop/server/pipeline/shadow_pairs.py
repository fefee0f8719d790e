"""Compare one recorded run with each of its shadows, and summarize each candidate's pair."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shadowloop.records.runs import SIDE_EFFECT_RULES, TRIP_RULES, Run, Step, seconds_between
from shadowloop.server.checks.runner import CheckedRun
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.comparison.divergence import Draws, merge_scores
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.normalize.steps import known_total
from shadowloop.server.pipeline.pair_summaries import PairSummary, decision_fields
from shadowloop.server.pipeline.pairs import (
    OpenDifference,
    OpenQuestions,
    Pair,
    PairComparison,
    ReviewsByPair,
    compare_first_draw,
    open_differences,
    score,
    with_details,
)
from shadowloop.server.pipeline.shadow_runs import (
    answered_steps,
    answered_turns,
    run_shadow,
    step_shadow,
)
from shadowloop.server.pipeline.shadows import ByStep, Shadow


@dataclass(frozen=True, slots=True)
class ShadowSide:
    """What one candidate or control made of a recorded run."""

    outcomes: ByStep
    is_control: bool
    shadow: Shadow | None
    """None where no step was judged."""
    compared: Mapping[str, PairComparison]
    """By the id of the step, or of the turn's first step."""
    differences: tuple[OpenDifference, ...]

    @property
    def first(self) -> Outcome:
        return next(iter(self.outcomes.values()))

    @property
    def judged(self) -> list[str]:
        return [step_id for step_id in self.compared if self.outcomes[step_id].is_judged]


def compare_side(
    run: Run,
    checked: CheckedRun,
    outcomes: ByStep,
    agent: AgentConfig,
    questions: OpenQuestions,
    reviews: ReviewsByPair,
) -> ShadowSide:
    first = next(iter(outcomes.values()))
    is_control = first.candidate == (run.version or "unversioned")
    build, answered = (
        (run_shadow, answered_turns) if first.mode == "run" else (step_shadow, answered_steps)
    )
    compared = {
        part.place.step_ids[0]: compare_first_draw(
            part, agent, questions, asks_quality=not is_control
        )
        for part in answered(run, outcomes, agent)
    }
    shadow = build(run, checked, outcomes, agent)
    by_step = {part.answered.place.step: [part] for part in compared.values()}
    judged = [part for step_id, part in compared.items() if outcomes[step_id].is_judged]
    differences: list[OpenDifference] = []

    def detailed(pair: Pair) -> Pair:
        parts = judged if pair.step is None else by_step[pair.step]
        pair = with_details(pair, parts)
        turns = [outcomes[part.answered.place.step_ids[0]] for part in parts]
        grew_ns = max(turn.ended_ns for turn in turns) if turns[1:] else 0
        differences.extend(open_differences(pair, parts, reviews, grew_ns))
        return pair

    if shadow:
        mirrored = shadow.summary.shadow
        if mirrored and mirrored.pair:
            mirrored = replace(mirrored, pair=detailed(mirrored.pair))
        summary = replace(shadow.summary, shadow=mirrored)
        shadow = Shadow(shadow.run, summary, tuple(map(detailed, shadow.pairs)))
    return ShadowSide(outcomes, is_control, shadow, compared, tuple(differences))


def summarize_pairs(
    run: Run, sides: Sequence[ShadowSide], agent: AgentConfig
) -> Iterator[PairSummary]:
    """Yield a summary for each candidate beside each control of its mode, or beside none."""
    for side in sides:
        if not side.is_control:
            mode = side.first.mode
            controls = [other for other in sides if other.is_control and other.first.mode == mode]
            yield from (_summary(run, side, control, agent) for control in controls)
            if not controls:
                yield _summary(run, side, None, agent)


def _summary(
    run: Run, side: ShadowSide, control: ShadowSide | None, agent: AgentConfig
) -> PairSummary:
    side = _without_shared_failures(side, control, agent)
    judged = side.judged
    draws = {step_id: _control_draws(control, step_id) for step_id in judged}
    beside = {step_id: control for step_id, own in draws.items() if own and control}
    scores = (score(part, draws.get(step_id), agent) for step_id, part in side.compared.items())
    return PairSummary(
        reference=run.version,
        candidate=side.first.candidate,
        mode=side.first.mode,
        definition=side.first.definition,
        candidate_run_ids=(side.shadow.run.run_id,) if side.shadow else (),
        scores=merge_scores(each for of_part in scores for each in of_part),
        differences=side.differences,
        has_other_aside=_has_other_aside(run, side),
        has_control=len(beside) == len(judged),
        **decision_fields(
            list(side.compared.values()),
            [own.compared[step_id] for step_id, own in beside.items()],
        ),
        **_control_fields(side, control),
        **_coverage_fields(run, side),
        **_finding_fields(run, side),
        **_usage_fields(run, side, beside),
    )


def _without_shared_failures(
    side: ShadowSide, control: ShadowSide | None, agent: AgentConfig
) -> ShadowSide:
    """A step that the control failed too may be nobody's fault, so it counts as unknown."""

    def has_failed(part: PairComparison | None) -> bool:
        return bool(part and part.answered.draws[0].failed > part.answered.reference.failed)

    compared, no_judge = dict(side.compared), OpenQuestions({}, has_judge=False)
    for step_id, part in side.compared.items():
        if control and has_failed(part) and has_failed(control.compared.get(step_id)):
            unknown = part.answered._replace(draws=[Decision(is_unjudged=True)])
            compared[step_id] = compare_first_draw(unknown, agent, no_judge, asks_quality=False)
    return replace(side, compared=compared)


def _control_draws(control: ShadowSide | None, step_id: str) -> Draws | None:
    """A control that failed says nothing about noise, so only its answers count."""
    part = control.compared.get(step_id) if control else None
    if part is None:
        return None
    reference, draws = part.answered.reference, part.answered.draws
    is_answer = [not draw.is_unjudged and draw.failed <= reference.failed for draw in draws]
    answers = [draw for draw, counts in zip(draws, is_answer, strict=True) if counts]
    return Draws(answers, [part.differences]) if is_answer[0] else None


def _has_other_aside(run: Run, side: ShadowSide) -> bool:
    """Whether the shadow put text beside a tool call that the reference did not."""
    recorded = {step.decision.text.strip() for step in run.steps if step.decision}
    decisions = (step.decision for step in side.shadow.run.steps) if side.shadow else ()
    asides = {decision.text.strip() for decision in decisions if decision and decision.requests}
    return bool(asides - recorded - {""})


def _control_fields(side: ShadowSide, control: ShadowSide | None) -> dict[str, Any]:
    if control is None:
        return {"awaits_control": bool(side.judged)}
    outcomes = [control.outcomes.get(step_id) for step_id in side.judged]
    problems = (outcome.reason for outcome in outcomes if outcome and outcome.result != "answered")
    shadow = control.shadow.run if control.shadow else None
    is_alike = shadow is not None and control.judged == side.judged
    return {
        "control_definition": control.first.definition,
        "control_run_ids": (shadow.run_id,) if shadow else (),
        "awaits_control": None in outcomes,
        "control_problem": next(problems, None),
        "control_differences": control.differences,
        "control_broke_assertion": (
            float(bool(shadow.broken_assertions)) if shadow and is_alike else None
        ),
    }


def _coverage_fields(run: Run, side: ShadowSide) -> dict[str, Any]:
    outcomes = [side.outcomes.get(step.step_id) for step in run.steps]
    taken = [outcome for outcome in outcomes if outcome]
    unseen = {
        step.number
        for step, outcome in zip(run.steps, outcomes, strict=True)
        if outcome is None or not (outcome.is_judged or outcome.result == "left_out")
    }
    writes = (call for call in run.calls if call.effect == "write" and not call.failed)
    answered_ns = [outcome.started_ns for outcome in taken if outcome.is_judged]
    return {
        "due_steps": len(outcomes) - sum(outcome.result == "left_out" for outcome in taken),
        "judged_steps": len(answered_ns),
        "pending_steps": len(outcomes) - len(taken),
        "deferred_steps": sum(outcome.is_deferred for outcome in taken),
        "hides_a_write": any((call.step or 1) in unseen for call in writes),
        "first_shadow_ns": min(outcome.started_ns for outcome in taken),
        "last_shadow_ns": max(answered_ns, default=None),
        "is_live": run.run_id != run.trace_id,  # A transcript is its own trace.
    }


def _finding_fields(run: Run, side: ShadowSide) -> dict[str, Any]:
    if side.shadow is None:
        return {}
    shadow = side.shadow.run
    judged = {
        step.number
        for step in run.steps
        if (outcome := side.outcomes.get(step.step_id)) and outcome.is_judged
    }
    in_judged_steps = replace(
        run, findings=tuple(found for found in run.findings if (found.step or 1) in judged)
    )
    rules = shadow.broken_rules(*TRIP_RULES, *SIDE_EFFECT_RULES)
    answered = [part.answered for part in side.compared.values()]
    fields = {
        "failed": float(any(part.draws[0].failed for part in answered)),
        "reference_failed": float(any(part.reference.failed for part in answered)),
        "broke_assertion": float(bool(shadow.broken_assertions)),
        "assertions": shadow.broken_assertions,
        "reference_assertions": in_judged_steps.broken_assertions,
        "findings": rules,
        "blocked_runs": int(any(rule in SIDE_EFFECT_RULES for rule in rules)),
    }
    if shadow.mode == "step":
        # It only chooses calls, so it cannot loop, and it is not asked where the reference raised.
        return fields
    return fields | {
        "reference_failed": float(run.status in ("error", "tripped")),
        "tripped": float(bool(shadow.broken_rules(*TRIP_RULES))),
        "reference_tripped": float(bool(run.broken_rules(*TRIP_RULES))),
    }


def _usage_fields(run: Run, side: ShadowSide, beside: Mapping[str, ShadowSide]) -> dict[str, Any]:
    """Sum cost and model time over the steps or turns in which both sides' are known.

    Time is set against the control's, which waited in the same way as the candidate.
    """
    recorded = {step.step_id: step for step in run.steps}
    costs, times, timed_steps = [], [], 0
    for step_id in side.judged:
        outcome = side.outcomes[step_id]
        if outcome.result != "answered":
            continue
        steps = [recorded[each] for each in outcome.step_ids if each in recorded]
        cost = _cost_usd(outcome), known_total([step.cost_usd for step in steps])
        control = beside.get(step_id)
        baseline_s = _model_s(control.outcomes[step_id]) if control else _recorded_model_s(steps)
        if None not in cost:
            costs.append(cost)
        if None not in (time := (_model_s(outcome), baseline_s)):
            times.append(time)
            timed_steps += len(steps)
    names = ("cost_usd", "reference_cost_usd"), ("model_s", "reference_model_s")
    totals = {
        name: sum(column)
        for pair, rows in zip(names, (costs, times), strict=True)
        for name, column in zip(pair, zip(*rows, strict=True), strict=False)
    }
    return {**totals, "timed_steps": timed_steps}


def _cost_usd(outcome: Outcome) -> float | None:
    play = outcome.play
    return known_total([step.cost_usd for step in play.steps]) if play else outcome.cost_usd


def _model_s(outcome: Outcome) -> float | None:
    calls = outcome.play.steps if outcome.play else [outcome]
    return known_total([seconds_between(call.started_ns, call.ended_ns) for call in calls])


def _recorded_model_s(steps: Sequence[Step]) -> float | None:
    return known_total([step.model_s for step in steps])
