"""LangChain and LangGraph: every tool is run by `BaseTool.run` or `arun`."""

import copy
from collections.abc import Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools.base import BaseTool

from shadowloop.integrations.interception import intercepted, patch, shown_failure
from shadowloop.integrations.langchain.formats import chosen_arguments, is_transfer
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    as_function_would,
)
from shadowloop.sdk.tracing.requests import named
from shadowloop.sdk.tracing.snapshots import signature_of


def intercept() -> None:
    patch(BaseTool, "run", _intercepting)
    patch(BaseTool, "arun", _intercepting)


def _intercepting(run: Callable[..., Any]) -> Any:
    def deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
        """Through the original, so that callbacks, error handlers and formatting are as live."""
        return run(_answering(args[0], answer, kwargs.get("tool_call_id")), *args[1:], **kwargs)

    return intercepted(Interception(run, _ask, deliver, _read))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
    tool, call_id = args[0], kwargs.get("tool_call_id")
    given = named(("self", "tool_input"), args, kwargs)["tool_input"]
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    signature = signature_of(function)
    return ToolInvocation(
        tool.name,
        chosen_arguments(tool, given),
        function=function,
        takes_text=call_id is not None,
        changes_state="Command" in str(signature and signature.return_annotation),
        is_transfer=is_transfer(tool),
        rejection=_rejection(tool, given, call_id),
    )


def _rejection(tool: BaseTool, given: Any, call_id: str | None) -> Exception | None:
    try:
        tool._to_args_and_kwargs(copy.copy(given), call_id)
    except ValueError as error:  # which both versions of pydantic's `ValidationError` are
        return error
    return None


def _answering(tool: BaseTool, answer: ToolOutcome, call_id: str | None) -> BaseTool:
    """A copy of the tool whose body gives the answer."""

    def body(*args: Any, **kwargs: Any) -> Any:
        shown = shown_failure(answer)
        if shown is not None and call_id is not None:
            return ToolMessage(shown, tool_call_id=call_id, name=tool.name, status="error")
        return as_function_would(answer, args, kwargs)

    async def async_body(*args: Any, **kwargs: Any) -> Any:
        return body()

    stand_in = copy.copy(tool)
    # An artifact is not shown to the model, and so is not in the recording.
    vars(stand_in).update(_run=body, _arun=async_body, response_format="content")
    return stand_in


def _read(result: object) -> object:
    return result.content if isinstance(result, ToolMessage) else result
