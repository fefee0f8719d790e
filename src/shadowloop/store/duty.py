"""Work that one process at a time may do, and that passes to another when that one is gone."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, Protocol, Self, TypeVar

from filelock import Timeout

from shadowloop.store.chores import Chores
from shadowloop.store.folder import Store

log = logging.getLogger(__name__)

_CHECK_S = 0.25
_FIRST_TRY_S = 2.0


class Held(Protocol):
    def check(self) -> None:
        """Raises `OSError` once another process may have the duty."""


H = TypeVar("H", bound=Held)
T = TypeVar("T")


class Duty(Generic[T]):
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
        self._chores = Chores(name, lambda: self._try(take, begin))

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

    def _hold(self, held: Held, work: T) -> None:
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
def holding(store: Store, name: str) -> Iterator[Held]:
    """Raises `Timeout` at once where another process has the lock."""
    lock = store.lock(name)
    with lock.acquire(blocking=False):
        yield lock


def is_held(held: Held) -> bool:
    try:
        held.check()
    except OSError:
        return False
    return True


def standby_pause_s(store: Store) -> float:
    return max(_CHECK_S, store.poll_s)
