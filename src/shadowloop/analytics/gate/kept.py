"""Keep what was read from the tables for as long as it would be read the same again."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived

T = TypeVar("T")


@dataclass(frozen=True)
class _Reading(Generic[T]):
    value: T
    progress: object
    began_ns: int


@dataclass
class _Slot(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    reading: _Reading[T] | None = None


class Kept(Generic[T]):
    """Keys come from requests, so only the `most` that were used last are kept of each store."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._slots: WeakKeyDictionary[Derived, OrderedDict[Hashable, _Slot[T]]] = (
            WeakKeyDictionary()
        )

    def get(
        self, derived: Derived, key: Hashable, read: Callable[[], T], holds: Callable[[T], bool]
    ) -> T:
        """The value includes all that was acknowledged before this call.

        Callers that arrive during one reading share the next, also while rows keep coming.
        """
        asked_ns = time.perf_counter_ns()
        slot = self._slot(derived, key)
        with slot.lock:
            began_ns = time.perf_counter_ns()
            last = slot.reading
            if last and last.began_ns > asked_ns and holds(last.value):
                return last.value
            catch_up(derived)
            progress = derived.progress().rows
            value = last.value if last and last.progress == progress and holds(last.value) else None
            slot.reading = last = None  # so that two large values are not held at once
            slot.reading = _Reading(read() if value is None else value, progress, began_ns)
            return slot.reading.value

    def _slot(self, derived: Derived, key: Hashable) -> _Slot[T]:
        with self._lock:
            slots = self._slots.setdefault(derived, OrderedDict())
            slot = slots.setdefault(key, _Slot())
            slots.move_to_end(key)
            if len(slots) > self._most:
                slots.popitem(last=False)
            return slot
