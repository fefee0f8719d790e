"""Intercepts LlamaIndex's agents, which call a tool of any class through `_call_tool`."""

from typing import Any

from llama_index.core.agent.workflow.base_agent import BaseWorkflowAgent
from llama_index.core.agent.workflow.multi_agent_workflow import AgentWorkflow

from shadowloop.integrations.interception import intercepting
from shadowloop.integrations.llama_index.intercept_tools import as_output, describe_call
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments

_PARAMETERS = ("self", "ctx", "tool", "tool_input")


def intercept() -> None:
    for owner in (BaseWorkflowAgent, AgentWorkflow):
        patch(owner, "_call_tool", intercepting(_describe, _deliver, lambda output: output.content))


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation | None:
    call = bind_arguments(_PARAMETERS, args, kwargs)
    return describe_call(call["tool"], call["tool_input"], takes_text=True)


def _deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> Any:
    call = bind_arguments(_PARAMETERS, args, kwargs)
    return as_output(call["tool"], call["tool_input"], outcome)
