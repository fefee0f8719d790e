"""Classification of tool calls by effect and failure, and conversion of a candidate's turn."""

import re
from collections.abc import Sequence
from dataclasses import replace

from shadowloop.formats.values import is_mcp_error
from shadowloop.records.faults import HARMLESS
from shadowloop.records.messages import Message, Text, ToolRequest
from shadowloop.records.runs import Effect, Run, Step, ToolCall, TurnCall, TurnStep, seconds_between
from shadowloop.records.settings import compiled
from shadowloop.rules.comparison.arguments import matches, name_key
from shadowloop.server.config.root import AgentConfig

_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z0-9])(?=[A-Z])")


def classify_call(call: ToolCall, run: Run, agent: AgentConfig) -> ToolCall:
    """Return a call with its `effect` and `failed` filled in from the run and the configuration."""
    effect = call.effect or effect_of(call.tool, run, agent)
    failed = has_failed(call, agent)
    unchanged = (effect, failed) == (call.effect, call.failed)
    return call if unchanged else replace(call, effect=effect, failed=failed)


def effect_of(tool: str, run: Run, agent: AgentConfig) -> Effect:
    """Return the effect of a tool whose call does not state one.

    An unclassified tool is a write.
    """
    if tool in run.declared_effects:
        return run.declared_effects[tool]
    if run.operator_decisions:
        return operators_effect(tool, agent)
    return configured_effect(tool, agent)


def configured_effect(tool: str, agent: AgentConfig) -> Effect:
    """Return the effect that the agent's `handoff_tools` and `read_tools` give a tool."""
    if matches(tool, agent.handoff_tools):
        return "handoff"
    return "read" if matches(tool, agent.read_tools) else "write"


def operators_effect(tool: str, agent: AgentConfig) -> Effect:
    """Return the configured effect of a tool that a person named, in any letter case or spacing."""

    def words(name: str) -> str:
        return _WORD_BREAK.sub("_", name).lower()

    def is_among(globs: Sequence[str]) -> bool:
        names = {name_key(glob) for glob in globs if not set(glob) & set("*?[")}
        return name_key(tool) in names or matches(words(tool), [words(glob) for glob in globs])

    if (exact := configured_effect(tool, agent)) != "write":
        return exact
    if is_among(agent.handoff_tools):
        return "handoff"
    return "read" if is_among(agent.read_tools) else "write"


def has_failed(call: ToolCall, agent: AgentConfig) -> bool | None:
    """Return whether a call failed, by its own flag, an injected fault or its result.

    None is unknown.
    """
    if call.fault and call.fault not in HARMLESS:
        return True
    if call.failed or call.result is None:
        return call.failed
    if is_mcp_error(call.result):
        return True
    return compiled(agent.error_pattern).is_in(call.result) if agent.error_pattern else call.failed


def to_tool_call(call: TurnCall, earlier_steps: int, executed: bool = True) -> ToolCall:
    """Return a call from a candidate's turn as a run's call, numbered after `earlier_steps`."""
    return ToolCall(
        step=(call.step or 0) + earlier_steps or None,
        tool=call.tool,
        arguments=call.arguments,
        result=call.result,
        failed=call.failed,
        effect=call.effect,
        executed=executed,
        origin=call.origin,
        answer=call.answer,
        fault=call.fault,
    )


def to_step(step: TurnStep, number: int, turn: int | None, calls: Sequence[ToolCall]) -> Step:
    """Return a step from a candidate's turn as step `number` of a run that has these `calls`."""
    duration_s = seconds_between(step.started_ns, step.ended_ns)
    requests = [
        ToolRequest(None, call.tool, call.arguments or "")
        for call in calls
        if call.step == number and call.origin == "model"
    ]
    return Step(
        number=number,
        step_id=str(number),
        turn=turn,
        model=step.model,
        started_ns=step.started_ns,
        duration_s=duration_s,
        model_s=duration_s,
        usage=step.usage,
        context_tokens=step.context_tokens,
        tokens_estimated=step.usage is None or step.usage.input_tokens is None,
        offers_tools=step.offers_tools,
        finish_reason=step.finish_reason,
        cost_usd=step.cost_usd,
        decision=Message("assistant", (Text(step.text), *requests)),
    )
