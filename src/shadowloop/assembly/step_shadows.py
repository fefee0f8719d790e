"""A step-mode shadow: each of the candidate's answers beside the step that it mirrors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shadowloop.assembly.pair_details import Answered
from shadowloop.assembly.pairs import Pair, operators_side
from shadowloop.assembly.run_summaries import RunSummary, ShadowSummary
from shadowloop.assembly.shadows import (
    ByStep,
    Shadow,
    choices_at,
    counts_in_gate,
    empty_shadow,
    is_whole,
    place_of,
)
from shadowloop.records.config import Agent
from shadowloop.records.messages import Message, Text, ToolRequest
from shadowloop.records.outcomes import Outcome
from shadowloop.records.runs import Effect, Run, Step, ToolCall, seconds_between
from shadowloop.rules.assertions.checker import by_step
from shadowloop.rules.assertions.dialogue import Checked
from shadowloop.rules.assertions.shadows import check_steps
from shadowloop.rules.comparison import Call, comparable, compare
from shadowloop.rules.decisions import Decision
from shadowloop.rules.effects import effect_of


def step_shadow(run: Run, checked: Checked, outcomes: ByStep, agent: Agent) -> Shadow | None:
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


def answered_steps(run: Run, outcomes: ByStep, agent: Agent) -> Iterator[Answered]:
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
        yield Answered(place_of(run, step, outcome), reference, draws, choices_at(step))


class _StepRules:
    """A tool's effect can depend on its arguments, so the recorded step's own calls come first."""

    def __init__(self, run: Run, recorded: Sequence[ToolCall], agent: Agent) -> None:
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
