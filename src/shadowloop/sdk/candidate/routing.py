"""The turns that are under way together in one worker, and whose turn a tool call belongs to."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.messages import Reply, ToolRequest
from shadowloop.records.runs import Finding
from shadowloop.sdk.candidate.protocol import TurnRequest
from shadowloop.sdk.candidate.tool_replay import Ending, ToolReplayer, TurnOver
from shadowloop.sdk.tracing.interceptor import OnResult, ToolInvocation, ToolOutcome
from shadowloop.sdk.tracing.requests import ModelRequest
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.tools import agreement

# How well a turn explains a tool call.
_NOT_AT_ALL, _BY_TOOL, _BY_RECORDING, _BY_CHOICE = range(4)


class TurnRouter(ToolReplayer):
    """Meets the threads that have lost their context. It plays no turn, and lets no tool run.

    It is a stage so that what only a stage refuses, such as a hosted tool, is refused there too.
    """

    def __init__(self, job: TurnRequest) -> None:
        super().__init__(job)
        self._members: list[RoutedTurn] = []

    @property
    def under_way(self) -> list["RoutedTurn"]:
        with self._lock:
            self._members = [each for each in self._members if not each.over.is_set()]
            return [*self._members]

    def admit(self, job: TurnRequest) -> "RoutedTurn":
        member = RoutedTurn(job, self)
        with self._lock:
            self._members = [*self.under_way, member]
        return member

    def likeliest(self, asked: ToolInvocation, at_least: int) -> "RoutedTurn | None":
        best = max(self.under_way, key=lambda each: each.fit(asked), default=None)
        return best if best and best.fit(asked) >= at_least else None

    def tool_called(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        is_alone = len(self.under_way) == 1
        if owner := self.likeliest(asked, _NOT_AT_ALL if is_alone else _BY_TOOL):
            return ToolReplayer.tool_called(owner, asked)
        raise RuntimeError(f"{asked.tool} was called from a thread that belongs to no turn")

    def return_kind(self, tool: str) -> str | None:
        return next(filter(None, (each.return_kind(tool) for each in self.under_way)), None)

    def end(self, result: Ending, reason: str | None, finding: Finding | None = None) -> None:
        """Any of the turns may be to blame."""
        for member in self.under_way:
            member.end(result, reason, finding)

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        """Nothing says whose step this is."""

    def model_request_sent(self, body: Mapping[str, Any]) -> None:
        """It counts against the limits of the turn that has made the fewest model calls."""
        if not (members := self.under_way):
            raise TurnOver("a model was asked from a thread that belongs to no turn")
        min(members, key=lambda each: each._meter.calls).model_request_sent(body)

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        pass

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None:
        pass

    def breaker_tripped(self, finding: Finding) -> None:
        pass


class RoutedTurn(ToolReplayer):
    def __init__(self, job: TurnRequest, crowd: TurnRouter) -> None:
        super().__init__(job)
        self._crowd = crowd

    def tool_called(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        """A queue's consumer keeps the context of the turn that started it, and serves them all."""
        if scope := current_scope():
            scope.run.announce_streamed_requests()
        is_own = not self.over.is_set() and self.fit(asked) >= _BY_RECORDING
        owner = None if is_own else self._crowd.likeliest(asked, _BY_CHOICE)
        return ToolReplayer.tool_called(owner or self, asked)

    def fit(self, asked: ToolInvocation) -> int:
        def is_same(arguments: str | None) -> bool:
            return all(agreement(ToolRequest(None, asked.tool, arguments or ""), asked.passed))

        with self._lock:
            chosen = [each.request for each in self._chosen if each.request.name == asked.tool]
            made = sum(each.tool == asked.tool and is_same(each.arguments) for each in self._calls)
        if any(is_same(each.arguments) for each in chosen):
            return _BY_CHOICE
        due = (each for each in self.job.recorded if each.in_turn and each.tool == asked.tool)
        if sum(is_same(each.arguments) for each in due) > made:
            return _BY_RECORDING
        return _BY_TOOL if chosen else _NOT_AT_ALL
