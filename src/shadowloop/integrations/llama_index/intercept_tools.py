"""Intercepts LlamaIndex's function tools, where an LLM or the user's own workflow calls them."""

from collections.abc import Mapping
from typing import Any

from llama_index.core.tools.function_tool import FunctionTool
from llama_index.core.tools.types import ToolOutput

from shadowloop.integrations.interception import intercepting, reported_failure
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments

# Where the functions of the framework's own tools are defined.
_STRUCTURED_OUTPUT = "llama_index.core.program.function_program"
_HANDOFF = "llama_index.core.agent.workflow.multi_agent_workflow"


def intercept() -> None:
    for name in ("call", "acall"):
        patch(FunctionTool, name, intercepting(_describe, _deliver, lambda output: output.content))


def describe_call(
    tool: Any, passed: Mapping[str, Any], *, takes_text: bool
) -> ToolInvocation | None:
    """Return a call's invocation, or None for the tool that only builds structured output."""
    function = tool.real_fn if isinstance(tool, FunctionTool) else None
    module = getattr(function, "__module__", None)
    if module == _STRUCTURED_OUTPUT:
        return None
    name, is_transfer = tool.metadata.get_name(), module == _HANDOFF
    return ToolInvocation(
        name, passed, function=function, takes_text=takes_text, is_transfer=is_transfer
    )


def as_output(tool: Any, passed: Mapping[str, Any], outcome: ToolOutcome) -> ToolOutput:
    """Return an outcome as a `ToolOutput`. An error is reported as an agent would report it."""
    error = outcome.error
    value = outcome.value if error is None else reported_failure(outcome) or str(error)
    return ToolOutput(
        tool.metadata.get_name(),
        content=str(value),
        raw_input=dict(passed),
        raw_output=value,
        is_error=error is not None,
        exception=error,
    )


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
    return describe_call(args[0], _passed(args, kwargs), takes_text=False)


def _deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> ToolOutput:
    if outcome.error is not None:
        raise outcome.error
    return as_output(args[0], _passed(args, kwargs), outcome)


def _passed(args: Args, kwargs: Kwargs) -> dict[str, Any]:
    tool = args[0]
    parameters = tool.metadata.get_parameters_dict()["properties"]
    passed = bind_arguments(parameters, args[1:], kwargs)
    return {name: value for name, value in passed.items() if name != tool.ctx_param_name}
