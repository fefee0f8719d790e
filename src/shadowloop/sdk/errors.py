"""The one place that catches broadly: no error of ours may reach the agent."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("shadowloop")
caught: Counter[str] = Counter()
_warned: set[str] = set()


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """Turn an exception into None. It is counted, and logged the first time in each function."""
    place = function.__qualname__

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            caught[place] += 1
            if caught[place] == 1:
                log.warning("shadowloop left something unrecorded in %s", place, exc_info=True)
            return None

    return guard


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Keep the errors of a user's callback from the agent. Each is counted and logged."""
    try:
        yield
    except Exception:
        caught[what] += 1
        log.exception("%s failed", what)


def warn_once(message: str, *details: object) -> None:
    """Log, rather than `warnings.warn`, which an application may have turned into an error."""
    if message not in _warned:
        _warned.add(message)
        log.warning(message, *details)
