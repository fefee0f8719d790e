"""AutoGen's tools, where an agent of the user's own or a workbench runs them."""

from collections.abc import Callable, Mapping
from typing import Any

from autogen_core.tools import BaseStreamTool, BaseTool
from pydantic import ValidationError

from shadowloop.integrations.interception import intercepted, patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    as_function_would,
)
from shadowloop.sdk.tracing.requests import named


def intercept() -> None:
    patch(BaseTool, "run_json", _intercepting)
    patch(BaseStreamTool, "run_json_stream", _intercepting_stream)


def rejection(tool: Any, arguments: Mapping[str, Any]) -> Exception | None:
    try:
        tool.args_type().model_validate(arguments)
    except ValidationError as error:
        return error
    return None


def _intercepting(run: Callable[..., Any]) -> Any:
    return intercepted(Interception(run, _ask))


def _intercepting_stream(run: Callable[..., Any]) -> Any:
    """The last item of such a stream is the tool's result."""

    def deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> list[Any]:
        return [as_function_would(answer, args, kwargs)]

    return intercepted(Interception(run, _ask, deliver, lambda items: items[-1]))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
    tool, arguments = args[0], named(("self", "args"), args, kwargs)["args"]
    function = getattr(tool, "_func", None)
    return ToolInvocation(
        tool.name, arguments, function=function, rejection=rejection(tool, arguments)
    )
