"""LlamaIndex's function tools, which a workflow of the user's own or an LLM calls directly."""

from collections.abc import Callable, Mapping
from typing import Any

from llama_index.core.tools.function_tool import FunctionTool
from llama_index.core.tools.types import ToolOutput

from shadowloop.integrations.interception import intercepted, patch, shown_failure
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.requests import named

# Where the functions of the framework's own tools are defined.
_STRUCTURED_OUTPUT = "llama_index.core.program.function_program"
_HANDOFF = "llama_index.core.agent.workflow.multi_agent_workflow"


def intercept() -> None:
    patch(FunctionTool, "call", _intercepting)
    patch(FunctionTool, "acall", _intercepting)


def asked_of(tool: Any, passed: Mapping[str, Any], *, takes_text: bool) -> ToolInvocation | None:
    """None for the tool through which a model gives structured output, which only builds that."""
    function = tool.real_fn if isinstance(tool, FunctionTool) else None
    module = getattr(function, "__module__", None)
    if module == _STRUCTURED_OUTPUT:
        return None
    name, is_transfer = tool.metadata.get_name(), module == _HANDOFF
    return ToolInvocation(
        name, passed, function=function, takes_text=takes_text, is_transfer=is_transfer
    )


def as_output(tool: Any, passed: Mapping[str, Any], answer: ToolOutcome) -> ToolOutput:
    """An error becomes what an agent makes of one."""
    error = answer.error
    value = answer.value if error is None else shown_failure(answer) or str(error)
    return ToolOutput(
        tool.metadata.get_name(),
        content=str(value),
        raw_input=dict(passed),
        raw_output=value,
        is_error=error is not None,
        exception=error,
    )


def _intercepting(call: Callable[..., Any]) -> Any:
    return intercepted(Interception(call, _ask, _deliver, lambda output: output.content))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
    return asked_of(args[0], _passed(args, kwargs), takes_text=False)


def _deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> ToolOutput:
    if answer.error is not None:
        raise answer.error
    return as_output(args[0], _passed(args, kwargs), answer)


def _passed(args: Args, kwargs: Kwargs) -> dict[str, Any]:
    tool = args[0]
    parameters = tool.metadata.get_parameters_dict()["properties"]
    passed = named(parameters, args[1:], kwargs)
    return {name: value for name, value in passed.items() if name != tool.ctx_param_name}
