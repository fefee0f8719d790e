"""Reads from a LangChain tool what both recording and interception need.

This module imports nothing from LangChain, because a worker loads it in the middle of that import.
"""

from typing import Any

from shadowloop.formats.values import fields

# The key under which langgraph-swarm and langgraph-supervisor mark their handoff tools.
_DESTINATION = "__handoff_destination"


def chosen_arguments(tool: Any, given: object) -> dict[str, Any]:
    """Return a tool's input by name, without the arguments that LangChain injects."""
    if isinstance(given, dict):
        return dict(tool._filter_injected_args(given))
    return {next(iter(tool.args), "input"): given}


def is_transfer(tool: Any) -> bool:
    """Return whether the tool hands off to another agent of the same graph."""
    return _DESTINATION in (tool.metadata or {})


def mcp_annotations(tool: Any) -> object:
    """Return an MCP tool's annotations. langchain-mcp-adapters has them as the metadata itself."""
    metadata = fields(tool.metadata)
    return fields(fields(metadata.get("mcp")).get("tool")).get("annotations") or metadata
