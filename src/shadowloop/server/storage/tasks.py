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

_CHECK_S = 0.25
_FIRST_TRY_S = 2.0
T = TypeVar("T")


class PeriodicTask:
    """Repeats one or more jobs, each in a thread of its own, during a `with` block.

    A job returns the pause in seconds before its next call. One that raises is logged, and called
    again after `AFTER_ERROR_S`. Leaving the block waits for the calls under way, for up to
    `finish_s` in all.

    Example:
        def clean_up() -> float:
            delete_old_files()
            return 60.0

        with PeriodicTask("clean-up", clean_up):
            serve_forever()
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
    """Log and suppress what the block raises. This is for work that can be done again."""
    try:
        yield
    except (ShadowloopError, OSError) as error:
        log.error("%s is held up: %s", name, error)
    except Exception:
        log.exception("%s failed, and will be tried again", name)


class Leadership(Protocol):
    """Proof that this process is the leader, such as a lock that it holds."""

    def check(self) -> None:
        """Raise `OSError` once another process may be the leader."""


H = TypeVar("H", bound=Leadership)


class LeaderTask(Generic[T]):
    """Runs work in only one of the processes that share a store, while the others stand by.

    Args:
        store: The store that the processes share.
        name: What the log calls the work.
        take: Makes this process the leader for a block, or raises `filelock.Timeout`.
        begin: Runs the work for a block. The block ends when the leadership is lost or this task
            ends, and always before the leadership is given up.

    Example:
        take = partial(hold_lock, store, "alerting")
        with LeaderTask(store, "alerting", take, lambda lock: PeriodicTask("alerts", evaluate)):
            serve_forever()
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
        self._was_standby = False
        self._tried = threading.Event()
        self._periodic = PeriodicTask(name, lambda: self._try_to_lead(take, begin))

    def __enter__(self) -> Self:
        self._periodic.__enter__()
        self._tried.wait(_FIRST_TRY_S)
        return self

    def __exit__(self, *_: object) -> None:
        self._periodic.__exit__()

    @property
    def current(self) -> T | None:
        """What `begin` made, or None while this process is not the leader."""
        return self._current

    def _try_to_lead(
        self,
        take: Callable[[], AbstractContextManager[H]],
        begin: Callable[[H], AbstractContextManager[T]],
    ) -> float:
        try:
            with take() as leadership, begin(leadership) as work:
                self._lead(leadership, work)
        except Timeout:
            self._was_standby = True
        finally:
            self._tried.set()
        return self._pause_s

    def _lead(self, leadership: Leadership, work: T) -> None:
        if self._was_standby:
            log.info("%s has passed to this process", self._name)
        self._current = work
        self._tried.set()
        try:
            while not self._periodic.stopping.wait(_CHECK_S):
                leadership.check()
        except OSError as error:
            log.error("%s stops in this process: %s", self._name, error)
        finally:
            self._current = None


@contextmanager
def hold_lock(store: Store, name: str) -> Iterator[Leadership]:
    """Hold the store's lock with this name. Raises `Timeout` at once if it is taken."""
    lock = store.lock(name)
    with lock.acquire(blocking=False):
        yield lock


def is_held(leadership: Leadership) -> bool:
    """Return whether this process is still the leader."""
    try:
        leadership.check()
    except OSError:
        return False
    return True


def standby_pause_s(store: Store) -> float:
    """Return the pause between a standby's attempts to become the leader."""
    return max(_CHECK_S, store.poll_s)
