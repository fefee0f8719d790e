"""What the configuration says about a tool call: its effect, and whether it failed."""

import re
from collections.abc import Sequence
from dataclasses import replace

from shadowloop.records.config import Agent
from shadowloop.records.faults import HARMLESS
from shadowloop.records.formats.mcp import is_mcp_error
from shadowloop.records.patterns import compiled
from shadowloop.records.runs import Effect, Run, ToolCall
from shadowloop.rules.arguments import matches, name_key

_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z0-9])(?=[A-Z])")


def effect_of(tool: str, run: Run, agent: Agent) -> Effect:
    """The effect of a tool whose call carries none. A tool that nobody classed is a write."""
    if tool in run.declared_effects:
        return run.declared_effects[tool]
    if run.unmatched_decisions:
        return operators_effect(tool, agent)
    return configured_effect(tool, agent)


def operators_effect(tool: str, agent: Agent) -> Effect:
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


def configured_effect(tool: str, agent: Agent) -> Effect:
    if matches(tool, agent.handoff_tools):
        return "handoff"
    return "read" if matches(tool, agent.read_tools) else "write"


def has_failed(call: ToolCall, agent: Agent) -> bool | None:
    if call.fault and call.fault not in HARMLESS:
        return True
    if call.failed or call.result is None:
        return call.failed
    if is_mcp_error(call.result):
        return True
    return compiled(agent.error_pattern).is_in(call.result) if agent.error_pattern else call.failed


def judge_call(call: ToolCall, run: Run, agent: Agent) -> ToolCall:
    effect = call.effect or effect_of(call.tool, run, agent)
    failed = has_failed(call, agent)
    unchanged = (effect, failed) == (call.effect, call.failed)
    return call if unchanged else replace(call, effect=effect, failed=failed)
