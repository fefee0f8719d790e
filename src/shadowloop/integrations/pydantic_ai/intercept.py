"""Pydantic AI: the tool manager makes every call of a tool or a toolset. Outputs go another way."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from pydantic_ai import _output
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolFailedError, ToolRetryError
from pydantic_ai.tool_manager import ToolManager

from shadowloop.integrations.interception import intercepted, patch, shown_failure
from shadowloop.rules.comparison.arguments import matches
from shadowloop.sdk.candidate.tool_replay import ToolReplayer
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
    current_interceptor,
)
from shadowloop.sdk.tracing.requests import named
from shadowloop.sdk.tracing.tools import ToolDefinition, known_tools, parse_arguments


def intercept() -> None:
    patch(ToolManager, "_raw_execute", _tool_calls)
    patch(ToolManager, "execute_tool_call", _rejections)
    patch(_output.OutputToolset, "get_tools", _output_tools)
    patch(_output, "execute_output_function", _output_functions)


def _tool_calls(execute: Callable[..., Any]) -> Any:
    def ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
        validated = _validated(args, kwargs)
        return ToolInvocation(validated.call.tool_name, validated.validated_args, takes_text=True)

    def deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
        """Through the original, which counts retries and usage in objects that the copy shares."""
        manager = copy.copy(args[0])
        manager.toolset = _Answering(answer)
        return execute(manager, *args[1:], **kwargs)

    return intercepted(Interception(execute, ask, deliver))


class _Answering:
    """Stands for the toolset. Its errors are made anew, since a revived one has no `message`."""

    def __init__(self, answer: ToolOutcome) -> None:
        self._answer = answer

    async def call_tool(self, *_: Any) -> Any:
        error = self._answer.error
        if error is None:
            return self._answer.value
        if isinstance(error, (ModelRetry, ToolRetryError)):
            raise ModelRetry(error.args[0])
        if isinstance(error, (ToolFailed, ToolFailedError)) or shown_failure(self._answer):
            raise ToolFailed(error.args[0])
        raise error


def _rejections(execute: Callable[..., Any]) -> Any:
    def ask(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
        validated = _validated(args, kwargs)
        if validated.tool is None or validated.validation_error is None:
            return None
        chosen = parse_arguments(validated.call.args_as_json_str()) or {}
        return ToolInvocation(
            validated.call.tool_name, chosen, rejection=validated.validation_error
        )

    return intercepted(Interception(execute, ask))


def _validated(args: Args, kwargs: Kwargs) -> Any:
    return named(("self", "validated"), args, kwargs)["validated"]


def _output_tools(get_tools: Callable[..., Any]) -> Any:
    """An output tool is the answer and changes nothing, so it is declared a read."""

    def ask(args: Args, kwargs: Kwargs) -> None:
        for name in args[0].processors:
            ToolDefinition(None, name, "read", None)

    return intercepted(Interception(get_tools, ask))


def _output_functions(execute: Callable[..., Any]) -> Any:
    """One may act, and unless it is also a decorated tool the recording knows nothing of it."""

    @functools.wraps(execute)
    async def execute_if_harmless(function_schema: Any, **options: Any) -> Any:
        stage, function = current_interceptor(), function_schema.function
        if isinstance(stage, ToolReplayer) and not _is_decorated(function):
            name = getattr(function, "__name__", type(function).__name__)
            if not matches(name, stage.job.live_reads):
                advice = "give it @sl.tool, or name it in live_reads"
                stage.stop("skipped", f"the output function {name} could act: {advice}")
        return await execute(function_schema, **options)

    return execute_if_harmless


def _is_decorated(function: object) -> bool:
    body = getattr(function, "__wrapped__", None)
    return body is not None and any(tool.function is body for tool in list(known_tools.values()))
