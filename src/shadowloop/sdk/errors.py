"""Keeps the SDK's own errors from reaching the agent.

Failing to record a call must never make the call fail, so this module catches every `Exception`.
"""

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
"""How many exceptions have been suppressed, by the function or callback that raised them."""
_warned: set[str] = set()


def never_raises(function: Callable[P, T]) -> Callable[P, T | None]:
    """Decorate a function so that it returns None instead of raising an `Exception`.

    Each exception is counted, and the first of each function is logged.
    """
    function_name = function.__qualname__

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            caught[function_name] += 1
            if caught[function_name] == 1:
                log.warning(
                    "shadowloop left something unrecorded in %s", function_name, exc_info=True
                )
            return None

    return wrapper


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Suppress, count and log the exceptions of a user's callback, which `what` names."""
    try:
        yield
    except Exception:
        caught[what] += 1
        log.exception("%s failed", what)


def warn_once(message: str, *details: object) -> None:
    """Log a warning, unless the same `message` has been logged before.

    It does not use `warnings.warn`, because an application may have turned that into an error.
    """
    if message not in _warned:
        _warned.add(message)
        log.warning(message, *details)
