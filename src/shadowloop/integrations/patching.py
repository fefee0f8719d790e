"""Wrap a framework's own functions, at the places where it offers no hook that would do."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple

from shadowloop.sdk.decorators import Begin, wrap
from shadowloop.sdk.tool_guards import CallBlocked

_lock = threading.Lock()
_applied: set[tuple[object, str]] = set()


class Patch(NamedTuple):
    """`replace` takes the original. What it gives must act as that does outside attached runs."""

    owner: object
    name: str
    replace: Callable[[Any], Any]


def recorded_by(begin: Begin) -> Callable[[Any], Any]:
    return lambda original: wrap(original, begin)


def tool_recorded_by(
    begin: Begin, as_result: Callable[[CallBlocked, Sequence[Any], Mapping[str, Any]], Any]
) -> Callable[[Any], Any]:
    """A blocked call gives the model a result to read, where an exception would end the run."""

    def replace(original: Any) -> Any:
        recorded = wrap(original, begin)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return recorded(*args, **kwargs)
            except CallBlocked as blocked:
                return as_result(blocked, args, kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            try:
                return await recorded(*args, **kwargs)
            except CallBlocked as blocked:
                return as_result(blocked, args, kwargs)

        return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)

    return replace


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
