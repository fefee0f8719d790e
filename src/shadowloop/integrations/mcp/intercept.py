"""MCP: every client's call of a server's tool goes through its session's `call_tool`."""

from collections.abc import Callable
from typing import Any

from mcp.client.session import ClientSession
from mcp.types import CallToolResult

from shadowloop.formats.values import json_text
from shadowloop.integrations.interception import intercepted, patch, shown_failure
from shadowloop.sdk.tracing.interceptor import (
    Args,
    Interception,
    Kwargs,
    ToolInvocation,
    ToolOutcome,
)
from shadowloop.sdk.tracing.requests import named


def intercept() -> None:
    patch(ClientSession, "call_tool", _intercepting)


def _intercepting(call_tool: Callable[..., Any]) -> Any:
    return intercepted(Interception(call_tool, _ask, _deliver))


def _ask(args: Args, kwargs: Kwargs) -> ToolInvocation:
    call = named(("self", "name", "arguments"), args, kwargs)
    return ToolInvocation(call["name"], call.get("arguments") or {}, takes_text=True)


def _deliver(answer: ToolOutcome, args: Args, kwargs: Kwargs) -> CallToolResult:
    """Built by the protocol's own names, which every version of the package accepts."""
    value, error = answer.value, answer.error
    text = json_text(value) if error is None else shown_failure(answer) or str(error)
    return CallToolResult.model_validate(
        {
            "content": [{"type": "text", "text": text}],
            "structuredContent": value if isinstance(value, dict) else None,
            "isError": error is not None,
        }
    )
