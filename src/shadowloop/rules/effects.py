"""What the configuration says about a tool call: its effect, and whether it failed."""

from dataclasses import replace

from shadowloop.records.config import Agent
from shadowloop.records.formats.values import parse_json
from shadowloop.records.runs import Effect, Run, ToolCall
from shadowloop.rules.arguments import matches

_WRAPPERS = ("result", "response", "output", "value", "text")
_DEEPEST_WRAPPING = 6


def effect_of(tool: str, run: Run, agent: Agent) -> Effect:
    """The effect of a tool whose call carries none. A tool that nobody classed is a write."""
    if tool in run.declared_effects:
        return run.declared_effects[tool]
    if matches(tool, agent.handoff_tools):
        return "handoff"
    return "read" if matches(tool, agent.read_tools) else "write"


def has_failed(call: ToolCall, agent: Agent) -> bool | None:
    if call.failed or call.result is None:
        return call.failed
    if is_mcp_error(call.result):
        return True
    return (
        agent.error_pattern.search(call.result) is not None if agent.error_pattern else call.failed
    )


def judge_call(call: ToolCall, run: Run, agent: Agent) -> ToolCall:
    effect = call.effect or effect_of(call.tool, run, agent)
    failed = has_failed(call, agent)
    unchanged = (effect, failed) == (call.effect, call.failed)
    return call if unchanged else replace(call, effect=effect, failed=failed)


def is_mcp_error(text: str) -> bool:
    """An MCP server reports a failure inside its result, which frameworks then wrap in theirs."""
    result: object = text if "isError" in text else None
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(result, str):
            result = parse_json(result)
        elif isinstance(result, dict) and "isError" not in result:
            result = next((result[key] for key in _WRAPPERS if key in result), None)
        else:
            break
    return isinstance(result, dict) and result.get("isError") is True
