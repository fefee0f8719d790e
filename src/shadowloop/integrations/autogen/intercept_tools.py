"""Intercepts AutoGen's tools, where a workbench or the user's own agent runs them."""

from collections.abc import Mapping
from typing import Any

from autogen_core.tools import BaseStreamTool, BaseTool
from pydantic import ValidationError

from shadowloop.integrations.interception import intercepting
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    return_or_raise,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments


def intercept() -> None:
    patch(BaseTool, "run_json", intercepting(_describe))
    # The last item of such a stream is the tool's result.
    patch(
        BaseStreamTool,
        "run_json_stream",
        intercepting(_describe, _deliver_stream, lambda items: items[-1]),
    )


def rejection(tool: Any, arguments: Mapping[str, Any]) -> Exception | None:
    """Return the error with which a tool would refuse the arguments, if any."""
    try:
        tool.args_type().model_validate(arguments)
    except ValidationError as error:
        return error
    return None


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
    tool, arguments = args[0], bind_arguments(("self", "args"), args, kwargs)["args"]
    function = getattr(tool, "_func", None)
    return ToolInvocation(
        tool.name, arguments, function=function, rejection=rejection(tool, arguments)
    )


def _deliver_stream(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> list[Any]:
    return [return_or_raise(outcome, args, kwargs)]
