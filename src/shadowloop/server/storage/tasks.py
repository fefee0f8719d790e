"""Background tasks: periodic ones, and those that only one process may run at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, Protocol, Self, TypeVar

from filelock import Timeout

from shadowloop.records.errors import ShadowloopError
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

AFTER_ERROR_S = 5.0


class PeriodicTasks:
    """Repeats each job in a thread of its own. A job returns the pause before its next turn.

    Leaving the block waits for the turns under way, for up to `finish_s` in all.
    """

    def __init__(self, name: str, *jobs: Callable[[], float], finish_s: float | None = None):
        self.stopping = threading.Event()
        self._name = name
        self._finish_s = finish_s
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], name=name, daemon=True)
            for job in jobs
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        began_s = time.monotonic()
        for thread in self._threads:
            waited_s = time.monotonic() - began_s
            thread.join(None if self._finish_s is None else max(self._finish_s - waited_s, 0))

    def _repeat(self, job: Callable[[], float]) -> None:
        pause_s = 0.0
        while not self.stopping.wait(pause_s):
            pause_s = AFTER_ERROR_S
            with log_errors(self._name):
                pause_s = job()


@contextmanager
def log_errors(name: str) -> Iterator[None]:
    """Logs what the block raises, for work that can be done again."""
    try:
        yield
    except (ShadowloopError, OSError) as error:
        log.error("%s is held up: %s", name, error)
    except Exception:
        log.exception("%s failed, and will be tried again", name)


_CHECK_S = 0.25
_FIRST_TRY_S = 2.0


class Leadership(Protocol):
    def check(self) -> None:
        """Raises `OSError` once another process may have the duty."""


H = TypeVar("H", bound=Leadership)
T = TypeVar("T")


class LeaderTask(Generic[T]):
    """Stands by until `take` raises no `Timeout`, and then keeps what `begin` makes open.

    That is closed when the lock is lost or the block ends, and always before the lock is released.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        take: Callable[[], AbstractContextManager[H]],
        begin: Callable[[H], AbstractContextManager[T]],
    ) -> None:
        self._name = name
        self._pause_s = standby_pause_s(store)
        self._current: T | None = None
        self._has_stood_by = False
        self._tried = threading.Event()
        self._chores = PeriodicTasks(name, lambda: self._try(take, begin))

    def __enter__(self) -> Self:
        self._chores.__enter__()
        self._tried.wait(_FIRST_TRY_S)
        return self

    def __exit__(self, *_: object) -> None:
        self._chores.__exit__()

    @property
    def current(self) -> T | None:
        """What `begin` made, for as long as the duty is this process's."""
        return self._current

    def _try(
        self,
        take: Callable[[], AbstractContextManager[H]],
        begin: Callable[[H], AbstractContextManager[T]],
    ) -> float:
        try:
            with take() as held, begin(held) as work:
                self._hold(held, work)
        except Timeout:
            self._has_stood_by = True
        finally:
            self._tried.set()
        return self._pause_s

    def _hold(self, held: Leadership, work: T) -> None:
        if self._has_stood_by:
            log.info("%s has passed to this process", self._name)
        self._current = work
        self._tried.set()
        try:
            while not self._chores.stopping.wait(_CHECK_S):
                held.check()
        except OSError as error:
            log.error("%s stops in this process: %s", self._name, error)
        finally:
            self._current = None


@contextmanager
def holding(store: Store, name: str) -> Iterator[Leadership]:
    """Raises `Timeout` at once where another process has the lock."""
    lock = store.lock(name)
    with lock.acquire(blocking=False):
        yield lock


def is_held(held: Leadership) -> bool:
    try:
        held.check()
    except OSError:
        return False
    return True


def standby_pause_s(store: Store) -> float:
    return max(_CHECK_S, store.poll_s)
