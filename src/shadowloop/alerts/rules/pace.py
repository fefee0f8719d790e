"""When each agent's conversations usually begin, and when it was last heard."""

import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shadowloop.alerts.rules.queries import query
from shadowloop.alerts.rules.traffic import PROMPT_S, WEEK_S
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived

_KEPT_S = 3 * WEEK_S


@dataclass(frozen=True)
class Pace:
    """`begun` counts the conversations that began in each of `minutes_s`, which are in order."""

    agent: str
    last_s: float
    minutes_s: NDArray[np.float64]
    begun: NDArray[np.int64]

    def between(self, start_s: float, end_s: float) -> int:
        first, last = np.searchsorted(self.minutes_s, (start_s, end_s))
        return int(self.begun[first:last].sum())


class PaceReader:
    """Agents that are known only from imports have no pace. Lanes share it."""

    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        self._lock = threading.Lock()
        self._paces: list[Pace] = []
        self._progress: object = None
        self._read_s = 0.0

    def read(self, now_s: float) -> list[Pace]:
        with self._lock:
            if now_s != self._read_s:  # the rules of one round share a look
                catch_up(self._derived)
                if (progress := self._derived.progress().recordings) != self._progress:
                    self._paces, self._progress = self._query(now_s), progress
                self._read_s = now_s
            return self._paces

    def live_agents(self, now_s: float) -> list[str]:
        return sorted(pace.agent for pace in self.read(now_s) if now_s - pace.last_s < WEEK_S)

    def _query(self, now_s: float) -> list[Pace]:
        times = {"since_s": now_s - _KEPT_S, "now_s": now_s, "prompt_s": PROMPT_S}
        return [
            Pace(row["agent"], row["last_s"], np.array(row["minutes_s"]), np.array(row["begun"]))
            for row in query(self._derived, "pace", ["runs"], **times)
        ]
