"""Ways to avoid repeating a slow query.

`QueryCache` keeps the results of queries by key. `BackgroundRefresh` is for a caller that must not
wait even for the first result. `TimeAllowance` limits how much time repeated work takes.
"""

import logging
import math
import statistics
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from shadowloop.records.errors import ShadowloopError
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BURST_S = 5.0
"""The seconds of work that idle time can save up, so that a small store is always read afresh."""
_QUICK_S = 2.0
_DURATIONS_KEPT = 15
_RENEWAL_SHARE_OF_TIME = 0.2


@dataclass
class _Entry(Generic[T]):
    """A cached value, with the lock that its callers queue on."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    value: T | None = None
    table_version: object = None
    checked_ns: int = 0


class QueryCache(Generic[T]):
    """A least-recently-used cache of query results, kept separately for each warehouse.

    Callers that ask for the same key at the same time share one query. Keys come from requests,
    so each warehouse keeps at most `max_entries` of them.

    Example:
        totals = QueryCache[int](max_entries=16)
        totals.get_current(warehouse, agent, lambda: count_runs(warehouse, agent), lambda _: True)
    """

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._lock = threading.Lock()
        self._entries = WeakKeyDictionary[Warehouse, OrderedDict[Hashable, _Entry[T]]]()
        self._allowance = TimeAllowance(_RENEWAL_SHARE_OF_TIME)
        self._renewal: threading.Thread | None = None

    def get(
        self,
        warehouse: Warehouse,
        key: Hashable,
        read: Callable[[], T],
        is_valid: Callable[[T], bool],
    ) -> T:
        """Return the cached value if `is_valid` accepts it, or else cache and return `read()`."""
        entry = self._entry(warehouse, key)
        with entry.lock:
            if entry.value is None or not is_valid(entry.value):
                entry.value = read()
            return entry.value

    def get_current(
        self,
        warehouse: Warehouse,
        key: Hashable,
        read: Callable[[], T],
        is_valid: Callable[[T], bool],
    ) -> T:
        """Like `get`, but the value also includes every fact acknowledged before this call.

        Callers that arrive during one query share the next, even while new rows keep coming.
        """
        asked_ns = time.perf_counter_ns()
        entry = self._entry(warehouse, key)
        with entry.lock:
            began_ns = time.perf_counter_ns()
            if entry.value is not None and entry.checked_ns > asked_ns and is_valid(entry.value):
                return entry.value
            catch_up(warehouse)
            version = warehouse.progress().rows
            if entry.value is None or entry.table_version != version or not is_valid(entry.value):
                # Release the old value first, so that two large ones are not held at once.
                entry.value = None
                entry.value = read()
            entry.table_version, entry.checked_ns = version, began_ns
            return entry.value

    def get_recent(
        self,
        warehouse: Warehouse,
        key: Hashable,
        read: Callable[[], T],
        is_valid: Callable[[T], bool],
    ) -> T:
        """Like `get`, but a cached value is also read again in the background, for the next caller.

        One value is renewed at a time, and renewals take at most a fifth of the time.
        """
        entry = self._entry(warehouse, key)
        value = entry.value
        if value is None or not is_valid(value):
            return self.get(warehouse, key, read, is_valid)
        with self._lock:
            is_idle = self._renewal is None or not self._renewal.is_alive()
            if is_idle and self._allowance.permits(time.monotonic()):
                self._renewal = threading.Thread(
                    target=copy_context().run, args=(self._renew, entry, read), name="cache"
                )
                self._renewal.start()
        return value

    def _renew(self, entry: _Entry[T], read: Callable[[], T]) -> None:
        """Read a value again. If that fails, the next caller reads it and gets the error."""
        began_s = time.monotonic()
        with entry.lock:
            try:
                entry.value = read()
            except Exception as error:  # noqa: BLE001
                log.warning("a cached result could not be renewed: %s", error)
                entry.value = None
        self._allowance.spend(began_s, time.monotonic())

    def _entry(self, warehouse: Warehouse, key: Hashable) -> _Entry[T]:
        with self._lock:
            entries = self._entries.setdefault(warehouse, OrderedDict())
            entry = entries.setdefault(key, _Entry())
            entries.move_to_end(key)
            if len(entries) > self._max_entries:
                entries.popitem(last=False)
            return entry


class TimeAllowance:
    """A rate limiter that lets repeated work take `share` of the time.

    Pauses last at most `longest_pause_s`. An execution is charged no more than the median of the
    recent ones. One that was slow because the machine was busy therefore causes no pause, which
    would outlast that load many times over.
    """

    def __init__(self, share: float, longest_pause_s: float = 120.0) -> None:
        self._share = share
        self._longest_pause_s = longest_pause_s
        self._next_allowed_s = -math.inf
        # The work is assumed to be quick until several executions have been slow.
        self._durations_s = deque([0.0] * 3, _DURATIONS_KEPT)

    def permits(self, now_s: float) -> bool:
        """Return whether the pause after the last execution is over."""
        return now_s >= self._next_allowed_s

    def spend(self, began_s: float, ended_s: float) -> float:
        """Charge one execution, and return the pause in seconds that must follow it."""
        self._durations_s.append(ended_s - began_s)
        cost_s = min(ended_s - began_s, statistics.median_low(self._durations_s))
        next_allowed_s = (
            max(self._next_allowed_s, began_s - _MAX_BURST_S / self._share) + cost_s / self._share
        )
        self._next_allowed_s = min(next_allowed_s, ended_s + self._longest_pause_s)
        return max(self._next_allowed_s - ended_s, 0.0)


class BackgroundRefresh(Generic[T]):
    """The last result of `read`, renewed on a background thread whenever `renew` is called.

    `value` is None before the first result and after a failure.

    Args:
        read: Runs the query.
        prepare: Waits for what `read` needs. Its time is not charged.
        share: The largest share of the time that `read` may take.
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
        self._worker = ThreadPoolExecutor(1, "refresh")
        self._renewal: Future[None] | None = None

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._read_at_s

    def renew(self) -> None:
        """Start a refresh, unless one is running or the time allowance is used up."""
        with self._lock:
            is_idle = self._renewal is None or self._renewal.done()
            if is_idle and not self._is_closed and self._allowance.permits(time.monotonic()):
                self._asked_s = time.monotonic()
                self._renewal = self._worker.submit(self._renew)

    def wait_if_quick(self, timeout_s: float) -> None:
        """Wait until `timeout_s` after the refresh began, unless the previous refresh was slow."""
        if self._is_quick:
            self.wait(max(self._asked_s + timeout_s - time.monotonic(), 0))

    def wait(self, timeout_s: float | None = None) -> None:
        """Wait for the refresh that is running, if there is one."""
        wait([self._renewal] if self._renewal else [], timeout_s)

    def close(self, *, waits: bool = True) -> None:
        with self._lock:
            self._is_closed = True
        self._worker.shutdown(waits)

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
