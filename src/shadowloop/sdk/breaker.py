"""The live circuit breaker: the limits that stop a run, and what happens in its place."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shadowloop.records.limits import Limits
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.runs import RULES, WARNING_RULES
from shadowloop.rules.assertions.base import Assertion
from shadowloop.rules.breakers.monitor import BreakerState
from shadowloop.sdk.errors import contained

T = TypeVar("T")

MAX_CONVERSATIONS = 10_000
_NO_MEMORY = BreakerState()


class _Default(Enum):
    RAISE = "raise"


class BreakerTripped(Exception):
    """A breaker stopped the run. `rule`, `detail` and `step` are those of its finding."""

    def __init__(self, rule: str, detail: str, step: int | None = None) -> None:
        super().__init__(rule, detail, step)
        self.rule = rule
        self.detail = detail
        self.step = step

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"

    def again(self) -> BreakerTripped:
        """A copy to raise, since one exception's traceback would grow with each raise."""
        return BreakerTripped(self.rule, self.detail, self.step)


class Unwind(BaseException):
    """Gets a tripped run out of a loop that catches every `Exception` and tries again.

    The agent's wrapper, or that of a pool's work, turns it back into `trip`.
    """

    def __init__(self, trip: BreakerTripped) -> None:
        super().__init__(trip)
        self.trip = trip


Hook = Callable[[BreakerTripped], object]
Action = Literal["warn", "raise", "fallback"] | Hook


@dataclass(frozen=True, kw_only=True)
class Breaker(Limits):
    """Limits that stop a run. It holds no state, so agents and threads can share one.

    A trip raises `BreakerTripped`, unless there is a `fallback`: the answer to return instead,
    or a function that makes one from the `BreakerTripped`.

    `on_trip` maps a rule to "warn", "raise", "fallback", or a hook that is given the trip before
    the run stops as above. One action alone stands for every rule that stops a run by default.

    `require` lists `Order` and `Confirmation` rules. A tool whose call would break one raises
    `CallBlocked` instead of running.
    """

    fallback: Any = _Default.RAISE
    on_trip: Action | Mapping[str, Action] | None = None
    require: Sequence[Order | Confirmation] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        is_list = isinstance(self.require, (list, tuple))
        if not is_list or not all(isinstance(rule, (Order, Confirmation)) for rule in self.require):
            raise TypeError(
                f"require takes a list of sl.Order and sl.Confirmation, not {self.require!r}"
            )
        for rule, action in self._actions.items():
            if rule not in RULES:
                raise ValueError(f"on_trip has no rule {rule!r}; the rules are {', '.join(RULES)}")
            if not callable(action) and action not in ("warn", "raise", "fallback"):
                raise ValueError(
                    f'on_trip takes "warn", "raise", "fallback" or a function, not {action!r}'
                )
            if action == "fallback" and self.fallback is _Default.RAISE:
                raise ValueError('on_trip says "fallback", so give the Breaker a fallback=')

    @property
    def _actions(self) -> Mapping[str, Action]:
        if isinstance(self.on_trip, Mapping):
            return self.on_trip
        if self.on_trip is None:
            return {}
        return {rule: self.on_trip for rule in RULES if rule not in WARNING_RULES}

    def action(self, rule: str, *, only_warns: bool = False) -> Action:
        """Return what a finding does. A warning stops a run only if `on_trip` names its rule."""
        if only_warns and not (isinstance(self.on_trip, Mapping) and rule in self.on_trip):
            return "warn"
        stop: Action = "raise" if self.fallback is _Default.RAISE else "fallback"
        return self._actions.get(rule, "warn" if rule in WARNING_RULES else stop)

    def answer(self, trip: BreakerTripped) -> Any:
        if self.fallback is _Default.RAISE or self.action(trip.rule) == "raise":
            raise trip.again()
        return self.fallback(trip) if callable(self.fallback) else self.fallback


class ConversationCache:
    """The breaker's memory of this process's most recent conversations."""

    def __init__(self) -> None:
        self._memories: dict[str, BreakerState] = {}
        self._checks: dict[str, Sequence[Assertion]] = {}

    def recall(self, conversation: str | None) -> BreakerState:
        return self._memories.get(conversation or "", _NO_MEMORY)

    def remember(self, conversation: str, memory: BreakerState) -> None:
        _keep(self._memories, conversation, memory)

    def checks(self, conversation: str, fresh: Sequence[Assertion]) -> Sequence[Assertion]:
        """Those that follow the conversation, which are `fresh` if it is new here."""
        checks = self._checks.get(conversation, fresh)
        _keep(self._checks, conversation, checks)
        return checks


def _keep(recent: dict[str, T], conversation: str, value: T) -> None:
    recent.pop(conversation, None)
    recent[conversation] = value
    if len(recent) > MAX_CONVERSATIONS:
        for oldest in list(recent)[: MAX_CONVERSATIONS // 10]:
            recent.pop(oldest, None)


# Call the hook that hands a tripped run to a person: once, and keeping its errors to itself.
#
# asyncio is imported where it is used, since it would add a fifth to the time of `import
# shadowloop`.


if TYPE_CHECKING:
    import asyncio

_HOOK = "the breaker's hook"
_tasks: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class Escalation:
    def __init__(self, hook: Hook, trip: BreakerTripped) -> None:
        self._uncalled = [hook]  # of two threads that pop it, only one can succeed
        self._trip = trip

    def call(self) -> None:
        """For a caller that cannot await: an async hook joins the running loop, or gets its own."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            # Not `asyncio.run`, which would unset a loop that this thread is keeping for later.
            with contained(_HOOK), asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                runner.run(_finish(pending))
        else:
            _as_task(loop, pending)

    async def call_async(self) -> None:
        """The hook goes on even if the agent is cancelled while it waits."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # under Trio, say
            await _finish(pending)
        else:
            await asyncio.wait([_as_task(loop, pending)])

    def _start(self) -> Awaitable[object] | None:
        try:
            hook = self._uncalled.pop()
        except IndexError:
            return None
        result = None
        with contained(_HOOK):
            result = hook(self._trip.again())
        return result if inspect.isawaitable(result) else None


def _as_task(loop: asyncio.AbstractEventLoop, pending: Awaitable[object]) -> asyncio.Task[None]:
    task = loop.create_task(_finish(pending))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _finish(pending: Awaitable[object]) -> None:
    with contained(_HOOK):
        await pending
