"""A lock between processes, which a dead holder does not keep."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

from filelock import Timeout


class LockLost(OSError):
    """The holder was out of touch for too long, and another process has taken the lock."""


class Lock(ABC):
    """Any thread may release it. One object cannot be acquired twice."""

    def __init__(self, name: str, pause_s: float) -> None:
        self.name = name
        self._pause_s = pause_s

    def acquire(
        self, timeout: float = math.inf, *, blocking: bool = True
    ) -> AbstractContextManager[None]:
        """Raises `filelock.Timeout`. The result can be used in a `with`, which releases it."""
        deadline = time.monotonic() + (timeout if blocking else 0)
        while not self._take():
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise Timeout(self.name)
            time.sleep(min(self._pause_s, left_s))
        return _Held(self.release)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def _take(self) -> bool: ...

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Returns only if nobody else has held it since it was acquired.

        Raises `LockLost` if somebody has, and another `OSError` if that cannot be known.
        """


class _Held(AbstractContextManager[None]):
    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._release()
