"""Helpers that pass a framework's tool calls to a shadow's interceptor."""

from collections.abc import Callable
from typing import Any

from shadowloop.sdk.candidate.outbound import refuse
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.patching import Decorator
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    return_or_raise,
)
from shadowloop.sdk.tracing.tools import ToolError


def intercepting(
    describe: Callable[[Args, Kwargs], ToolInvocation | None],
    deliver: Callable[[ToolOutcome, Args, Kwargs], Any] = return_or_raise,
    read: Callable[[Any], object] = lambda result: result,
) -> Decorator:
    """Return a decorator that intercepts a function. `Interception` explains the arguments."""
    return lambda original: intercepted(Interception(original, describe, deliver, read))


def intercepted(interception: Interception) -> Any:
    """Return a replacement for the interception's function. Outside a shadow it only calls that."""
    return wrap(interception.function, lambda args, kwargs: None, interception)


def refusing(what: str) -> Decorator:
    """Return a decorator that fails the turn, for a function whose effects no recording holds."""

    def describe(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
        refuse("hosted_tool", f"the agent used {what}, which could act for real")

    return intercepting(describe)


def reported_failure(outcome: ToolOutcome) -> str | None:
    """Return the text of a failure that the live framework reported as a result, if it is one."""
    error = outcome.error
    # Compare by name, since the error may have been rebuilt as another library's `ToolError`.
    return error.args[0] if error and type(error).__name__ == ToolError.__name__ else None
