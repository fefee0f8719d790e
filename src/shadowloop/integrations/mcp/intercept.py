"""Intercepts MCP clients, whose tool calls all go through the session's `call_tool`."""

from mcp.client.session import ClientSession
from mcp.types import CallToolResult

from shadowloop.formats.values import json_text
from shadowloop.integrations.interception import intercepting, reported_failure
from shadowloop.sdk.patching import patch
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.snapshots import bind_arguments


def intercept() -> None:
    patch(ClientSession, "call_tool", intercepting(_describe, _deliver))


def _describe(args: Args, kwargs: Kwargs) -> ToolInvocation:
    call = bind_arguments(("self", "name", "arguments"), args, kwargs)
    return ToolInvocation(call["name"], call.get("arguments") or {}, takes_text=True)


def _deliver(outcome: ToolOutcome, args: Args, kwargs: Kwargs) -> CallToolResult:
    """Build the result from the protocol's field names, which every version accepts."""
    value, error = outcome.value, outcome.error
    text = json_text(value) if error is None else reported_failure(outcome) or str(error)
    return CallToolResult.model_validate(
        {
            "content": [{"type": "text", "text": text}],
            "structuredContent": value if isinstance(value, dict) else None,
            "isError": error is not None,
        }
    )
