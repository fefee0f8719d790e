"""Building one run from the operators' decisions in a case. It has tool calls and no steps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from shadowloop.records.runs import OperatorAction, Run, ToolCall
from shadowloop.rules.comparison.calls import Call
from shadowloop.server.checks.effects import operators_effect
from shadowloop.server.comparison.operators import match_columns, merge_decisions, respell_tools
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.pipeline.pairs import PathCall
from shadowloop.server.pipeline.run_summaries import RunSummary, Write, comparable_calls

HUMAN_VERSION = "human"


def build_operator_run(trace_id: str, received_ns: Mapping[OperatorDecision, int]) -> Run:
    """Return the operators' run. `received_ns` says when each decision first came."""
    decisions = sorted(received_ns, key=lambda decision: (received_ns[decision], repr(decision)))
    correction = max(decision.correction for decision in decisions)
    decided = tuple(decision.actions for decision in decisions if decision.correction == correction)
    first = decisions[0]
    return Run(
        run_id=trace_id,
        trace_id=trace_id,
        agent=first.agent,
        version=HUMAN_VERSION,
        received_ns=received_ns[first],
        source="human",
        case=first.case,
        calls=operator_calls(merge_decisions(respell_tools(decided))),
        operator_decisions=decided,
    )


def operator_calls(actions: Iterable[OperatorAction]) -> tuple[ToolCall, ...]:
    """Return operators' actions as tool calls that succeeded."""
    return tuple(
        ToolCall(None, action.tool, action.arguments, failed=False, executed=True)
        for action in actions
    )


def with_matched_columns(
    run: RunSummary, case: Sequence[RunSummary], agent: AgentConfig
) -> RunSummary:
    """Return an operators' run with its tools and columns matched to those seen in its case."""
    if not run.operator_decisions:
        return run
    others = [other for other in case if not other.operator_decisions]
    known_calls = [
        call
        for other in others
        for call in (*(write.call for write in other.writes), *other.decision.handoffs)
    ]
    # Of a call that read or failed, only the tool's name is kept.
    known_calls += [Call(step_call.tool, "{}") for other in others for step_call in other.path]
    omitted = {path for other in others for path in other.omitted_arguments}
    actions, unmatched = match_columns(run.operator_decisions, known_calls, omitted)
    calls = comparable_calls(operator_calls(actions), agent, by_human=True)
    effects = {call.tool: operators_effect(call.tool, agent) for call in calls}
    handoffs = tuple(sorted({call for call in calls if effects[call.tool] == "handoff"}))
    return replace(
        run,
        writes=tuple(Write(None, call) for call in calls if effects[call.tool] == "write"),
        decision=replace(run.decision, handoffs=handoffs),
        path=tuple(PathCall.of(None, call) for call in calls),
        unmatched_columns=tuple(unmatched),
    )
