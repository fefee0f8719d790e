"""Make one call of a tool call that waited for approval and the span that later carried it out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shadowloop.records.runs import Run, ToolCall
from shadowloop.rules.arguments import canonical_arguments


class _Waiting(NamedTuple):
    run: Run
    position: int
    call: ToolCall


def join_resumed(runs: Iterable[Run]) -> dict[str, tuple[ToolCall, ...]]:
    """The calls of the runs that this changes. A call stays with the step that asked for it.

    A release may come between the pause and the approval, so versions are not told apart.
    """
    conversations: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        conversations[run.agent, run.conversation_id or run.trace_id].append(run)
    joined: dict[str, tuple[ToolCall, ...]] = {}
    for turns in conversations.values():
        if not all(call.executed for run in turns for call in run.calls):
            turns.sort(key=lambda run: (run.started_ns or 0, run.run_id))
            joined.update(_join(turns))
    return joined


def _join(turns: Sequence[Run]) -> Iterator[tuple[str, tuple[ToolCall, ...]]]:
    calls = {run.run_id: dict(enumerate(run.calls)) for run in turns}
    waiting: list[_Waiting] = []
    for run in turns:
        for position, call in enumerate(run.calls):
            held = _Waiting(run, position, call)
            if call.origin != "model" and (first := _resumed_by(call, waiting)):
                waiting.remove(first)
                del calls[run.run_id][position]
                held = first._replace(call=_with_outcome(first.call, call))
                calls[first.run.run_id][first.position] = held.call
            if not held.call.executed and not held.call.failed:
                waiting.append(held)
        if run.steps:  # the conversation has gone on without those of earlier runs
            waiting = [held for held in waiting if held.run is run]
    for run in turns:
        if (joined := tuple(calls[run.run_id].values())) != run.calls:
            yield run.run_id, joined


def _resumed_by(call: ToolCall, waiting: Sequence[_Waiting]) -> _Waiting | None:
    return next((held for held in waiting if _is_same_call(held, call)), None)


def _is_same_call(held: _Waiting, later: ToolCall) -> bool:
    """Some frameworks pause before the tool has a span. Then the id is all that there is."""
    first = held.call
    if first.tool != later.tool:
        return False
    if first.call_id and later.call_id:
        return first.call_id == later.call_id
    if not first.paused and held.run.status != "paused":
        return False
    if first.arguments is None or later.arguments is None:
        return True
    asked, given = (canonical_arguments(first.tool, a) for a in (first.arguments, later.arguments))
    return asked == given


def _with_outcome(first: ToolCall, later: ToolCall) -> ToolCall:
    return replace(
        later,
        step=first.step,
        arguments=first.arguments or later.arguments,
        origin=first.origin,
        call_id=first.call_id,
    )
