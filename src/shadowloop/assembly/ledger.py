"""Join what a model asked for, what was executed, and the result that the model was then shown."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from shadowloop.assembly.observations import Observation, ToolSeen
from shadowloop.records.messages import ToolRequest, ToolResult
from shadowloop.records.runs import Origin, ToolCall, seconds_between
from shadowloop.rules.arguments import canonical_arguments

_FURTHEST_BACK = 256  # calls with one id, or with none


@dataclass(slots=True)
class _Entry:
    call: ToolCall
    has_span: bool = False
    has_stand_in: bool = False  # for its result, until the model is shown one
    is_answered: bool = False


class Ledger:
    """Give it one run's events in the order in which they happened."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._by_id: dict[str | None, list[_Entry]] = defaultdict(list)
        self._requests: dict[int | None, list[_Entry]] = defaultdict(list)  # by step

    def requested(self, step: int, request: ToolRequest) -> None:
        entry = self._enter(ToolCall(step, request.name, request.arguments, call_id=request.id))
        self._by_id[request.id].append(entry)
        self._requests[step].append(entry)

    def executed(self, step: int | None, span: Observation, seen: ToolSeen) -> int | None:
        """Returns the step that asked for the call: `step`, unless its id says otherwise."""
        is_helper = span.in_tool and seen.call_id is None
        entry = None if is_helper else self._request_for(step, seen)
        if entry is None:
            origin: Origin = "tool" if span.in_tool else "application"
            call = ToolCall(step, seen.tool, seen.arguments, origin=origin, call_id=seen.call_id)
            entry = self._enter(call)
            self._by_id[seen.call_id].append(entry)
        failed = span.status in ("error", "tripped")
        paused = span.status == "paused"
        entry.has_span = True
        # Other people's status messages are often whole tracebacks.
        entry.has_stand_in = failed and seen.result is None and span.run_span is None
        entry.call = replace(
            entry.call,
            result=span.error if failed and seen.result is None else seen.result,
            failed=failed if failed or paused or span.status == "ok" else None,
            effect=seen.effect,
            result_type=seen.result_type if failed or seen.result is not None else None,
            duration_s=seconds_between(span.start_ns, span.end_ns),
            executed=span.status not in ("paused", "tripped"),
            paused=paused,
            fault=seen.fault,
        )
        return entry.call.step

    def answered(self, result: ToolResult, duration_s: float | None = None) -> None:
        """Ids can repeat, so a result belongs to the nearest unanswered call with its id."""
        candidates = self._by_id[result.id] if result.id else self._entries
        entry = _nearest(candidates, lambda entry: not entry.is_answered)
        if entry is None:
            return
        entry.is_answered = True
        call = entry.call
        if not entry.has_span:
            call = replace(call, failed=False, executed=True, duration_s=duration_s)
        entry.call = replace(
            call,
            result=result.content if call.result is None or entry.has_stand_in else call.result,
            failed=True if result.failed else call.failed,
        )

    def calls(self, *, stopped: bool = False) -> tuple[ToolCall, ...]:
        """In a run that `stopped` early, a call with no span and no result never ran."""
        calls = (entry.call for entry in self._entries)
        if stopped:
            calls = (replace(call, executed=call.executed or False) for call in calls)
        return tuple(sorted(calls, key=lambda call: call.step or 0))

    def _enter(self, call: ToolCall) -> _Entry:
        self._entries.append(_Entry(call))
        return self._entries[-1]

    def _request_for(self, step: int | None, seen: ToolSeen) -> _Entry | None:
        def is_open(entry: _Entry) -> bool:
            return not entry.has_span and entry.call.tool == seen.tool

        if seen.call_id and (entry := _nearest(self._by_id[seen.call_id], is_open)):
            return entry
        same_tool = [entry for entry in self._requests[step] if is_open(entry)]
        if len(same_tool) > 1 and seen.arguments is not None:
            wanted = canonical_arguments(seen.tool, seen.arguments)
            for entry in same_tool:
                if canonical_arguments(seen.tool, entry.call.arguments or "") == wanted:
                    return entry
        return same_tool[0] if same_tool else None


def _nearest(entries: list[_Entry], wanted: Callable[[_Entry], bool]) -> _Entry | None:
    """The first wanted entry of the latest step that has one."""
    found = None
    for entry in itertools.islice(reversed(entries), _FURTHEST_BACK):
        if found is not None and entry.call.step != found.call.step:
            break
        if wanted(entry):
            found = entry
    return found
