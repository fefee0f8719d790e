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

if TYPE_CHECKING:
    # Functions import asyncio when they need it: it would add a fifth to `import shadowloop`.
    import asyncio

T = TypeVar("T")

MAX_CONVERSATIONS = 10_000
_EMPTY_STATE = BreakerState()

_HOOK_LABEL = "the breaker's hook"
# An event loop holds its tasks only weakly, so this keeps them alive.
_tasks: set[asyncio.Task[None]] = set()


class _Default(Enum):
    RAISE = "raise"


class BreakerTripped(Exception):
    """Raised when a `Breaker` stops a run.

    After a trip, every further model call and tool call of the run raises it too.

    Attributes:
        rule: The name of the rule that stopped the run, such as "repeated_call".
        detail: What the rule found, in words.
        step: The number of the step, counted from 1, or None if it is not known.

    Example:
        try:
            reply = handle(message)
        except sl.BreakerTripped as trip:
            reply = hand_to_a_person(reason=trip.detail)
    """

    def __init__(self, rule: str, detail: str, step: int | None = None) -> None:
        super().__init__(rule, detail, step)
        self.rule = rule
        self.detail = detail
        self.step = step

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"

    def copy(self) -> BreakerTripped:
        """Return a copy to raise, since one exception's traceback would grow with each raise."""
        return BreakerTripped(self.rule, self.detail, self.step)


class Unwind(BaseException):
    """Gets a tripped run out of a loop that catches every `Exception` and tries again.

    The wrapper around the agent, or around a thread pool's work, turns it back into `trip`.
    """

    def __init__(self, trip: BreakerTripped) -> None:
        super().__init__(trip)
        self.trip = trip


Hook = Callable[[BreakerTripped], object]
Action = Literal["warn", "raise", "fallback"] | Hook


@dataclass(frozen=True, kw_only=True)
class Breaker(Limits):
    """The limits that stop a runaway run, and what happens when one is reached.

    Give it to `agent` or `attach`. It holds no state, so agents and threads can share one. Each
    `max_` value is the largest that is allowed, and None switches that rule off. A call that hangs
    is not interrupted.

    Args:
        max_repeats: How many times in a row one call, or one cycle of calls, may be made to no
            effect.
        max_polls: How many times in a row a call may be made in one turn while its results change.
        max_cycle_length: The number of calls in the longest cycle that is detected, from 1 to 100.
        polling: Maps a tool's name or pattern to its own limit, which replaces `max_repeats` and
            `max_polls`.
        max_context_growth: The context's size, as a multiple of the conversation's first context.
        warn_context_growth: The same multiple, above which growth is only reported.
        context_floor_tokens: A context of at most this many tokens never counts as grown.
        max_context_tokens: The context's size in tokens.
        max_context_share: The share of the model's context window, up to 1, above which a step is
            reported.
        stop_context_share: The share of the window that a run may grow to and still call tools.
        context_window_tokens: The size of that window, in place of the one that genai-prices knows.
        max_text_repeats: How many times in a row one text may appear, within a reply or step after
            step.
        check_finish_reason: Whether a truncated or filtered reply is reported.
        max_steps: The number of steps in a run.
        max_tokens: The input and output tokens that a run may have used when it begins a step.
        max_cost_usd: The US dollars that a run may have spent when it begins a step.
        max_seconds: The age in seconds that a run may have when it begins a step or calls a tool.
        fallback: What a stopped run returns: a value, or a function that takes the
            `BreakerTripped`. Without one, the run raises that exception.
        on_trip: Maps a rule's name to "warn", "raise", "fallback" or a hook. A hook, sync or async,
            is called with the `BreakerTripped`, and the run then stops as usual. A single action
            applies to every rule that stops a run by default.
        require: `Order` and `Confirmation` rules. A tool call that would break one raises
            `CallBlocked` and is not executed.

    Example:
        breaker = sl.Breaker(
            max_cost_usd=0.50,
            polling={"get_job_status": 60},
            fallback="Let me get a colleague.",
        )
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

    def resolve_trip(self, trip: BreakerTripped) -> Any:
        """Return the fallback for a trip.

        Raises:
            BreakerTripped: There is no fallback, or `on_trip` says "raise" for the trip's rule.
        """
        if self.fallback is _Default.RAISE or self.action(trip.rule) == "raise":
            raise trip.copy()
        return self.fallback(trip) if callable(self.fallback) else self.fallback


class ConversationCache:
    """The breaker's state for one agent's most recent conversations in this process."""

    def __init__(self) -> None:
        self._states: dict[str, BreakerState] = {}
        self._assertions: dict[str, Sequence[Assertion]] = {}

    def get_state(self, conversation: str | None) -> BreakerState:
        return self._states.get(conversation or "", _EMPTY_STATE)

    def set_state(self, conversation: str, state: BreakerState) -> None:
        _store_recent(self._states, conversation, state)

    def assertions(self, conversation: str, new: Sequence[Assertion]) -> Sequence[Assertion]:
        """Return the conversation's `require` assertions. If it has none yet, it gets `new`."""
        assertions = self._assertions.get(conversation, new)
        _store_recent(self._assertions, conversation, assertions)
        return assertions


def _store_recent(recent: dict[str, T], conversation: str, value: T) -> None:
    """Store a value as the newest entry, and evict the oldest tenth when the cache is full."""
    recent.pop(conversation, None)
    recent[conversation] = value
    if len(recent) > MAX_CONVERSATIONS:
        for oldest in list(recent)[: MAX_CONVERSATIONS // 10]:
            recent.pop(oldest, None)


class TripHookCall:
    """Calls the `on_trip` hook at most once, and keeps the hook's errors from the agent."""

    def __init__(self, hook: Hook, trip: BreakerTripped) -> None:
        # This is a list because only one of two threads can succeed in popping it.
        self._pending_hook = [hook]
        self._trip = trip

    def call(self) -> None:
        """Call the hook without awaiting. An async hook joins the running loop, or gets its own."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            # `asyncio.run` would unset a loop that this thread is keeping for later.
            with (
                contained(_HOOK_LABEL),
                asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
            ):
                runner.run(_await_hook(pending))
        else:
            _create_task(loop, pending)

    async def call_async(self) -> None:
        """Call the hook and wait for it. It goes on even if the agent is cancelled meanwhile."""
        import asyncio

        pending = self._start()
        if pending is None:
            return
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # The agent runs under another library, such as Trio.
            await _await_hook(pending)
        else:
            await asyncio.wait([_create_task(loop, pending)])

    def _start(self) -> Awaitable[object] | None:
        try:
            hook = self._pending_hook.pop()
        except IndexError:
            return None
        result = None
        with contained(_HOOK_LABEL):
            result = hook(self._trip.copy())
        return result if inspect.isawaitable(result) else None


def _create_task(loop: asyncio.AbstractEventLoop, pending: Awaitable[object]) -> asyncio.Task[None]:
    task = loop.create_task(_await_hook(pending))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def _await_hook(pending: Awaitable[object]) -> None:
    with contained(_HOOK_LABEL):
        await pending
