"""A reading that is renewed in the background when asked for, in a bounded share of the time."""

import logging
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

from shadowloop.records.errors import ShadowloopError

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAVED_S = 5.0  # of work that idle time can save up, so that a small store is always read afresh
_QUICK_S = 2.0
_TURNS_REMEMBERED = 15


class TimeAllowance:
    """Lets repeated work take `share` of the time, with pauses of at most `longest_pause_s`.

    A turn is charged no more than the median of the last ones. A turn that was slow because the
    machine was busy therefore causes no pause, which would outlast that load many times over.
    """

    def __init__(self, share: float, longest_pause_s: float = 120.0) -> None:
        self._share = share
        self._longest_pause_s = longest_pause_s
        self._paid_at_s = -math.inf
        # Until several turns have been slow, the work is taken to be quick.
        self._durations_s = deque([0.0] * 3, _TURNS_REMEMBERED)

    def permits(self, now_s: float) -> bool:
        return now_s >= self._paid_at_s

    def spend(self, began_s: float, ended_s: float) -> float:
        """Charge one turn, and return the pause that must follow it."""
        self._durations_s.append(ended_s - began_s)
        cost_s = min(ended_s - began_s, statistics.median_low(self._durations_s))
        paid_at_s = max(self._paid_at_s, began_s - _SAVED_S / self._share) + cost_s / self._share
        self._paid_at_s = min(paid_at_s, ended_s + self._longest_pause_s)
        return max(self._paid_at_s - ended_s, 0.0)


class BackgroundRefresh(Generic[T]):
    """The last result of `read`, which is None before the first and after a failure.

    Args:
        prepare: Waits for what `read` needs. Its time is not charged.
        outlasts_failure: Keep the last result after a failure, as for counters, which stay true.
    """

    def __init__(
        self,
        read: Callable[[], T],
        prepare: Callable[[], object],
        share: float,
        *,
        outlasts_failure: bool = False,
    ) -> None:
        self._outlasts_failure = outlasts_failure
        self.value: T | None = None
        self.failures = 0
        self._asked_s = self._read_at_s = time.monotonic()
        self._read = read
        self._prepare = prepare
        self._allowance = TimeAllowance(share)
        self._is_quick = True
        self._is_closed = False
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "paced")
        self._renewal: Future[None] | None = None

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._read_at_s

    def renew(self) -> None:
        with self._lock:
            is_idle = self._renewal is None or self._renewal.done()
            if is_idle and not self._is_closed and self._allowance.permits(time.monotonic()):
                self._asked_s = time.monotonic()
                self._renewal = self._worker.submit(self._renew)

    def wait_if_quick(self, patience_s: float) -> None:
        """Patience counts from the reading's start. After a slow one, nobody waits at all."""
        if self._is_quick:
            self.wait(max(self._asked_s + patience_s - time.monotonic(), 0))

    def wait(self, timeout_s: float | None = None) -> None:
        wait([self._renewal] if self._renewal else [], timeout_s)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._worker.shutdown()

    def _renew(self) -> None:
        asked_s = began_s = self._asked_s
        try:
            self._prepare()
            began_s = time.monotonic()
            self.value, self._read_at_s = self._read(), asked_s
        except Exception as error:
            self.failures += 1
            if not self._outlasts_failure:
                self.value = None
            is_known = isinstance(error, ShadowloopError | OSError)
            log.error("the store could not be read: %s", error, exc_info=not is_known)
        ended_s = time.monotonic()
        self._allowance.spend(began_s, ended_s)
        self._is_quick = ended_s - asked_s < _QUICK_S
