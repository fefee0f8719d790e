"""Intercepts AutoGen's `AssistantAgent`, which calls workbenches and handoffs in one function."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from autogen_agentchat.agents import AssistantAgent, CodeExecutorAgent
from autogen_core.models import FunctionExecutionResult
from autogen_core.tools import StaticWorkbench

from shadowloop.integrations.autogen.intercept_tools import rejection
from shadowloop.integrations.interception import intercepted, refusing, reported_failure
from shadowloop.sdk.candidate.tool_replay import TurnOver
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.tools import parse_arguments

_PARAMETERS = ("tool_call", "workbench", "handoff_tools", "agent_name", "cancellation", "stream")


def intercept() -> None:
    patch(AssistantAgent, "_execute_tool_call", _intercepting)
    patch(CodeExecutorAgent, "execute_code_block", refusing("a code executor"))


def _intercepting(execute: Callable[..., Any]) -> Any:
    inner = intercepted(Interception(execute, _describe, _deliver, lambda pair: pair[1].content))

    @functools.wraps(execute)
    async def execute_or_end(*args: Any, **kwargs: Any) -> Any:
        try:
            return await inner(*args, **kwargs)
        except TurnOver as over:
            # The agent waits for the end of this stream, and a team handles only an `Exception`.
            bind_arguments(_PARAMETERS, args, kwargs)["stream"].put_nowait(None)
            raise RuntimeError("the shadow's turn is over") from over

    return execute_or_end


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
    given = bind_arguments(_PARAMETERS, args, kwargs)
    call = given["tool_call"]
    is_transfer = any(tool.name == call.name for tool in given["handoff_tools"])
    return ToolInvocation(
        call.name,
        parse_arguments(call.arguments) or {},
        takes_text=True,
        is_transfer=is_transfer,
        rejection=None if is_transfer else _rejection(call, given["workbench"]),
    )


def _rejection(call: Any, workbenches: Sequence[Any]) -> Exception | None:
    """Return the error that the agent would give for an invalid call, in the agent's own words.

    Only a static workbench can be checked without calling it.
    """
    try:
        arguments = json.loads(call.arguments)
    except json.JSONDecodeError as error:
        return ValueError(f"Error: {error}")
    for workbench in workbenches:
        if not isinstance(workbench, StaticWorkbench):
            return None
        name = workbench._override_name_to_original.get(call.name, call.name)
        if tool := next((known for known in workbench._tools if known.name == name), None):
            return rejection(tool, arguments or {})
    return LookupError(f"Error: tool '{call.name}' not found in any workbench")


def _deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    call, error = bind_arguments(_PARAMETERS, args, kwargs)["tool_call"], outcome.error
    content = (
        str(outcome.value) if error is None else reported_failure(outcome) or str(error).strip()
    )
    return call, FunctionExecutionResult(
        content=content, name=call.name, call_id=call.id, is_error=error is not None
    )
