"""What the configuration says of a tool call, and a candidate's turn as steps and calls."""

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


def effect_of(tool: str, run: Run, agent: AgentConfig) -> Effect:
    """The effect of a tool whose call carries none. A tool that nobody classed is a write."""
    if tool in run.declared_effects:
        return run.declared_effects[tool]
    if run.unmatched_decisions:
        return operators_effect(tool, agent)
    return configured_effect(tool, agent)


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


def configured_effect(tool: str, agent: AgentConfig) -> Effect:
    if matches(tool, agent.handoff_tools):
        return "handoff"
    return "read" if matches(tool, agent.read_tools) else "write"


def has_failed(call: ToolCall, agent: AgentConfig) -> bool | None:
    if call.fault and call.fault not in HARMLESS:
        return True
    if call.failed or call.result is None:
        return call.failed
    if is_mcp_error(call.result):
        return True
    return compiled(agent.error_pattern).is_in(call.result) if agent.error_pattern else call.failed


def classify_call(call: ToolCall, run: Run, agent: AgentConfig) -> ToolCall:
    effect = call.effect or effect_of(call.tool, run, agent)
    failed = has_failed(call, agent)
    unchanged = (effect, failed) == (call.effect, call.failed)
    return call if unchanged else replace(call, effect=effect, failed=failed)


def to_tool_call(played: TurnCall, earlier_steps: int, executed: bool = True) -> ToolCall:
    return ToolCall(
        step=(played.step or 0) + earlier_steps or None,
        tool=played.tool,
        arguments=played.arguments,
        result=played.result,
        failed=played.failed,
        effect=played.effect,
        executed=executed,
        origin=played.origin,
        answer=played.answer,
        fault=played.fault,
    )


def to_step(played: TurnStep, number: int, turn: int | None, calls: Sequence[ToolCall]) -> Step:
    duration_s = seconds_between(played.started_ns, played.ended_ns)
    requests = [
        ToolRequest(None, call.tool, call.arguments or "")
        for call in calls
        if call.step == number and call.origin == "model"
    ]
    return Step(
        number=number,
        step_id=str(number),
        turn=turn,
        model=played.model,
        started_ns=played.started_ns,
        duration_s=duration_s,
        model_s=duration_s,
        usage=played.usage,
        context_tokens=played.context_tokens,
        tokens_estimated=played.usage is None or played.usage.input_tokens is None,
        offers_tools=played.offers_tools,
        finish_reason=played.finish_reason,
        cost_usd=played.cost_usd,
        decision=Message("assistant", (Text(played.text), *requests)),
    )
