"""Stand in the way of a framework's function, in shadows only."""

import inspect
from collections.abc import Callable
from typing import Any

from shadowloop.sdk.candidate.outbound import refuse
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.tools import ToolError


def patch(owner: Any, name: str, replace: Callable[[Any], Any]) -> None:
    """`replace` takes the original. Where there is none this raises, or tools would run."""
    declared = inspect.getattr_static(owner, name, None)
    if declared is None:
        raise RuntimeError(
            f"run mode does not support this version of {owner.__name__}, which has no {name}. "
            "See docs/frameworks for the versions that it is tested with."
        )
    if isinstance(declared, (staticmethod, classmethod)):
        setattr(owner, name, type(declared)(replace(declared.__func__)))
    else:
        setattr(owner, name, replace(getattr(owner, name)))


def intercepted(interception: Interception) -> Any:
    return wrap(interception.function, lambda args, kwargs: None, interception)


def refused(what: str) -> Callable[[Any], Any]:
    """For a function that acts, and whose calls no recording holds."""

    def ask(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
        refuse("hosted_tool", f"the agent used {what}, which could act for real")

    return lambda original: intercepted(Interception(original, ask))


def shown_failure(answer: ToolOutcome) -> str | None:
    """The text of a failure that the live framework reported as a result, and did not raise."""
    error = answer.error
    # By name, as it was revived: other libraries have a `ToolError` too.
    return error.args[0] if error and type(error).__name__ == ToolError.__name__ else None
