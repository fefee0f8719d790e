"""Wrap a framework's own functions, at the places where it offers no hook that would do."""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shadowloop.sdk.wrapping import Begin, wrap

_lock = threading.Lock()
_applied: set[tuple[object, str]] = set()


class Patch(NamedTuple):
    """`replace` takes the original. What it gives must act as that does outside attached runs."""

    owner: object
    name: str
    replace: Callable[[Any], Any]


def recorded_by(begin: Begin) -> Callable[[Any], Any]:
    return lambda original: wrap(original, begin)


def apply_once(package: str, patches: Sequence[Patch]) -> None:
    """All or none: an agent that only seems to have a breaker is worse than an error here."""
    with _lock:
        for owner, name, _ in patches:
            if not hasattr(owner, name):
                raise RuntimeError(
                    f"attach does not support this version of {package}, which has no {name}. "
                    "See docs/frameworks for the versions that it is tested with."
                )
        for owner, name, replace in patches:
            if (owner, name) not in _applied:
                setattr(owner, name, replace(inspect.getattr_static(owner, name)))
                _applied.add((owner, name))
