"""The operators' decisions in one case to one run, which has tool calls and no steps."""

from collections import Counter
from collections.abc import Mapping, Sequence

from shadowloop.records.decisions import Action, Decision
from shadowloop.records.runs import Run, ToolCall
from shadowloop.rules.arguments import canonical_arguments

HUMAN_VERSION = "human"


def build_operator_run(trace_id: str, received_ns: Mapping[Decision, int]) -> Run:
    """`received_ns` says when each of the case's decisions first came."""
    decisions = sorted(received_ns, key=lambda each: (received_ns[each], repr(each)))
    correction = max(each.correction for each in decisions)
    actions = _merged([each for each in decisions if each.correction == correction])
    first = decisions[0]
    return Run(
        run_id=trace_id,
        trace_id=trace_id,
        agent=first.agent,
        version=HUMAN_VERSION,
        received_ns=received_ns[first],
        source="human",
        case=first.case,
        calls=tuple(
            ToolCall(None, action.tool, action.arguments, failed=False, executed=True)
            for action in actions
        ),
    )


def _merged(decisions: Sequence[Decision]) -> list[Action]:
    """Exports overlap and requests are retried, so an action counts as often as any one says.

    An action without arguments is taken for one that another decision gives with them.
    """
    detailed: Counter[Action] = Counter()
    tools: Counter[str] = Counter()
    for decision in decisions:
        tools |= Counter(action.tool for action in decision.actions)
        detailed |= Counter(
            Action(action.tool, canonical_arguments(action.tool, action.arguments))
            for action in decision.actions
            if action.arguments is not None
        )
    bare = tools - Counter(action.tool for action in detailed.elements())
    return [*detailed.elements(), *(Action(tool, None) for tool in bare.elements())]
