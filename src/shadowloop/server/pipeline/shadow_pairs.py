"""Comparing one recorded run with each of its shadows, and summarizing each candidate's pair."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from shadowloop.records.runs import SIDE_EFFECT_RULES, TRIP_RULES, Run, seconds_between
from shadowloop.server.checks.runner import CheckedRun
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.comparison.divergence import Draws, merge_scores
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.normalize.steps import known_total
from shadowloop.server.pipeline.judged import Verdicts, with_verdicts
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
from shadowloop.server.pipeline.shadow_runs import build_shadow, shadow_decisions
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
    """Build one candidate's shadow of a run, and compare it with that run in full."""
    first = next(iter(outcomes.values()))
    is_control = first.candidate == (run.version or "unversioned")
    compared = {
        part.location.step_ids[0]: compare_first_draw(
            part, agent, questions, asks_quality=not is_control
        )
        for part in shadow_decisions(run, outcomes, agent)
    }
    shadow = build_shadow(run, checked, outcomes, agent)
    by_step = {part.decisions.location.step: [part] for part in compared.values()}
    judged = [part for step_id, part in compared.items() if outcomes[step_id].is_judged]
    differences: list[OpenDifference] = []

    def detailed(pair: Pair) -> Pair:
        parts = judged if pair.step is None else by_step[pair.step]
        pair = with_details(pair, parts)
        turns = [outcomes[part.decisions.location.step_ids[0]] for part in parts]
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
    run: Run, sides: Sequence[ShadowSide], agent: AgentConfig, verdicts: Verdicts
) -> Iterator[PairSummary]:
    """Yield a summary for each candidate beside each control of its mode, or beside none."""
    for side in sides:
        if not side.is_control:
            mode, steps = side.first.mode, _judged_steps(run, side)
            controls: list[ShadowSide | None] = [
                other for other in sides if other.is_control and other.first.mode == mode
            ]
            for control in controls or [None]:
                yield with_verdicts(_summary(run, side, control, agent), run, verdicts, steps)


def _summary(
    run: Run, side: ShadowSide, control: ShadowSide | None, agent: AgentConfig
) -> PairSummary:
    side = _without_shared_failures(side, control, agent)
    judged = side.judged
    draws = {step_id: _control_draws(control, step_id) for step_id in judged}
    controlled = {step_id: control for step_id in judged if control and draws[step_id]}
    scores = (score(part, draws.get(step_id), agent) for step_id, part in side.compared.items())
    summary = PairSummary(
        reference=run.version,
        candidate=side.first.candidate,
        mode=side.first.mode,
        definition=side.first.definition,
        candidate_run_ids=(side.shadow.run.run_id,) if side.shadow else (),
        scores=merge_scores(chain.from_iterable(scores)),
        differences=side.differences,
        has_other_aside=_has_other_aside(run, side),
        has_control=len(controlled) == len(judged),
        awaits_control=bool(judged),
        **decision_fields(
            list(side.compared.values()),
            [control.compared[step_id] for step_id, control in controlled.items()],
        ),
    )
    if control:
        summary = _with_control(summary, side, control)
    if side.shadow:
        summary = _with_findings(summary, run, side, side.shadow.run)
    return _with_usage(_with_coverage(summary, run, side), run, side, controlled)


def _without_shared_failures(
    side: ShadowSide, control: ShadowSide | None, agent: AgentConfig
) -> ShadowSide:
    """Return the side with the steps that the control failed too marked as unknown.

    Such a failure may be nobody's fault.
    """

    def has_failed(part: PairComparison | None) -> bool:
        return bool(part and part.decisions.fails_alone(part.decisions.draws[0]))

    compared, no_judge = dict(side.compared), OpenQuestions({}, has_judge=False)
    for step_id, part in side.compared.items():
        if control and has_failed(part) and has_failed(control.compared.get(step_id)):
            unknown = part.decisions._replace(draws=[Decision(is_unjudged=True)])
            compared[step_id] = compare_first_draw(unknown, agent, no_judge, asks_quality=False)
    return replace(side, compared=compared)


def _control_draws(control: ShadowSide | None, step_id: str) -> Draws | None:
    """Return the control's answers to a step. One that failed says nothing about noise."""
    part = control.compared.get(step_id) if control else None
    if part is None:
        return None
    draws = part.decisions.draws
    answers = [draw for draw in draws if not (draw.is_unjudged or part.decisions.fails_alone(draw))]
    return Draws(answers, [part.differences]) if answers and answers[0] is draws[0] else None


def _has_other_aside(run: Run, side: ShadowSide) -> bool:
    """Return whether the shadow put text beside a tool call that the reference did not."""
    recorded = {step.decision.text.strip() for step in run.steps if step.decision}
    decisions = (step.decision for step in side.shadow.run.steps) if side.shadow else ()
    asides = {decision.text.strip() for decision in decisions if decision and decision.requests}
    return bool(asides - recorded - {""})


def _with_control(summary: PairSummary, side: ShadowSide, control: ShadowSide) -> PairSummary:
    outcomes = [control.outcomes.get(step_id) for step_id in side.judged]
    problems = (outcome.reason for outcome in outcomes if outcome and outcome.result != "answered")
    shadow = control.shadow.run if control.shadow else None
    has_same_steps = control.judged == side.judged
    return replace(
        summary,
        control_definition=control.first.definition,
        control_run_ids=(shadow.run_id,) if shadow else (),
        awaits_control=None in outcomes,
        control_problem=next(problems, None),
        control_differences=control.differences,
        control_broke_assertion=(
            float(bool(shadow.broken_assertions)) if shadow and has_same_steps else None
        ),
    )


def _with_coverage(summary: PairSummary, run: Run, side: ShadowSide) -> PairSummary:
    outcomes = [side.outcomes.get(step.step_id) for step in run.steps]
    taken = [outcome for outcome in outcomes if outcome]
    unjudged = {
        step.number
        for step, outcome in zip(run.steps, outcomes, strict=True)
        if outcome is None or not (outcome.is_judged or outcome.result == "left_out")
    }
    writes = (call for call in run.calls if call.effect == "write" and not call.failed)
    answered_ns = [outcome.started_ns for outcome in taken if outcome.is_judged]
    return replace(
        summary,
        due_steps=len(outcomes) - sum(outcome.result == "left_out" for outcome in taken),
        judged_steps=len(answered_ns),
        pending_steps=len(outcomes) - len(taken),
        deferred_steps=sum(outcome.is_deferred for outcome in taken),
        left_out=tuple(name for outcome in taken for name in outcome.left_out),
        hides_a_write=any((call.step or 1) in unjudged for call in writes),
        first_shadow_ns=min(outcome.started_ns for outcome in taken),
        last_shadow_ns=max(answered_ns, default=None),
        is_live=run.run_id != run.trace_id,  # A transcript is its own trace.
    )


def _judged_steps(run: Run, side: ShadowSide) -> set[int]:
    return {
        step.number
        for step in run.steps
        if (outcome := side.outcomes.get(step.step_id)) and outcome.is_judged
    }


def _with_findings(summary: PairSummary, run: Run, side: ShadowSide, shadow: Run) -> PairSummary:
    judged = _judged_steps(run, side)
    in_judged_steps = replace(
        run, findings=tuple(found for found in run.findings if (found.step or 1) in judged)
    )
    rules = shadow.broken_rules(*TRIP_RULES, *SIDE_EFFECT_RULES)
    decisions = [part.decisions for part in side.compared.values()]
    # A step-mode shadow only chooses calls, so it cannot loop, and it is not asked where the
    # reference raised.
    is_run_mode = shadow.mode != "step"
    if is_run_mode:
        reference_failed = run.status in ("error", "tripped")
    else:
        reference_failed = any(part.reference.failed for part in decisions)
    return replace(
        summary,
        failed=float(any(part.draws[0].failed for part in decisions)),
        reference_failed=float(reference_failed),
        tripped=float(bool(shadow.broken_rules(*TRIP_RULES))) if is_run_mode else None,
        reference_tripped=float(bool(run.broken_rules(*TRIP_RULES))) if is_run_mode else None,
        broke_assertion=float(bool(shadow.broken_assertions)),
        assertions=shadow.broken_assertions,
        reference_assertions=in_judged_steps.broken_assertions,
        findings=rules,
        blocked_runs=int(any(rule in SIDE_EFFECT_RULES for rule in rules)),
    )


def _with_usage(
    summary: PairSummary, run: Run, side: ShadowSide, controls: Mapping[str, ShadowSide]
) -> PairSummary:
    """Add cost and model time, summed over the steps or turns in which both sides' are known.

    Time is set against the control's, which waited in the same way as the candidate.
    """
    recorded = {step.step_id: step for step in run.steps}
    costs, reference_costs, times, reference_times, timed_steps = [], [], [], [], 0
    for step_id in side.judged:
        outcome = side.outcomes[step_id]
        if outcome.result != "answered":
            continue
        steps = [recorded[mirrored] for mirrored in outcome.step_ids if mirrored in recorded]
        cost, reference_cost = _cost_usd(outcome), known_total([step.cost_usd for step in steps])
        if cost is not None and reference_cost is not None:
            costs.append(cost)
            reference_costs.append(reference_cost)
        model_s = _model_s(outcome)
        if control := controls.get(step_id):
            reference_s = _model_s(control.outcomes[step_id])
        else:
            reference_s = known_total([step.model_s for step in steps])
        if model_s is not None and reference_s is not None:
            times.append(model_s)
            reference_times.append(reference_s)
            timed_steps += len(steps)
    return replace(
        summary,
        cost_usd=known_total(costs),
        reference_cost_usd=known_total(reference_costs),
        model_s=known_total(times),
        reference_model_s=known_total(reference_times),
        timed_steps=timed_steps,
    )


def _cost_usd(outcome: Outcome) -> float | None:
    play = outcome.play
    return known_total([step.cost_usd for step in play.steps]) if play else outcome.cost_usd


def _model_s(outcome: Outcome) -> float | None:
    calls = outcome.play.steps if outcome.play else [outcome]
    return known_total([seconds_between(call.started_ns, call.ended_ns) for call in calls])
