"""Replaces functions of other libraries, where they offer no hook that would do.

`attach` and the run-mode worker both patch through this module. Replacements are plain functions
and not proxy objects, because frameworks inspect whether a method is async or a generator.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple

from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.tracing.interceptor import Args, Kwargs
from shadowloop.sdk.tracing.requests import WireRequest
from shadowloop.sdk.tracing.spans import BaseSpan

Decorator = Callable[[Any], Any]

_lock = threading.Lock()
_applied: set[tuple[object, str]] = set()


class Patch(NamedTuple):
    """A function to replace: the attribute `name` of the class or module `owner`."""

    owner: object
    name: str
    decorate: Decorator
    """Returns a replacement, which must act as the original does outside attached runs."""


def patch(owner: Any, name: str, decorate: Decorator) -> None:
    """Replace a function with `decorate(function)`. A static or class method remains one.

    Raises:
        RuntimeError: There is no such function, so a candidate's tools could run for real.
    """
    declared = inspect.getattr_static(owner, name, None)
    if declared is None:
        raise _unsupported("run mode", owner.__name__, name)
    if isinstance(declared, (staticmethod, classmethod)):
        setattr(owner, name, type(declared)(decorate(declared.__func__)))
    else:
        setattr(owner, name, decorate(getattr(owner, name)))


def apply_once(package: str, patches: Sequence[Patch]) -> None:
    """Apply those of an integration's patches that this process has not applied yet.

    Raises:
        RuntimeError: A function is missing. Nothing is patched then, because an agent that only
            seems to have a breaker is worse than an error.
    """
    with _lock:
        for owner, name, _ in patches:
            if not hasattr(owner, name):
                raise _unsupported("attach", package, name)
        for owner, name, decorate in patches:
            if (owner, name) not in _applied:
                patch(owner, name, decorate)
                _applied.add((owner, name))


def around(wrapper: Callable[..., Any]) -> Decorator:
    """Return a decorator that sends each call to `wrapper(original, *args, **kwargs)`."""

    def decorate(original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(original, *args, **kwargs)

        return wraps(original)(call_async if inspect.iscoroutinefunction(original) else call)

    return decorate


def tap_client(client_class: type, begin: Callable[[WireRequest], BaseSpan | None]) -> None:
    """Show `begin` every request that an OpenAI or Anthropic client class sends.

    If `begin` returns an operation, that receives the response or each chunk of its stream.
    """

    def begin_request(args: Args, kwargs: Kwargs) -> BaseSpan | None:
        return begin(WireRequest.of(kwargs.get("options") or args[2]))

    patch(client_class, "request", partial(wrap, begin=begin_request))


def _unsupported(feature: str, package: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{feature} does not support this version of {package}, which has no {name}. "
        "See docs/how-to/frameworks.md for the versions that it is tested with."
    )
