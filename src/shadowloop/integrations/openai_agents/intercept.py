"""The OpenAI Agents SDK: function tools (MCP's and agents among them) and handoffs."""

from collections.abc import Callable
from typing import Any

from agents import tool as tools
from agents.exceptions import ModelBehaviorError
from agents.run_internal import tool_actions, tool_execution, turn_resolution

from shadowloop.integrations.interception import intercepted, patch, refused, shown_failure
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.tools import parse_arguments

# No live call of these is recorded, so a shadow has nothing to answer or to compare one with.
_ACTIONS = {
    "CustomToolAction": "a custom tool",
    "ComputerAction": "a computer tool",
    "LocalShellAction": "a shell tool",
    "ShellAction": "a shell tool",
    "ApplyPatchAction": "a patch tool",
}


def intercept() -> None:
    for module in (tools, tool_execution):  # the runner has a name of its own for it
        patch(module, "_invoke_function_tool_with_metadata", _function_calls)
    patch(turn_resolution, "execute_handoffs", _handoffs)
    for action, what in _ACTIONS.items():
        patch(getattr(tool_actions, action), "execute", refused(what))


def _function_calls(invoke: Callable[..., Any]) -> Any:
    return intercepted(Interception(invoke, _ask, _deliver, lambda result: result.output))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
    tool, arguments = kwargs["function_tool"], kwargs["arguments"]
    return ToolInvocation(
        tool.name,
        parse_arguments(arguments) or {},
        function=getattr(tool, "__wrapped__", None),
        takes_text=True,
        rejection=_rejection(tool, arguments),
    )


def _rejection(tool: Any, arguments: str) -> Exception | None:
    try:
        if prepare := getattr(tool.on_invoke_tool, "prepare_arguments", None):
            prepare(arguments, tool.name)
    except ModelBehaviorError as error:
        return error
    return None


async def _deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    tool, context = kwargs["function_tool"], kwargs["context"]
    if (shown := shown_failure(answer)) is not None:
        return tools._FunctionToolInvocationResult(_as_output(tool, shown), True)
    if answer.error is None:
        return tools._FunctionToolInvocationResult(_as_output(tool, answer.value))
    if isinstance(tool.on_invoke_tool, tools._FailureHandlingFunctionToolInvoker):
        shown = await tools.maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=answer.error
        )
    if shown is None:
        raise answer.error
    is_default = tools._consume_function_tool_default_failure(context)
    return tools._FunctionToolInvocationResult(shown, is_default)


def _as_output(tool: Any, value: object) -> object:
    """An MCP server's text is sent as content, not as a string."""
    is_mcp = getattr(tool._tool_origin, "type", None) == tools.ToolOriginType.MCP
    return {"type": "text", "text": value} if is_mcp and isinstance(value, str) else value


def _handoffs(execute: Callable[..., Any]) -> Any:
    def ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
        request = kwargs["run_handoffs"][0].tool_call  # the runner ignores any others
        return ToolInvocation(
            request.name, parse_arguments(request.arguments) or {}, is_transfer=True
        )

    def read(step: Any) -> object:
        agent = getattr(step.next_step, "new_agent", None)
        return agent and {"assistant": agent.name}

    return intercepted(Interception(execute, ask, read=read))
