"""`attach`, which records a framework's agent and gives it a breaker."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.decorators import check_breaker, check_effect
from shadowloop.sdk.tracing.context import propagate_to_thread_pools
from shadowloop.sdk.tracing.tools import EffectRule

AgentT = TypeVar("AgentT")

FRAMEWORKS = {
    "langchain_core": "langchain",
    "agents": "openai_agents",
    "pydantic_ai": "pydantic_ai",
    "llama_index": "llama_index",
    "autogen_agentchat": "autogen",
}
"""Maps the package of an agent's class, or of a base of it, to a folder in `integrations`."""


@dataclass(frozen=True)
class AttachOptions:
    """The keyword arguments of `attach`, as they are passed on to an integration."""

    name: str | None
    version: str | None
    breaker: Breaker | None
    effects: Mapping[str, EffectRule]


def attach(
    agent: AgentT,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
    effects: Mapping[str, EffectRule] | None = None,
) -> AgentT:
    """Return a copy of a framework's agent whose runs are recorded and guarded by a breaker.

    Use the agent that is returned: the original is not recorded. Attaching again replaces the
    options. An agent that is attached with no `name`, `version` or `breaker` becomes part of the
    run that calls it, if there is one and the call does not come from a tool.

    Args:
        agent: A LangChain runnable, a LangGraph graph, or an agent of the OpenAI Agents SDK,
            Pydantic AI, LlamaIndex or AutoGen.
        name: The agent's name in reports and in the configuration. The default is the framework's
            name for it.
        version: A label for this release of the agent, such as "v2".
        breaker: The limits that stop a runaway run. Without one, no run is stopped.
        effects: Maps a tool's name, or a pattern such as `get_*`, to what `tool` takes as `effect`.
            A tool with no effect here or in the configuration is a write.

    Raises:
        TypeError: The agent is not of a supported kind.
        RuntimeError: The installed version of the framework is not supported.

    Example:
        agent = sl.attach(agent, name="support", breaker=sl.Breaker(), effects={"get_*": "read"})
    """
    check_breaker(breaker)
    for effect in (effects or {}).values():
        check_effect(effect)
    packages = (kind.__module__.split(".")[0] for kind in type(agent).__mro__)
    framework = next((FRAMEWORKS[package] for package in packages if package in FRAMEWORKS), None)
    if framework is None:
        raise TypeError(
            f"attach does not know {type(agent).__name__}. It takes an agent of LangChain, "
            "LangGraph, the OpenAI Agents SDK, Pydantic AI, LlamaIndex or AutoGen. "
            "For a loop of your own, use @shadowloop.agent."
        )
    propagate_to_thread_pools()
    options = AttachOptions(
        name, None if version is None else str(version), breaker, dict(effects or {})
    )
    module = importlib.import_module(f"shadowloop.integrations.{framework}.attach")
    attached: AgentT = module.attach(agent, options)
    return attached
