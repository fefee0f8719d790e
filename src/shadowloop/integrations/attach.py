"""`attach`: the one line that records a framework's agent and gives it breakers."""

import importlib
from collections.abc import Mapping
from typing import TypeVar

from shadowloop.integrations.attachment import AttachOptions
from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.decorators import check_breaker, check_effect
from shadowloop.sdk.tracing.scope import carry_into_thread_pools
from shadowloop.sdk.tracing.tool_call import EffectRule

A = TypeVar("A")

# The package that defines an agent's class or one of its bases, and our module for it.
FRAMEWORKS = {
    "langchain_core": "langchain",
    "agents": "openai_agents",
    "pydantic_ai": "pydantic_ai",
    "llama_index": "llama_index",
    "autogen_agentchat": "autogen",
}


def attach(
    agent: A,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
    effects: Mapping[str, EffectRule] | None = None,
) -> A:
    """Record a framework's agent as the decorators record a plain loop. Use what it returns.

    It takes a LangChain runnable or LangGraph graph, and an agent of the OpenAI Agents SDK,
    Pydantic AI, LlamaIndex or AutoGen. `effects` maps tool names, or patterns such as `get_*`,
    to what `tool` takes as `effect`.
    """
    check_breaker(breaker)
    for effect in (effects or {}).values():
        check_effect(effect)
    packages = (kind.__module__.split(".")[0] for kind in type(agent).__mro__)
    framework = next((FRAMEWORKS[each] for each in packages if each in FRAMEWORKS), None)
    if framework is None:
        raise TypeError(
            f"attach does not know {type(agent).__name__}. It takes an agent of LangChain, "
            "LangGraph, the OpenAI Agents SDK, Pydantic AI, LlamaIndex or AutoGen. "
            "For a loop of your own, use @shadowloop.agent."
        )
    carry_into_thread_pools()
    options = AttachOptions(
        name, None if version is None else str(version), breaker, dict(effects or {})
    )
    module = importlib.import_module(f"shadowloop.integrations.{framework}.attach")
    attached: A = module.attach(agent, options)
    return attached
