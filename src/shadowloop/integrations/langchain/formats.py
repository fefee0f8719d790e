"""Parses LangChain's model requests and replies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages

from shadowloop.formats import hosted, langchain, responses
from shadowloop.formats.values import fields, items, json_text
from shadowloop.records.messages import (
    Message,
    Opaque,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolRequest,
    ToolResult,
)
from shadowloop.sdk.tracing.requests import ModelRequest, RequestMemo, read_body


def read_request(
    model: BaseChatModel,
    messages: Sequence[BaseMessage],
    options: Mapping[str, Any],
    memo: RequestMemo,
) -> ModelRequest:
    """Return the request that a model will send. `options` are its bound and passed arguments."""
    build_payload = getattr(model, "_get_request_payload", None)
    payload = build_payload(messages, **options) if build_payload else {}
    if "messages" not in payload and "input" not in payload:
        payload = {
            **model._get_invocation_params(**options),
            "model": model._get_ls_params(**options).get("ls_model_name"),
            "messages": convert_to_openai_messages(messages),
        }
    for name in ("response_format", "text_format"):
        if isinstance(payload.get(name), type) and hasattr(model, "root_client"):
            payload[name] = _as_openai_sends(payload[name])
    request = read_body(payload, memo)
    if not all(tool["name"] for tool in request.tools):
        return request._replace(unrecorded=(*request.unrecorded, "tools in an unknown format"))
    return request


def _as_openai_sends(reply_class: type) -> object:
    """Return a reply class's schema as the client sends it: strict, which limits the answers."""
    from openai.lib._parsing import type_to_response_format_param

    return type_to_response_format_param(reply_class)


def read_reply(message: object) -> Reply:
    """Parse a model's `AIMessage`. Anything else gives an empty reply."""
    if not isinstance(message, AIMessage):
        return Reply()
    parts = (*_content(message), *langchain.parse_requests(fields(message)))
    return langchain.parse_reply(message, Message("assistant", parts))


def _content(message: AIMessage) -> Iterator[Part]:
    hosted_mcp_calls = set()
    # The Responses API's own items, which a message keeps unless its `output_version` is "v1".
    as_sent = {
        item.get("id"): item
        for item in map(fields, items(message.content))
        if item.get("type") in hosted.HOSTED_TOOLS
    }
    for block in map(fields, message.content_blocks):
        kind, extras = block["type"], fields(block.get("extras"))
        if kind == "text":
            yield Text(block["text"])
        elif kind == "reasoning":
            if block.get("reasoning"):
                yield Reasoning(block["reasoning"])
        elif kind == "server_tool_call" and block["id"] in as_sent:
            yield from responses.parse_input([as_sent[block["id"]]])[0].parts
        elif kind == "server_tool_result" and block["tool_call_id"] in as_sent:
            continue
        elif kind == "server_tool_call" and "tool_name" in extras:
            hosted_mcp_calls.add(block["id"])
            yield ToolRequest(block["id"], extras["tool_name"], json_text(block.get("args", {})))
        elif kind == "server_tool_result" and block["tool_call_id"] in hosted_mcp_calls:
            output = json_text(extras.get("error") or block.get("output") or "")
            yield ToolResult(block["tool_call_id"], output, block.get("status") == "error")
        elif kind not in ("tool_call", "tool_call_chunk", "invalid_tool_call"):
            yield Opaque(kind)
