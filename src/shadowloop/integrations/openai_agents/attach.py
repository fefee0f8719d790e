"""Records agents of the OpenAI Agents SDK.

An agent is only data there: the runner holds the loop, and its hooks are told neither of the
request that is sent nor of a run that fails. So `attach` marks a copy of the agent and patches the
runner, to no effect on runs that neither start with a marked one nor go on with its chat.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agents import Agent
from agents import run as runner

from shadowloop.integrations.attach import AttachOptions
from shadowloop.integrations.attachment import recorded_by
from shadowloop.integrations.openai_agents.calls import MODEL_PATCHES, TOOL_PATCHES, FunctionCall
from shadowloop.integrations.openai_agents.run import (
    ATTACHMENT_ATTRIBUTE,
    AgentAttachment,
    RunnerCall,
    continued_attachment,
)
from shadowloop.sdk.patching import Patch, apply_once
from shadowloop.sdk.tracing.snapshots import bind_arguments


def attach(agent: object, options: AttachOptions) -> Any:
    """Return a marked copy of the agent, whose runs the patched runner records."""
    if not isinstance(agent, Agent):
        raise TypeError(f"attach takes an Agent of the Agents SDK, not {type(agent).__name__}")
    apply_once("openai-agents", _PATCHES)
    attached = copy.copy(agent)
    setattr(attached, ATTACHMENT_ATTRIBUTE, AgentAttachment(options, agent.name))
    return attached


def _begin_run(args: Sequence[Any], kwargs: Mapping[str, Any]) -> RunnerCall | None:
    call = bind_arguments(("starting_agent", "input"), args[1:], kwargs)
    agent, outer = call["starting_agent"], RunnerCall.current()
    attachment = getattr(agent, ATTACHMENT_ATTRIBUTE, None)
    if attachment is None and outer is not None:
        attachment = outer.attachment.for_inner_agent(agent.name)
    attachment = attachment or continued_attachment(call)
    return RunnerCall(attachment, call, FunctionCall.current()) if attachment else None


def _keeping_attachment(clone: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clone)
    def clone_attached(agent: Agent[Any], **changes: Any) -> Any:
        cloned = clone(agent, **changes)
        if attachment := getattr(agent, ATTACHMENT_ATTRIBUTE, None):
            setattr(cloned, ATTACHMENT_ATTRIBUTE, attachment)
        return cloned

    return clone_attached


_PATCHES = (
    # `run_sync` calls this too.
    Patch(runner.AgentRunner, "run", recorded_by(_begin_run)),
    # This is the task behind `run_streamed`.
    Patch(runner, "start_streaming", recorded_by(_begin_run)),
    Patch(Agent, "clone", _keeping_attachment),
    *MODEL_PATCHES,
    *TOOL_PATCHES,
)
