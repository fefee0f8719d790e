"""A shadow beside the run that it mirrors, in step mode and in run mode."""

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
    PathCall,
    first_parting,
    has_same_path,
    operators_side,
)
from shadowloop.server.pipeline.run_summaries import RunSummary, ShadowSummary, Write, hands_off
from shadowloop.server.pipeline.shadows import (
    ByStep,
    Shadow,
    choices_at,
    counts_in_gate,
    empty_shadow,
    is_whole,
    place_of,
)


def step_shadow(
    run: Run, checked: CheckedRun, outcomes: ByStep, agent: AgentConfig
) -> Shadow | None:
    """None where the candidate was asked about none of the steps."""
    recorded = by_step(run.calls)
    asked = [
        (step, outcome, _StepRules(run, recorded[step.number], agent))
        for step in run.steps
        if (outcome := outcomes.get(step.step_id)) and outcome.is_judged and step.decision
    ]
    if not asked:
        return None
    chosen = [
        (ToolCall(step.number, each.name, each.arguments, executed=False), rules)
        for step, outcome, rules in asked
        for each in outcome.requests
    ]
    shadow = replace(
        empty_shadow(run, outcomes),
        steps=tuple(_shadow_step(step, outcome) for step, outcome, _ in asked),
        calls=tuple(replace(call, effect=rules.effect(call.tool)) for call, rules in chosen),
    )
    shadow = replace(shadow, findings=check_steps(checked, shadow))
    # Beside an operator, a call that the back end refused the reference would be refused too.
    accepted = [
        call
        for call, (_, rules) in zip(shadow.calls, chosen, strict=True)
        if not rules.refused(call)
    ]
    mirroring = ShadowSummary(run.run_id, asked[0][1].definition, "step", is_whole(run, outcomes))
    return Shadow(
        shadow,
        RunSummary.of(replace(shadow, calls=tuple(accepted)), agent, mirroring),
        tuple(rules.pair(step, outcome, shadow) for step, outcome, rules in asked),
    )


def answered_steps(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[PairDecisions]:
    """Yield each step that counts in the gate, with every draw of the candidate."""
    recorded = by_step(run.calls)
    for step in run.steps:
        outcome = outcomes.get(step.step_id)
        if outcome is None or not counts_in_gate(outcome, reference_answered=not step.error):
            continue
        rules = _StepRules(run, recorded[step.number], agent)
        requests = step.decision.requests if step.decision else ()
        # An empty reply is a failure in a shadow, so it is one in the reference too.
        is_empty = not (requests or step.reply)
        reference = rules.decision(requests, step.reply, step.finish_reason, failed=is_empty)
        draws = [
            rules.decision(
                draw.requests, draw.text.strip(), draw.finish_reason, failed=draw.result == "failed"
            )
            if draw.is_judged and step.decision
            else Decision(is_unjudged=True)
            for draw in (outcome, *outcome.redraws)
        ]
        yield PairDecisions(place_of(run, step, outcome), reference, draws, choices_at(step))


class _StepRules:
    """A tool's effect can depend on its arguments, so the recorded step's own calls come first."""

    def __init__(self, run: Run, recorded: Sequence[ToolCall], agent: AgentConfig) -> None:
        self._run, self._recorded, self._agent = run, recorded, agent

    def effect(self, tool: str) -> Effect:
        seen = (call.effect for call in self._recorded if call.tool == tool)
        return next(seen, None) or effect_of(tool, self._run, self._agent)

    def refused(self, call: ToolCall) -> bool:
        return any(each.failed and self._form(each) == self._form(call) for each in self._recorded)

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
        theirs = self._calls(step.decision.requests if step.decision else ())
        ours = self._calls(outcome.requests)
        answer = ours if outcome.result == "answered" else None
        difference = compare(theirs, answer, self._agent, choices_at(step))
        return Pair(
            agent=shadow.agent,
            reference=self._run.version,
            candidate=shadow.version,
            mode="step",
            case_id=shadow.case_id,
            reference_run_id=self._run.run_id,
            candidate_run_id=shadow.run_id,
            definition=outcome.definition,
            mirrored_run_id=self._run.run_id,
            operators_side=operators_side(reference_is_human=self._run.source == "human"),
            step=step.number,
            turn=step.turn,
            difference=difference,
            reference_writes=self._count(theirs, "write"),
            candidate_writes=self._count(ours, "write"),
            missed_writes=self._count(difference.missed, "write"),
            extra_writes=self._count(difference.extra, "write"),
            reference_handoff=self._count(theirs, "handoff") > 0,
            candidate_handoff=self._count(ours, "handoff") > 0,
            parts_at_step=None if difference.kind == "same" else step.number,
        )

    def _form(self, call: ToolCall) -> Call:
        return comparable(call.tool, call.arguments, self._agent)

    def _calls(self, requests: Iterable[ToolRequest]) -> list[Call]:
        return [comparable(each.name, each.arguments, self._agent) for each in requests]

    def _count(self, calls: Iterable[Call], effect: Effect) -> int:
        return sum(self.effect(call.tool) == effect for call in calls)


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


# A run-mode shadow: what a whole candidate did with each turn, beside what the reference did.
#
# Each turn starts again from the reference's history, so writes are compared turn by turn. A refund
# that comes a turn early is a difference, though the conversation as a whole holds the same one.


@dataclass(frozen=True, slots=True)
class _Turn:
    """`start` is the reference's first step. `ours` are numbered as the shadow run's steps are."""

    start: Step
    outcome: Outcome
    theirs: Sequence[ToolCall]
    ours: Sequence[ToolCall]
    steps: Sequence[Step]
    findings: Sequence[Finding]
    their_writes: Sequence[Call]
    our_writes: Sequence[Call]
    difference: Difference


def run_shadow(
    run: Run, checked: CheckedRun, outcomes: ByStep, agent: AgentConfig
) -> Shadow | None:
    """None where no turn could be judged."""
    turns = list(_judged_turns(run, outcomes, agent))
    if not turns:
        return None
    noted = [finding for turn in turns for finding in turn.findings]
    busy_ns = sum(turn.outcome.ended_ns - turn.outcome.started_ns for turn in turns)
    shadow = empty_shadow(run, outcomes)
    shadow = replace(
        shadow,
        ended_ns=shadow.received_ns + busy_ns,
        steps=tuple(step for turn in turns for step in turn.steps),
        calls=tuple(call for turn in turns for call in turn.ours),
        findings=tuple(finding for finding in noted if finding.rule in RULES),
    )
    # Turns are played side by side, so the time between their steps says nothing.
    trips, _ = find_trips(
        replace(shadow, started_ns=None), run.limits or agent.breaker, BreakerState()
    )
    broken = check_turns(checked, shadow, {turn.start.number: turn.steps for turn in turns}, agent)
    others = [finding for finding in noted if finding.rule not in RULES]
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
    return Shadow(shadow, RunSummary.of(shadow, agent, mirroring))


def answered_turns(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[PairDecisions]:
    """Yield each turn that counts in the gate, with every draw of the candidate."""
    for start, outcome, steps, theirs in _recorded_turns(run, outcomes, agent):
        is_last = steps[-1] is run.steps[-1]
        has_answer = not (is_last and run.status in ("error", "cancelled"))
        if not counts_in_gate(outcome, reference_answered=has_answer):
            continue
        own = [step for step in steps if not step.in_tool] or steps
        reference = Decision.of(
            _with_effects(_made(theirs), agent),
            [own[-1].reply] if own[-1].reply else None,
            (step.finish_reason for step in own),
            failed=is_last and run.status == "tripped",
        )
        draws = [_decision(run, draw, theirs, agent) for draw in (outcome, *outcome.redraws)]
        yield PairDecisions(place_of(run, start, outcome), reference, draws, choices_at(start))


def _decision(
    run: Run, outcome: Outcome, theirs: Sequence[ToolCall], agent: AgentConfig
) -> Decision:
    play = outcome.play or TurnTrace()
    if not outcome.is_judged:
        unanswered = (call for call in play.calls if call.answer == "none")
        reads = tuple(comparable(call.tool, call.arguments, agent) for call in unanswered)
        return Decision(reads=reads, is_unjudged=True)
    # A turn that ended at a call has only what the model said on the way, which is no reply.
    ended_at_a_call = any(call.answer == "none" for call in play.calls)
    return Decision.of(
        _with_effects(_played_calls(run, play, theirs, 0, agent), agent),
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
            classify_call(to_tool_call(each, start.number - 1), run, agent)
            for each in play.delegated
        ]
        yield start, outcome, steps, calls


def _played_calls(
    run: Run, play: TurnTrace, theirs: Sequence[ToolCall], earlier_steps: int, agent: AgentConfig
) -> list[ToolCall]:
    declared = {call.tool: call.effect for call in theirs}
    calls = (replace(call, effect=call.effect or declared.get(call.tool)) for call in play.calls)
    return [
        classify_call(to_tool_call(call, earlier_steps, executed=call.answer == "live"), run, agent)
        for call in calls
    ]


def _made(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """A call that waits for approval counts on both sides, since the candidate's never gets it."""
    return [call for call in calls if call.executed is not False or call.paused]


def _with_effects(
    calls: Sequence[ToolCall], agent: AgentConfig
) -> list[tuple[Effect | None, Call]]:
    """A write that failed changed nothing, so it is left out."""
    done = (call for call in calls if call.effect == "read" or not call.failed)
    return [(call.effect, comparable(call.tool, call.arguments, agent)) for call in done]


def _judged_turns(run: Run, outcomes: ByStep, agent: AgentConfig) -> Iterator[_Turn]:
    earlier = 0
    for start, outcome, _, theirs in _recorded_turns(run, outcomes, agent):
        if not outcome.is_judged:
            continue
        play = outcome.play or TurnTrace()
        ours = _played_calls(run, play, theirs, earlier, agent)
        steps = [
            to_step(each, number, start.turn, ours)
            for number, each in enumerate(play.steps, start=earlier + 1)
        ]
        if steps and outcome.result == "failed":
            steps[-1] = replace(steps[-1], error=outcome.reason)
        findings = [replace(each, step=each.step and each.step + earlier) for each in play.findings]
        writes = _writes(_made(theirs), agent), _writes(ours, agent)
        difference = compare(*writes, agent, choices_at(start))
        yield _Turn(start, outcome, theirs, ours, steps, findings, *writes, difference)
        earlier += len(steps)


def _writes(calls: Sequence[ToolCall], agent: AgentConfig) -> list[Call]:
    return [call for effect, call in _with_effects(calls, agent) if effect == "write"]


def _path(calls: Sequence[ToolCall], agent: AgentConfig) -> list[PathCall]:
    return [PathCall.of(call.step, comparable(call.tool, call.arguments, agent)) for call in calls]


def _pair(run: Run, shadow: Run, turns: list[_Turn], agent: AgentConfig) -> Pair:
    theirs = [call for turn in turns for call in turn.their_writes]
    ours = [call for turn in turns for call in turn.our_writes]
    whole = compare(theirs, ours, agent, choices_at(turns[0].start))
    # To run away just where the reference did is a trip on both sides, and no difference.
    failed = shadow.status != "ok" and not shadow.status == run.status == "tripped"
    parted = [
        turn
        for turn in turns
        if turn.difference.kind != "same" or (failed and turn.outcome.result == "failed")
    ]
    kind, parts_at_step = whole.kind, None
    if parted:
        turn = parted[0]
        kind = turn.difference.kind if kind == "same" else kind
        paths = _path(turn.theirs, agent), _path(turn.ours, agent)
        parts_at_step = first_parting(*paths, turn.start.number)
    missed = tuple(call for turn in turns for call in turn.difference.missed)
    extra = tuple(call for turn in turns for call in turn.difference.extra)
    arguments = tuple(found for turn in turns for found in turn.difference.arguments)
    recorded = [call for turn in turns for call in turn.theirs]
    return Pair(
        agent=run.agent,
        reference=run.version,
        candidate=shadow.version,
        mode="run",
        case_id=run.case_id,
        reference_run_id=run.run_id,
        candidate_run_id=shadow.run_id,
        mirrored_run_id=run.run_id,
        operators_side=operators_side(reference_is_human=run.source == "human"),
        definition=turns[0].outcome.definition,
        turn=turns[-1].start.turn,
        difference=Difference("failed" if failed else kind, whole.tools, missed, extra, arguments),
        reference_writes=len(theirs),
        candidate_writes=len(ours),
        missed_writes=len(missed),
        extra_writes=len(extra),
        reference_handoff=hands_off(recorded),
        candidate_handoff=hands_off(shadow.calls),
        same_path=has_same_path(_path(recorded, agent), _path(shadow.calls, agent)),
        parts_at_step=parts_at_step,
    )
