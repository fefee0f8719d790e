"""Intercepts LangChain and LangGraph, where `BaseTool.run` or `arun` runs every tool."""

import copy
from collections.abc import Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools.base import BaseTool

from shadowloop.integrations.interception import intercepted, reported_failure
from shadowloop.integrations.langchain.tools import chosen_arguments, is_transfer
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    return_or_raise,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments, signature_of


def intercept() -> None:
    patch(BaseTool, "run", _intercepting)
    patch(BaseTool, "arun", _intercepting)


def _intercepting(run: Callable[..., Any]) -> Any:
    def deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
        """Run a stub through the original, so that callbacks and error handlers work as usual."""
        return run(_stub_tool(args[0], outcome, kwargs.get("tool_call_id")), *args[1:], **kwargs)

    return intercepted(Interception(run, _describe, deliver, _read))


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
    tool, call_id = args[0], kwargs.get("tool_call_id")
    given = bind_arguments(("self", "tool_input"), args, kwargs)["tool_input"]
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
    # Both versions of pydantic's `ValidationError` are a `ValueError`.
    except ValueError as error:
        return error
    return None


def _stub_tool(tool: BaseTool, outcome: ToolOutcome, call_id: str | None) -> BaseTool:
    """Return a copy of the tool whose body only gives the outcome."""

    def body(*args: Any, **kwargs: Any) -> Any:
        text = reported_failure(outcome)
        if text is not None and call_id is not None:
            return ToolMessage(text, tool_call_id=call_id, name=tool.name, status="error")
        return return_or_raise(outcome, args, kwargs)

    async def async_body(*args: Any, **kwargs: Any) -> Any:
        return body()

    stub = copy.copy(tool)
    # An artifact is not shown to the model, and so is not in the recording.
    vars(stub).update(_run=body, _arun=async_body, response_format="content")
    return stub


def _read(result: object) -> object:
    return result.content if isinstance(result, ToolMessage) else result
