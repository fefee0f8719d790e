"""Decides which turn a tool call belongs to, when several turns run at once in one worker."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.messages import Reply, ToolRequest
from shadowloop.records.runs import Finding
from shadowloop.sdk.candidate.protocol import TurnRequest
from shadowloop.sdk.candidate.tool_replay import ToolReplayer, TurnOver, TurnStatus
from shadowloop.sdk.tracing.interceptor import OnResult, ToolInvocation, ToolOutcome
from shadowloop.sdk.tracing.requests import ModelRequest
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.tools import argument_matches

# The scores for how well a turn explains a tool call: not at all; its model asked for that tool;
# its recording has that very call; its model asked for that very call.
_NO_MATCH, _BY_TOOL, _BY_RECORDING, _BY_CHOICE = range(4)


class TurnRouter(ToolReplayer):
    """The interceptor for threads that have lost their context. It passes their calls to a turn.

    It runs no turn itself. It is a `ToolReplayer` so that what only that class refuses, such as a
    hosted tool, is refused in those threads too.
    """

    def __init__(self, turn_request: TurnRequest) -> None:
        super().__init__(turn_request)
        self._turns: list[RoutedTurn] = []

    @property
    def active_turns(self) -> list["RoutedTurn"]:
        with self._lock:
            self._turns = [turn for turn in self._turns if not turn.over.is_set()]
            return [*self._turns]

    def admit(self, turn_request: TurnRequest) -> "RoutedTurn":
        """Register a new turn, and return its interceptor."""
        turn = RoutedTurn(turn_request, self)
        with self._lock:
            self._turns = [*self.active_turns, turn]
        return turn

    def best_match(self, invocation: ToolInvocation, min_score: int) -> "RoutedTurn | None":
        """Return the active turn that best explains a call, if its score is high enough."""
        best = max(self.active_turns, key=lambda turn: turn.match_score(invocation), default=None)
        return best if best and best.match_score(invocation) >= min_score else None

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        is_alone = len(self.active_turns) == 1
        if owner := self.best_match(invocation, _NO_MATCH if is_alone else _BY_TOOL):
            return ToolReplayer.tool_called(owner, invocation)
        raise RuntimeError(f"{invocation.tool} was called from a thread that belongs to no turn")

    def return_kind(self, tool: str) -> str | None:
        return next(filter(None, (turn.return_kind(tool) for turn in self.active_turns)), None)

    def end(self, result: TurnStatus, reason: str | None, finding: Finding | None = None) -> None:
        """End every active turn, since any of them may be the cause."""
        for turn in self.active_turns:
            turn.end(result, reason, finding)

    def model_asked(self, request: ModelRequest, replaces: ModelRequest | None = None) -> None:
        """Ignore the request, since nothing shows which turn it belongs to."""

    def model_request_sent(self, body: Mapping[str, Any]) -> None:
        """Count the request against the limits of the turn with the fewest model calls."""
        if not (turns := self.active_turns):
            raise TurnOver("a model was asked from a thread that belongs to no turn")
        min(turns, key=lambda turn: turn._meter.calls).model_request_sent(body)

    def model_answered(
        self, request: ModelRequest, reply: Reply, provider: str | None, started_ns: int
    ) -> None:
        pass

    def tool_chosen(self, request: ToolRequest, *, while_streaming: bool) -> None:
        pass

    def breaker_tripped(self, finding: Finding) -> None:
        pass


class RoutedTurn(ToolReplayer):
    """The interceptor of one turn that runs beside others."""

    def __init__(self, turn_request: TurnRequest, router: TurnRouter) -> None:
        super().__init__(turn_request)
        self._router = router

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        """Answer the call, or pass it to another turn whose model asked for it.

        A queue's consumer keeps the context of the turn that started it, but serves all turns.
        """
        if scope := current_scope():
            scope.run.announce_streamed_requests()
        is_own = not self.over.is_set() and self.match_score(invocation) >= _BY_RECORDING
        owner = None if is_own else self._router.best_match(invocation, _BY_CHOICE)
        return ToolReplayer.tool_called(owner or self, invocation)

    def match_score(self, invocation: ToolInvocation) -> int:
        """Return how well this turn explains a tool call, from `_NO_MATCH` to `_BY_CHOICE`."""

        def is_same(arguments: str | None) -> bool:
            return all(
                argument_matches(
                    ToolRequest(None, invocation.tool, arguments or ""), invocation.passed
                )
            )

        with self._lock:
            chosen = [
                call.request
                for call in self._pending_requests
                if call.request.name == invocation.tool
            ]
            made = sum(
                call.tool == invocation.tool and is_same(call.arguments) for call in self._calls
            )
        if any(is_same(call.arguments) for call in chosen):
            return _BY_CHOICE
        expected = (
            call
            for call in self.turn_request.recorded
            if call.in_turn and call.tool == invocation.tool
        )
        if sum(is_same(call.arguments) for call in expected) > made:
            return _BY_RECORDING
        return _BY_TOOL if chosen else _NO_MATCH
