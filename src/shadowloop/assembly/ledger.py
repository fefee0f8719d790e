"""Join what a model asked for, what was executed, and the result that the model was then shown."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from shadowloop.assembly.observations import Observation, ToolSeen
from shadowloop.records.messages import ToolRequest, ToolResult
from shadowloop.records.runs import Origin, ToolCall, seconds_between
from shadowloop.rules.arguments import canonical_arguments

_FURTHEST_BACK = 256  # calls with one id, or with none

_StepAndTool = tuple[int | None, str]


@dataclass(slots=True)
class _Entry:
    """A `ToolCall` in the making."""

    step: int | None
    tool: str
    arguments: str | None
    call_id: str | None
    origin: Origin = "model"
    result: str | None = None
    failed: bool | None = None
    duration_s: float | None = None
    executed: bool | None = None
    paused: bool = False
    span: ToolSeen | None = None
    has_stand_in: bool = False  # for its result, until the model is shown one
    is_answered: bool = False
    result_type: str | None = None

    def call(self, stopped: bool) -> ToolCall:
        return ToolCall(
            step=self.step,
            tool=self.tool,
            arguments=self.arguments,
            result=self.result,
            failed=self.failed,
            effect=self.span.effect if self.span else None,
            duration_s=self.duration_s,
            executed=bool(self.executed) if stopped else self.executed,
            origin=self.origin,
            call_id=self.call_id,
            paused=self.paused,
            result_type=self.result_type,
            fault=self.span.fault if self.span else None,
        )


class Ledger:
    """Give it one run's events in the order in which they happened."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._by_id: dict[str | None, list[_Entry]] = defaultdict(list)
        self._requests: dict[_StepAndTool, deque[_Entry]] = defaultdict(deque)
        self._by_arguments: dict[_StepAndTool, dict[str, deque[_Entry]]] = {}  # made when needed

    def requested(self, step: int, request: ToolRequest) -> None:
        entry = self._enter(_Entry(step, request.name, request.arguments, request.id))
        self._requests[step, entry.tool].append(entry)
        self._by_arguments.pop((step, entry.tool), None)

    def executed(self, step: int | None, span: Observation, seen: ToolSeen) -> int | None:
        """Returns the step that asked for the call: `step`, unless its id says otherwise."""
        is_helper = span.in_tool and seen.call_id is None
        entry = None if is_helper else self._request_for(step, seen)
        if entry is None:
            origin: Origin = "tool" if span.in_tool else "application"
            entry = self._enter(_Entry(step, seen.tool, seen.arguments, seen.call_id, origin))
        failed = span.status in ("error", "tripped")
        entry.span = seen
        entry.paused = span.status == "paused"
        # Other people's status messages are often whole tracebacks.
        entry.has_stand_in = failed and seen.result is None and span.run_span is None
        entry.result = span.error if failed and seen.result is None else seen.result
        entry.failed = failed if failed or entry.paused or span.status == "ok" else None
        entry.result_type = seen.result_type if failed or seen.result is not None else None
        entry.duration_s = seconds_between(span.start_ns, span.end_ns)
        entry.executed = span.status not in ("paused", "tripped")
        return entry.step

    def answered(self, result: ToolResult, duration_s: float | None = None) -> None:
        """Ids can repeat, so a result belongs to the nearest unanswered call with its id."""
        candidates = self._by_id[result.id] if result.id else self._entries
        entry = _nearest(candidates, lambda entry: not entry.is_answered)
        if entry is None:
            return
        entry.is_answered = True
        if entry.span is None:
            entry.failed, entry.executed, entry.duration_s = False, True, duration_s
        if entry.result is None or entry.has_stand_in:
            entry.result = result.content
        if result.failed:
            entry.failed = True

    def calls(self, *, stopped: bool = False) -> tuple[ToolCall, ...]:
        """In a run that `stopped` early, a call with no span and no result never ran."""
        in_order = sorted(self._entries, key=lambda entry: entry.step or 0)
        return tuple([entry.call(stopped) for entry in in_order])

    def _enter(self, entry: _Entry) -> _Entry:
        self._entries.append(entry)
        self._by_id[entry.call_id].append(entry)
        return entry

    def _request_for(self, step: int | None, seen: ToolSeen) -> _Entry | None:
        def is_open(entry: _Entry) -> bool:
            return entry.span is None and entry.tool == seen.tool

        if seen.call_id and (entry := _nearest(self._by_id[seen.call_id], is_open)):
            return entry
        key = step, seen.tool
        first = _first_open(self._requests[key])
        if len(self._requests[key]) < 2 or seen.arguments is None:
            return first
        if key not in self._by_arguments:
            alike = self._by_arguments[key] = defaultdict(deque)
            for entry in self._requests[key]:
                alike[canonical_arguments(seen.tool, entry.arguments or "")].append(entry)
        wanted = canonical_arguments(seen.tool, seen.arguments)
        return _first_open(self._by_arguments[key][wanted]) or first


def _first_open(entries: deque[_Entry]) -> _Entry | None:
    """Those before it are dropped, so that a step with thousands of calls is gone through once."""
    while entries and entries[0].span is not None:
        entries.popleft()
    return entries[0] if entries else None


def _nearest(entries: list[_Entry], wanted: Callable[[_Entry], bool]) -> _Entry | None:
    """The first wanted entry of the latest step that has one."""
    found = None
    for entry in entries[: -_FURTHEST_BACK - 1 : -1]:
        if found is not None and entry.step != found.step:
            break
        if wanted(entry):
            found = entry
    return found
