"""Turning a candidate's outcomes into a shadow run, beside the run that it mirrors.

In step mode the candidate answered single steps, and each is compared with its recorded step.

In run mode it played whole turns. Each turn starts again from the reference's history, so writes
are compared turn by turn. A refund that comes a turn early is a difference, although the
conversation as a whole holds the same refund.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shadowloop.records.messages import Message, Text, ToolRequest
from shadowloop.records.runs import (
    RULES,
    Effect,
    Finding,
    Run,
    Step,
    ToolCall,
    TurnTrace,
    seconds_between,
)
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.rules.comparison.calls import Call, Difference, comparable, compare
from shadowloop.server.checks.effects import classify_call, effect_of, to_step, to_tool_call
from shadowloop.server.checks.runner import CheckedRun, by_step, merge_blocked
from shadowloop.server.checks.shadows import check_steps, check_turns
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.pipeline.pairs import (
    Pair,
    PairDecisions,
    PairSide,
    PathCall,
    build_pair,
    first_divergent_step,
)
from shadowloop.server.pipeline.run_summaries import RunSummary, ShadowSummary, Write, hands_off
from shadowloop.server.pipeline.shadows import (
    ByStep,
    Shadow,
    choices_at,
    counts_in_gate,
    empty_shadow,
    is_whole,
    location_of,
)


def build_shadow(
    run: Run, checked: CheckedRun, outcomes: ByStep, agent: AgentConfig
) -> Shadow | None:
    """Return one candidate's shadow of a run, or None if none of its outcomes can be judged."""
    build = _run_shadow if _is_run_mode(outcomes) else _step_shadow
    return build(run, checked, outcomes, agent)


def shadow_decisions(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[PairDecisions]:
    """Yield each step or turn that counts in the gate, with every draw of the candidate."""
    decisions = _turn_decisions if _is_run_mode(outcomes) else _step_decisions
    return decisions(run, outcomes, agent)


def _is_run_mode(outcomes: ByStep) -> bool:
    return next(iter(outcomes.values())).mode == "run"


def _step_shadow(
    run: Run, checked: CheckedRun, outcomes: ByStep, agent: AgentConfig
) -> Shadow | None:
    """Return the shadow of step mode, with a pair for each step."""
    recorded = by_step(run.calls)
    asked = [
        (step, outcome, _RecordedStep(run, recorded[step.number], agent))
        for step in run.steps
        if (outcome := outcomes.get(step.step_id)) and outcome.is_judged and step.decision
    ]
    if not asked:
        return None
    chosen = [
        (ToolCall(step.number, request.name, request.arguments, executed=False), recorded_step)
        for step, outcome, recorded_step in asked
        for request in outcome.requests
    ]
    shadow = replace(
        empty_shadow(run, outcomes),
        steps=tuple(_shadow_step(step, outcome) for step, outcome, _ in asked),
        calls=tuple(
            replace(call, effect=recorded_step.effect(call.tool)) for call, recorded_step in chosen
        ),
    )
    shadow = replace(shadow, findings=check_steps(checked, shadow))
    # Beside an operator, a call that the back end refused the reference would be refused too.
    accepted = [
        call
        for call, (_, recorded_step) in zip(shadow.calls, chosen, strict=True)
        if not recorded_step.refused(call)
    ]
    mirroring = ShadowSummary(run.run_id, asked[0][1].definition, "step", is_whole(run, outcomes))
    return Shadow(
        shadow,
        RunSummary.of(replace(shadow, calls=tuple(accepted)), agent, mirroring),
        tuple(recorded_step.pair(step, outcome, shadow) for step, outcome, recorded_step in asked),
        {step.number: [step] for step in shadow.steps},
    )


def _step_decisions(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[PairDecisions]:
    """Yield each step that counts in the gate, with every draw of the candidate."""
    recorded = by_step(run.calls)
    for step in run.steps:
        outcome = outcomes.get(step.step_id)
        if outcome is None or not counts_in_gate(outcome, reference_answered=not step.error):
            continue
        recorded_step = _RecordedStep(run, recorded[step.number], agent)
        requests = step.decision.requests if step.decision else ()
        # An empty reply is a failure in a shadow, so it is one in the reference too.
        is_empty = not (requests or step.reply)
        reference = recorded_step.decision(
            requests, step.reply, step.finish_reason, failed=is_empty
        )
        draws = [
            recorded_step.decision(
                draw.requests, draw.text.strip(), draw.finish_reason, failed=draw.result == "failed"
            )
            if draw.is_judged and step.decision
            else Decision(is_unjudged=True)
            for draw in (outcome, *outcome.redraws)
        ]
        yield PairDecisions(location_of(run, step, outcome), reference, draws, choices_at(step))


class _RecordedStep:
    """A recorded step, against which a candidate's answer is classified and compared.

    A tool's effect can depend on its arguments, so the step's own calls are consulted first.
    """

    def __init__(self, run: Run, recorded: Sequence[ToolCall], agent: AgentConfig) -> None:
        self._run, self._recorded, self._agent = run, recorded, agent

    def effect(self, tool: str) -> Effect:
        effects = (call.effect for call in self._recorded if call.tool == tool)
        return next(effects, None) or effect_of(tool, self._run, self._agent)

    def refused(self, call: ToolCall) -> bool:
        return any(
            other.failed and self._comparable(other) == self._comparable(call)
            for other in self._recorded
        )

    def decision(
        self,
        requests: Sequence[ToolRequest],
        text: str,
        finish_reason: str | None,
        *,
        failed: bool = False,
    ) -> Decision:
        calls = [(self.effect(call.tool), call) for call in self._calls(requests)]
        return Decision.of(calls, None if calls else [text], [finish_reason], failed=failed)

    def pair(self, step: Step, outcome: Outcome, shadow: Run) -> Pair:
        run = self._run
        recorded = self._calls(step.decision.requests if step.decision else ())
        chosen = self._calls(outcome.requests)
        answer = chosen if outcome.result == "answered" else None
        difference = compare(recorded, answer, self._agent, choices_at(step))
        return build_pair(
            shadow.agent,
            shadow.case_id,
            self._side(run, recorded),
            self._side(shadow, chosen),
            difference,
            step=step.number,
            turn=step.turn,
            parts_at_step=None if difference.kind == "same" else step.number,
            definition=outcome.definition,
            mirrored_run_id=run.run_id,
            is_write=lambda call: self.effect(call.tool) == "write",
        )

    def _comparable(self, call: ToolCall) -> Call:
        return comparable(call.tool, call.arguments, self._agent)

    def _calls(self, requests: Iterable[ToolRequest]) -> list[Call]:
        return [comparable(request.name, request.arguments, self._agent) for request in requests]

    def _side(self, run: Run, calls: Iterable[Call]) -> PairSide:
        effects = [self.effect(call.tool) for call in calls]
        is_human = run.source == "human"
        return PairSide(
            run.run_id, run.version, effects.count("write"), "handoff" in effects, is_human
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
        node=mirrored.node,
        decision=Message("assistant", (Text(outcome.text), *outcome.requests)),
    )


@dataclass(frozen=True, slots=True)
class _Turn:
    """One turn, as the reference and the candidate played it."""

    start: Step
    """The reference's first step."""
    outcome: Outcome
    reference_calls: Sequence[ToolCall]
    candidate_calls: Sequence[ToolCall]
    steps: Sequence[Step]
    """The candidate's steps. These and its calls are numbered through the shadow run."""
    findings: Sequence[Finding]
    reference_writes: Sequence[Call]
    candidate_writes: Sequence[Call]
    difference: Difference


def _run_shadow(
    run: Run, checked: CheckedRun, outcomes: ByStep, agent: AgentConfig
) -> Shadow | None:
    """Return the shadow of run mode, with one pair for the whole run."""
    turns = list(_judged_turns(run, outcomes, agent))
    if not turns:
        return None
    reported = [finding for turn in turns for finding in turn.findings]
    busy_ns = sum(turn.outcome.ended_ns - turn.outcome.started_ns for turn in turns)
    shadow = empty_shadow(run, outcomes)
    shadow = replace(
        shadow,
        ended_ns=shadow.received_ns + busy_ns,
        steps=tuple(step for turn in turns for step in turn.steps),
        calls=tuple(call for turn in turns for call in turn.candidate_calls),
        findings=tuple(finding for finding in reported if finding.rule in RULES),
    )
    # Turns are played side by side, so the time between their steps says nothing.
    trips, _ = find_trips(
        replace(shadow, started_ns=None), run.limits or agent.breaker, BreakerState()
    )
    played = {turn.start.number: turn.steps for turn in turns}
    broken = check_turns(checked, shadow, played, agent)
    others = [finding for finding in reported if finding.rule not in RULES]
    shadow = replace(
        shadow,
        status="tripped" if shadow.findings and shadow.status == "error" else shadow.status,
        findings=(*trips, *merge_blocked(others, broken)),
    )
    mirroring = ShadowSummary(
        run_id=run.run_id,
        definition=turns[0].outcome.definition,
        mode="run",
        is_whole=is_whole(run, outcomes),
        pair=_pair(run, shadow, turns, agent),
        extra=tuple(
            Write(turn.start.turn, call) for turn in turns for call in turn.difference.extra
        ),
    )
    return Shadow(shadow, RunSummary.of(shadow, agent, mirroring), turns=played)


def _turn_decisions(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[PairDecisions]:
    """Yield each turn that counts in the gate, with every draw of the candidate."""
    for start, outcome, steps, reference_calls in _recorded_turns(run, outcomes, agent):
        is_last = steps[-1] is run.steps[-1]
        has_answer = not (is_last and run.status in ("error", "cancelled"))
        if not counts_in_gate(outcome, reference_answered=has_answer):
            continue
        top_level = [step for step in steps if not step.in_tool] or steps
        reference = Decision.of(
            _with_effects(_attempted(reference_calls), agent),
            [top_level[-1].reply] if top_level[-1].reply else None,
            (step.finish_reason for step in top_level),
            failed=is_last and run.status == "tripped",
        )
        draws = [
            _decision(run, draw, reference_calls, agent) for draw in (outcome, *outcome.redraws)
        ]
        yield PairDecisions(location_of(run, start, outcome), reference, draws, choices_at(start))


def _decision(
    run: Run, outcome: Outcome, reference_calls: Sequence[ToolCall], agent: AgentConfig
) -> Decision:
    play = outcome.play or TurnTrace()
    if not outcome.is_judged:
        unanswered = (call for call in play.calls if call.answer == "none")
        reads = tuple(comparable(call.tool, call.arguments, agent) for call in unanswered)
        return Decision(reads=reads, is_unjudged=True)
    # A turn that ended at a call has only what the model said on the way, which is no reply.
    ended_at_a_call = any(call.answer == "none" for call in play.calls)
    return Decision.of(
        _with_effects(_played_calls(run, play, reference_calls, 0, agent), agent),
        None if ended_at_a_call else [outcome.text.strip()],
        (step.finish_reason for step in play.steps),
        failed=outcome.result == "failed",
    )


def _recorded_turns(
    run: Run, outcomes: ByStep, agent: AgentConfig
) -> Iterator[tuple[Step, Outcome, list[Step], list[ToolCall]]]:
    """Yield each turn that has an outcome: its first step, that, its steps and its calls."""
    recorded: dict[int, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        if call.origin != "tool":  # a candidate's tools do not run, so they call no others
            recorded[call.step or 1].append(call)
    by_id = {step.step_id: step for step in run.steps}
    for start in run.steps:
        outcome = outcomes.get(start.step_id)
        if outcome is None or outcome.step_id != start.step_id:
            continue
        play = outcome.play or TurnTrace()
        steps = [by_id[step_id] for step_id in play.step_ids if step_id in by_id]
        calls = [call for step in steps for call in recorded[step.number]]
        calls += [
            classify_call(to_tool_call(other, start.number - 1), run, agent)
            for other in play.delegated
        ]
        yield start, outcome, steps, calls


def _played_calls(
    run: Run,
    play: TurnTrace,
    reference_calls: Sequence[ToolCall],
    earlier_steps: int,
    agent: AgentConfig,
) -> list[ToolCall]:
    declared = {call.tool: call.effect for call in reference_calls}
    calls = (replace(call, effect=call.effect or declared.get(call.tool)) for call in play.calls)
    return [
        classify_call(to_tool_call(call, earlier_steps, executed=call.answer == "live"), run, agent)
        for call in calls
    ]


def _attempted(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Return the calls that were made, or that wait for approval.

    A call that waits for approval counts on both sides, since the candidate's never gets it.
    """
    return [call for call in calls if call.executed is not False or call.paused]


def _with_effects(
    calls: Sequence[ToolCall], agent: AgentConfig
) -> list[tuple[Effect | None, Call]]:
    """Return the calls with their effects, without the writes that failed and changed nothing."""
    done = (call for call in calls if call.effect == "read" or not call.failed)
    return [(call.effect, comparable(call.tool, call.arguments, agent)) for call in done]


def _judged_turns(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[_Turn]:
    earlier = 0
    for start, outcome, _, reference_calls in _recorded_turns(run, outcomes, agent):
        if not outcome.is_judged:
            continue
        play = outcome.play or TurnTrace()
        candidate_calls = _played_calls(run, play, reference_calls, earlier, agent)
        steps = [
            to_step(played, number, start.turn, candidate_calls)
            for number, played in enumerate(play.steps, start=earlier + 1)
        ]
        if steps and outcome.result == "failed":
            steps[-1] = replace(steps[-1], error=outcome.reason)
        findings = [
            replace(played, step=played.step and played.step + earlier) for played in play.findings
        ]
        writes = _writes(_attempted(reference_calls), agent), _writes(candidate_calls, agent)
        difference = compare(*writes, agent, choices_at(start))
        yield _Turn(
            start, outcome, reference_calls, candidate_calls, steps, findings, *writes, difference
        )
        earlier += len(steps)


def _writes(calls: Sequence[ToolCall], agent: AgentConfig) -> list[Call]:
    return [call for effect, call in _with_effects(calls, agent) if effect == "write"]


def _path(calls: Sequence[ToolCall], agent: AgentConfig) -> list[PathCall]:
    return [PathCall.of(call.step, comparable(call.tool, call.arguments, agent)) for call in calls]


def _pair(run: Run, shadow: Run, turns: list[_Turn], agent: AgentConfig) -> Pair:
    reference_writes = [call for turn in turns for call in turn.reference_writes]
    candidate_writes = [call for turn in turns for call in turn.candidate_writes]
    whole = compare(reference_writes, candidate_writes, agent, choices_at(turns[0].start))
    # To run away just where the reference did is a trip on both sides, and no difference.
    failed = shadow.status != "ok" and not shadow.status == run.status == "tripped"
    divergent = [
        turn
        for turn in turns
        if turn.difference.kind != "same" or (failed and turn.outcome.result == "failed")
    ]
    kind, parts_at_step = whole.kind, None
    if divergent:
        turn = divergent[0]
        kind = turn.difference.kind if kind == "same" else kind
        paths = _path(turn.reference_calls, agent), _path(turn.candidate_calls, agent)
        parts_at_step = first_divergent_step(*paths, turn.start.number)
    missed = tuple(call for turn in turns for call in turn.difference.missed)
    extra = tuple(call for turn in turns for call in turn.difference.extra)
    arguments = tuple(found for turn in turns for found in turn.difference.arguments)

    def side(of: Run, calls: Sequence[ToolCall], writes: int) -> PairSide:
        is_human = of.source == "human"
        return PairSide(
            of.run_id, of.version, writes, hands_off(calls), is_human, _path(calls, agent)
        )

    return build_pair(
        run.agent,
        run.case_id,
        side(run, [call for turn in turns for call in turn.reference_calls], len(reference_writes)),
        side(shadow, shadow.calls, len(candidate_writes)),
        Difference("failed" if failed else kind, whole.tools, missed, extra, arguments),
        turn=turns[-1].start.turn,
        parts_at_step=parts_at_step,
        definition=turns[0].outcome.definition,
        mirrored_run_id=run.run_id,
    )
