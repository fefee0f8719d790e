"""What a recording and a shadow both read from a LangChain tool.

It imports nothing of LangChain's, because a shadow loads it in the middle of that import.
"""

from typing import Any

# The key under which langgraph-swarm and langgraph-supervisor mark their handoff tools.
_DESTINATION = "__handoff_destination"


def chosen_arguments(tool: Any, given: object) -> dict[str, Any]:
    if isinstance(given, dict):
        return dict(tool._filter_injected_args(given))
    return {next(iter(tool.args), "input"): given}


def is_transfer(tool: Any) -> bool:
    return _DESTINATION in (tool.metadata or {})
