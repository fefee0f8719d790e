"""Keep each agent's reading until another could differ, since `serve` asks again and again."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shadowloop.analytics.drift.shifts import Drift
from shadowloop.assembly.derived import Derived

_BUSY_RUNS = 5000
_NEGLIGIBLE_GROWTH = 1.01


@dataclass(frozen=True)
class Stamp:
    schedule: Hashable  # changes with each look by the clock, and when the tables are rebuilt
    runs: int
    detail: Hashable  # changes with any run, and with time while a conversation may settle

    def stands_for(self, later: "Stamp") -> bool:
        """A busy agent's newest runs can wait for its next look."""
        is_busy = _BUSY_RUNS < self.runs <= later.runs < self.runs * _NEGLIGIBLE_GROWTH
        return self == later or (is_busy and self.schedule == later.schedule)


class Kept:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # so that callers share a reading, and its memory
        self._last: WeakKeyDictionary[Derived, dict[str, tuple[Stamp, Drift]]] = WeakKeyDictionary()

    def get(self, derived: Derived, agent: str, stamp: Stamp, read: Callable[[], Drift]) -> Drift:
        with self._lock:
            last = self._last.setdefault(derived, {})
            if agent not in last or not last[agent][0].stands_for(stamp):
                last[agent] = stamp, read()
            return last[agent][1]
