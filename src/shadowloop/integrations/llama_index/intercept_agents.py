"""LlamaIndex's agents, which call a tool of any class through `_call_tool`."""

from collections.abc import Callable
from typing import Any

from llama_index.core.agent.workflow.base_agent import BaseWorkflowAgent
from llama_index.core.agent.workflow.multi_agent_workflow import AgentWorkflow

from shadowloop.integrations.interception import intercepted, patch
from shadowloop.integrations.llama_index.intercept_tools import as_output, asked_of
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.requests import named

_PARAMETERS = ("self", "ctx", "tool", "tool_input")


def intercept() -> None:
    patch(BaseWorkflowAgent, "_call_tool", _intercepting)
    patch(AgentWorkflow, "_call_tool", _intercepting)


def _intercepting(call_tool: Callable[..., Any]) -> Any:
    return intercepted(Interception(call_tool, _ask, _deliver, lambda output: output.content))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
    call = named(_PARAMETERS, args, kwargs)
    return asked_of(call["tool"], call["tool_input"], takes_text=True)


def _deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    call = named(_PARAMETERS, args, kwargs)
    return as_output(call["tool"], call["tool_input"], answer)
