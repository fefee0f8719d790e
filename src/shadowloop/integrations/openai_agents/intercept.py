"""Intercepts the OpenAI Agents SDK's handoffs and function tools, which include MCP tools."""

from typing import Any

from agents import tool as tools
from agents.exceptions import ModelBehaviorError
from agents.run_internal import tool_actions, tool_execution, turn_resolution

from shadowloop.integrations.interception import intercepting, refusing, reported_failure
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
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
    # The runner imports the function by name, so both modules need the patch.
    for module in (tools, tool_execution):
        patch(
            module,
            "_invoke_function_tool_with_metadata",
            intercepting(_describe, _deliver, lambda result: result.output),
        )
    patch(turn_resolution, "execute_handoffs", intercepting(_describe_handoff, read=_read_handoff))
    for action, what in _ACTIONS.items():
        patch(getattr(tool_actions, action), "execute", refusing(what))


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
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


async def _deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    tool, context = kwargs["function_tool"], kwargs["context"]
    if (text := reported_failure(outcome)) is not None:
        return tools._FunctionToolInvocationResult(_as_output(tool, text), True)
    if outcome.error is None:
        return tools._FunctionToolInvocationResult(_as_output(tool, outcome.value))
    if isinstance(tool.on_invoke_tool, tools._FailureHandlingFunctionToolInvoker):
        text = await tools.maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=outcome.error
        )
    if text is None:
        raise outcome.error
    is_default = tools._consume_function_tool_default_failure(context)
    return tools._FunctionToolInvocationResult(text, is_default)


def _as_output(tool: Any, value: object) -> object:
    """Return the value as the tool would. An MCP server's text is content, and not a string."""
    is_mcp = getattr(tool._tool_origin, "type", None) == tools.ToolOriginType.MCP
    return {"type": "text", "text": value} if is_mcp and isinstance(value, str) else value


def _describe_handoff(args: Args, kwargs: Kwargs) -> ToolInvocation:
    request = kwargs["run_handoffs"][0].tool_call  # The runner ignores any others.
    return ToolInvocation(request.name, parse_arguments(request.arguments) or {}, is_transfer=True)


def _read_handoff(step: Any) -> object:
    agent = getattr(step.next_step, "new_agent", None)
    return agent and {"assistant": agent.name}
