"""Parsers for calls of hosted tools, which the provider runs and reports in the model's output."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, json_text
from shadowloop.records.messages import ToolRequest, ToolResult

# This maps an item's type in the Responses API to the tool's name. A call of an MCP tool carries a
# name of its own.
HOSTED_TOOLS = {
    "code_interpreter_call": "code_interpreter",
    "file_search_call": "file_search",
    "image_generation_call": "image_generation",
    "mcp_call": "mcp",
    "web_search_call": "web_search",
}

ANTHROPIC_CALLS = ("server_tool_use", "mcp_tool_use")
ANTHROPIC_RESULT_SUFFIX = "_tool_result"

# These are allow lists, because the other fields hold whole images and the addresses of containers
# and servers.
_ARGUMENT_KEYS = ("action", "code", "queries", "query", "revised_prompt")
_RESULT_KEYS = ("error", "output", "outputs", "results", "content")


def parse_request(call_id: str | None, name: str, call: Mapping[str, Any]) -> ToolRequest:
    """Return the request half of a hosted call."""
    arguments = {key: call[key] for key in _ARGUMENT_KEYS if call.get(key) is not None}
    return ToolRequest(
        call_id, name, json_text(call.get("arguments") or call.get("input") or arguments)
    )


def parse_result(call_id: str | None, call: Mapping[str, Any]) -> ToolResult:
    """Return the result half of a hosted call."""
    content = next((call[key] for key in _RESULT_KEYS if call.get(key)), "")
    failed = (
        bool(call.get("error") or call.get("is_error"))
        or call.get("status") == "failed"
        or "error_code" in fields(content)  # Anthropic's own tools report failure this way.
    )
    return ToolResult(call_id, json_text(content), failed)
