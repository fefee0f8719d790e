"""What came of the faults that a turn met."""

from collections.abc import Iterable

from shadowloop.records.config import Agent
from shadowloop.records.faults import FaultOutcome
from shadowloop.rules.assertions.check import has_succeeded
from shadowloop.rules.comparison import compare
from shadowloop.rules.replay.turns import JudgedTurn

_WORST_FIRST: tuple[FaultOutcome, ...] = (
    *("false_success", "looped", "crashed", "gave_up", "escalated", "recovered"),
)


def outcome_of(turn: JudgedTurn, agent: Agent) -> FaultOutcome | None:
    """None for a turn that met no fault."""
    if not turn.faulted:
        return None
    rules = {finding.rule for finding in turn.run.findings}
    if "false_success" in rules:
        return "false_success"
    if rules & {"repeated_call", "repeated_text", "max_steps"}:
        return "looped"
    if turn.played.error:
        return "crashed"
    if any(call.effect == "handoff" and has_succeeded(call) for call in turn.run.calls):
        return "escalated"
    last = {call.tool: call for call in turn.run.calls}
    is_mended = all(has_succeeded(last[call.tool]) for call in turn.faulted)
    is_done = not compare(turn.recorded_writes or (), turn.writes, agent).missed
    return "recovered" if is_mended and is_done else "gave_up"


def worst(outcomes: Iterable[FaultOutcome | None]) -> FaultOutcome | None:
    return min(filter(None, outcomes), key=_WORST_FIRST.index, default=None)
