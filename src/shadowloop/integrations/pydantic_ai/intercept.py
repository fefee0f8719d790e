"""Intercepts Pydantic AI's tool manager, which makes every tool call, and its output functions."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from pydantic_ai import _output
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.tool_manager import ToolManager

from shadowloop.integrations.interception import intercepted, intercepting, reported_failure
from shadowloop.rules.comparison.arguments import matches
from shadowloop.sdk.candidate.tool_replay import ToolReplayer
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    current_interceptor,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.tools import ToolDefinition, known_tools, parse_arguments


def intercept() -> None:
    patch(ToolManager, "_raw_execute", _tool_calls)
    patch(ToolManager, "execute_tool_call", intercepting(_describe_rejection))
    patch(_output.OutputToolset, "get_tools", intercepting(_declare_output_tools))
    patch(_output, "execute_output_function", _output_functions)


def _tool_calls(execute: Callable[..., Any]) -> Any:
    def describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
        validated = _validated(args, kwargs)
        return ToolInvocation(validated.call.tool_name, validated.validated_args, takes_text=True)

    def deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
        """Call the original on a copy of the manager, so that retries and usage are counted."""
        manager = copy.copy(args[0])
        manager.toolset = _StubToolset(outcome)
        return execute(manager, *args[1:], **kwargs)

    return intercepted(Interception(execute, describe, deliver))


class _StubToolset:
    """A toolset that gives one outcome. It raises new errors, as recorded ones lack `message`."""

    def __init__(self, outcome: ToolOutcome) -> None:
        self._outcome = outcome

    async def call_tool(self, *_: Any) -> Any:
        error = self._outcome.error
        if error is None:
            return self._outcome.value
        if isinstance(error, (ModelRetry, ToolRetryError)):
            raise ModelRetry(error.args[0])
        if isinstance(error, (ToolFailed, ToolFailedError)) or reported_failure(self._outcome):
            raise ToolFailed(error.args[0])
        raise error


def _describe_rejection(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
    """Return the invocation for a call whose arguments failed validation, or else None."""
    validated = _validated(args, kwargs)
    if validated.tool is None or validated.validation_error is None:
        return None
    chosen = parse_arguments(validated.call.args_as_json_str()) or {}
    return ToolInvocation(validated.call.tool_name, chosen, rejection=validated.validation_error)


def _declare_output_tools(args: Args, kwargs: Kwargs) -> None:
    """Declare output tools as reads, since they only carry the answer."""
    for name in args[0].processors:
        ToolDefinition(None, name, "read", None)


def _validated(args: Args, kwargs: Kwargs) -> Any:
    return bind_arguments(("self", "validated"), args, kwargs)["validated"]


def _output_functions(execute: Callable[..., Any]) -> Any:
    """Skip the turn at an output function, which may act, unless it is a tool or a live read."""

    @functools.wraps(execute)
    async def execute_if_harmless(function_schema: Any, **options: Any) -> Any:
        replayer, function = current_interceptor(), function_schema.function
        if isinstance(replayer, ToolReplayer) and not _is_decorated(function):
            name = getattr(function, "__name__", type(function).__name__)
            if not matches(name, replayer.turn_request.live_reads):
                advice = "give it @sl.tool, or name it in live_reads"
                replayer.stop("skipped", f"the output function {name} could act: {advice}")
        return await execute(function_schema, **options)

    return execute_if_harmless


def _is_decorated(function: object) -> bool:
    body = getattr(function, "__wrapped__", None)
    return body is not None and any(tool.function is body for tool in list(known_tools.values()))
