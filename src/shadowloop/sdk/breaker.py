"""The live circuit breaker: limits that stop a run, and what it answers instead."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message
from shadowloop.rules.breakers import Memory
from shadowloop.rules.repeats import Repeats

MAX_CONVERSATIONS = 10_000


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

    def again(self) -> "BreakerTripped":
        """A copy to raise, since one exception's traceback would grow with each raise."""
        return BreakerTripped(self.rule, self.detail, self.step)


class Unwind(BaseException):
    """Gets a tripped run out of a loop that catches every `Exception` and tries again."""


@dataclass(frozen=True, kw_only=True)
class Breaker(Limits):
    """Limits that stop a run. It holds no state, so agents and threads can share one.

    A trip raises `BreakerTripped`, unless there is a `fallback`: the answer to return instead,
    or a function that makes one from the `BreakerTripped`.
    """

    fallback: Any = _Default.RAISE

    def answer(self, trip: BreakerTripped) -> Any:
        if self.fallback is _Default.RAISE:
            raise trip.again()
        return self.fallback(trip) if callable(self.fallback) else self.fallback


class Conversations:
    """The breaker's memory of this process's most recent conversations."""

    def __init__(self) -> None:
        self._memories: dict[str, Memory] = {}

    def recall(
        self, conversation: str | None, history: Sequence[Message], limits: Limits
    ) -> Memory:
        """Calls in the prompt's history come first: another process may have served those turns."""
        memory = self._memories.get(conversation or "", Memory())
        requests = [request for message in history for request in message.requests]
        if not requests or limits.max_repeats is None:
            return memory
        longest = limits.max_cycle_length * max(limits.max_repeats, 0, *limits.polling.values())
        repeats = Repeats()
        for request in requests[-longest:]:
            repeats = repeats.after(request.name, request.arguments, limits)
        return Memory(repeats, memory.first_contexts)

    def remember(self, conversation: str, memory: Memory) -> None:
        self._memories.pop(conversation, None)
        self._memories[conversation] = memory
        if len(self._memories) > MAX_CONVERSATIONS:
            for oldest in list(self._memories)[: MAX_CONVERSATIONS // 10]:
                self._memories.pop(oldest, None)
