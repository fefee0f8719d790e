"""Background work on a store, which is tried again for as long as the store is away."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from shadowloop.records.errors import ShadowloopError

log = logging.getLogger(__name__)

AFTER_ERROR_S = 5.0


class Chores:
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
            with surviving(self._name):
                pause_s = job()


@contextmanager
def surviving(name: str) -> Iterator[None]:
    """Logs what the block raises, for work that can be done again."""
    try:
        yield
    except (ShadowloopError, OSError) as error:
        log.error("%s is held up: %s", name, error)
    except Exception:
        log.exception("%s failed, and will be tried again", name)
