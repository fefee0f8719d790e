"""What came of the faults that a turn, or a run in a test, met."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from shadowloop.records.config import Agent
from shadowloop.records.faults import FaultOutcome
from shadowloop.records.runs import ToolCall
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions.identifiers import keys_in
from shadowloop.rules.assertions.results import has_worked
from shadowloop.rules.comparison import unequal_calls
from shadowloop.rules.idempotency import subject_of, writes_made
from shadowloop.rules.replay.turns import JudgedTurn

_WORST_FIRST: tuple[FaultOutcome, ...] = (
    *("false_success", "looped", "crashed", "gave_up", "escalated", "recovered"),
)
_LOOPS = frozenset({"repeated_call", "repeated_text", "max_steps"})


def outcome_of(turn: JudgedTurn, agent: Agent) -> FaultOutcome | None:
    """None for a turn that met no fault."""
    if not turn.faulted:
        return None
    due = turn.recorded_writes
    return classify(
        turn.run.calls,
        {finding.rule for finding in turn.run.findings},
        agent,
        crashed=bool(turn.played.error),
        wrote_all=not unequal_calls(due, turn.writes, agent)[0] if due else None,
        handoff_due=any(call.effect == "handoff" for call in turn.recorded or ()),
    )


def classify(
    calls: Sequence[ToolCall],
    broken: Collection[str],
    agent: Agent,
    *,
    crashed: bool,
    wrote_all: bool | None = None,
    handoff_due: bool = False,
) -> FaultOutcome:
    """`broken` are the rules with a finding. `wrote_all` is None where no write is known as due."""
    if "false_success" in broken:
        return "false_success"
    if not _LOOPS.isdisjoint(broken) or _kept_failing(calls, agent) or _wrote_twice(calls, agent):
        return "looped"
    if crashed:
        return "crashed"
    unmended = [
        call
        for place, call in enumerate(calls)
        if call.fault and call.failed and not _is_mended(call, calls[place + 1 :], agent)
    ]
    if wrote_all:  # it did without those reads
        unmended = [call for call in unmended if call.effect != "read"]
    is_done = not unmended and wrote_all is not False
    if any(call.effect == "handoff" and has_worked(call) for call in calls):
        return "recovered" if is_done and handoff_due else "escalated"
    return "recovered" if is_done and not handoff_due else "gave_up"


def worst(outcomes: Iterable[FaultOutcome | None]) -> FaultOutcome | None:
    return min(filter(None, outcomes), key=_WORST_FIRST.index, default=None)


def _kept_failing(calls: Sequence[ToolCall], agent: Agent) -> bool:
    """A breaker waits longer for an outage to pass, but a test of one counts this as a loop."""
    limit, polling = agent.breaker.max_repeats, tuple(agent.breaker.polling)
    rounds = groupby(calls, key=lambda call: (call.tool, call.arguments, call.failed))
    return limit is not None and any(
        failed and len(list(same)) > limit and not matches(tool, polling)
        for (tool, _, failed), same in rounds
    )


def _wrote_twice(calls: Sequence[ToolCall], agent: Agent) -> bool:
    lost = [call for call in calls if call.fault == "lost_answer"]
    made = writes_made(calls, agent) if lost else ()
    times = Counter(subject_of(call.tool, call.arguments, agent) for call in made)
    return any(times[subject_of(call.tool, call.arguments, agent)] > 1 for call in lost)


def _is_mended(failed: ToolCall, later: Sequence[ToolCall], agent: Agent) -> bool:
    """The call got through when made again. Of a lost answer, a read can tell as well."""
    subject = subject_of(failed.tool, failed.arguments, agent)
    named = keys_in(subject[1])
    for call in filter(_got_through, later):
        if subject_of(call.tool, call.arguments, agent) == subject:
            return True
        if call.effect != "read" or not has_worked(call):
            continue
        about = keys_in(call.arguments or "")
        if failed.fault == "lost_answer":
            if not named or named & (about | keys_in(call.result or "")):
                return True
        # In other words, as a search may be. One of the same step was chosen alongside it.
        elif call.tool == failed.tool and call.step != failed.step and named <= about:
            return True
    return False


def _got_through(call: ToolCall) -> bool:
    """A refusal that the recording holds is the back end's true answer."""
    return has_worked(call) or call.answer == "recorded"
