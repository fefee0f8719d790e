"""Calls of tools that the provider runs, which show only in the model's output."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, json_text
from shadowloop.records.messages import ToolRequest, ToolResult

# By the type of its item in the Responses API. A call of an MCP tool has the tool's own name.
HOSTED_TOOLS = {
    "code_interpreter_call": "code_interpreter",
    "file_search_call": "file_search",
    "image_generation_call": "image_generation",
    "mcp_call": "mcp",
    "web_search_call": "web_search",
}

ANTHROPIC_CALLS = ("server_tool_use", "mcp_tool_use")
ANTHROPIC_RESULT_SUFFIX = "_tool_result"

# Allow lists: the other fields hold containers' and servers' addresses, and whole images.
_ARGUMENTS = ("action", "code", "queries", "query", "revised_prompt")
_RESULTS = ("error", "output", "outputs", "results", "content")


def parse_request(call_id: str | None, name: str, call: Mapping[str, Any]) -> ToolRequest:
    chosen = {key: call[key] for key in _ARGUMENTS if call.get(key) is not None}
    return ToolRequest(
        call_id, name, json_text(call.get("arguments") or call.get("input") or chosen)
    )


def parse_result(call_id: str | None, call: Mapping[str, Any]) -> ToolResult:
    content = next((call[key] for key in _RESULTS if call.get(key)), "")
    failed = (
        bool(call.get("error") or call.get("is_error"))
        or call.get("status") == "failed"
        or "error_code" in fields(content)  # of Anthropic's own tools
    )
    return ToolResult(call_id, json_text(content), failed)
