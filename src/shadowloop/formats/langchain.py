"""The parser for LangChain's messages, as objects or in any form that it saves them in.

Those forms come from `dumpd`, `messages_to_dict` and `model_dump`. LangChain is not imported.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats import chat, hosted, responses
from shadowloop.formats.usage import (
    parse_details,
    parse_stated_usd,
    parse_tier,
    parse_usd,
    usd_in_headers,
    with_searches,
    with_stated_usd,
)
from shadowloop.formats.usage import parse_usage as parse_provider_usage
from shadowloop.formats.values import count, fields, identifier, items, parse_json, text
from shadowloop.records.messages import (
    Image,
    Message,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolRequest,
    Usage,
)

_Fields = Mapping[str, Any]

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "tool",
    "chat": "user",
}
# Each provider's own record of a call, which `tool_calls` repeats.
_CALL_BLOCKS = (
    *("tool_use", "function_call", "custom_tool_call", "functionCall"),
    *("tool_call", "tool_call_chunk", "invalid_tool_call"),
)


def is_message(raw: object) -> bool:
    """Return whether a value is a LangChain message."""
    kind, message = _unwrap(raw)
    return kind in _ROLES and "content" in message


def parse_message(raw: object) -> Message:
    """Return a LangChain message as its model is sent it."""
    kind, message = _unwrap(raw)
    additional = fields(message.get("additional_kwargs"))
    role = text(additional.get("__openai_role__") or message.get("role")) or _ROLES.get(kind)
    role = _ROLES.get(role or "", role) or "user"
    name, content = text(message.get("name")), message.get("content")
    if role == "tool":
        result = {"role": role, "content": content, "tool_call_id": message.get("tool_call_id")}
        return chat.parse_message(result | {"is_error": message.get("status") == "error"})
    # Older messages have their calls only in OpenAI's form.
    as_sent = {key: additional.get(key) for key in ("tool_calls", "function_call")}
    requests = tuple(parse_requests(message)) or chat.parse_message(as_sent).requests
    blocks = items(content) or [content] * bool(content or not requests)
    parts = [part for block in blocks for part in _parse_block(block, bool(requests))]
    return Message(role, (*parts, *requests), name)


def parse_reply(raw: object, decision: Message | None = None) -> Reply:
    """Return the reply in an `AIMessage`. Give `decision` if its content is already parsed."""
    _, message = _unwrap(raw)
    metadata = fields(message.get("response_metadata"))
    finish_reason = (
        fields(metadata.get("incomplete_details")).get("reason")
        or metadata.get("finish_reason")
        or metadata.get("stop_reason")
        or metadata.get("stopReason")
        or metadata.get("status")
    )
    # The Responses API gives no more specific reason.
    if finish_reason == "completed":
        finish_reason = "tool_calls" if message.get("tool_calls") else "stop"
    decision = decision or parse_message(raw)
    return Reply(
        decision,
        text(finish_reason),
        with_searches(parse_usage(message), decision),
        text(metadata.get("model_name") or metadata.get("model")),
        text(metadata.get("id")),
    )


def parse_requests(message: _Fields) -> Iterator[ToolRequest]:
    """Yield the tool calls among the fields of an `AIMessage`, the invalid ones too."""
    for call in map(fields, items(message.get("tool_calls"))):
        # Spelt as LangChain sends it back, so that the breaker knows it in a later prompt.
        arguments = json.dumps(call.get("args", {}), ensure_ascii=False, default=str)
        yield ToolRequest(identifier(call.get("id")), text(call.get("name")) or "", arguments)
    for call in map(fields, items(message.get("invalid_tool_calls"))):
        name, arguments = text(call.get("name")) or "", text(call.get("args")) or ""
        yield ToolRequest(identifier(call.get("id")), name, arguments)


def _unwrap(raw: object) -> tuple[str, _Fields]:
    """Return a message's kind, such as "human", and its fields."""
    message = fields(raw)
    kind = text(message.get("type")) or ""
    if kind == "constructor":
        kind = "".join(filter(None, map(text, items(message.get("id"))[-1:])))
        message = fields(message.get("kwargs"))
    elif isinstance(message.get("data"), dict) and "content" not in message:
        message = message["data"]
    return kind.removesuffix("Chunk").removesuffix("Message").lower(), message


def _parse_block(raw: object, has_requests: bool) -> list[Part]:
    block = fields(raw)
    kind = text(block.get("type"))
    if kind in _CALL_BLOCKS and has_requests:
        return []
    if kind == "tool_call":
        call = {**block, "args": parse_json(block.get("args"))}
        return list(parse_requests({"tool_calls": [call]}))
    if kind == "reasoning":
        thought = text(block.get("reasoning"))
        signature = text(fields(block.get("extras")).get("signature"))
        return [Reasoning(thought, signature)] if thought else []
    if kind == "reasoning_content":
        thinking = fields(block.get(kind))
        return [Reasoning(text(thinking.get("text")) or "", text(thinking.get("signature")))]
    if kind == "function_call" or kind in hosted.HOSTED_TOOLS:
        return list(responses.parse_item(block).parts)
    if kind == "image" and (url := text(block.get("url"))):
        return [Image(url)]
    if kind == "image" and (data := text(block.get("base64") or block.get("data"))):
        return [Image(f"data:{block.get('mime_type')};base64,{data}")]
    return [Text("")] if raw is None else chat.parse_content([raw])


def parse_usage(message: _Fields) -> Usage | None:
    """Return the usage in a message's `usage_metadata` and `response_metadata`.

    LangChain counts cached tokens as input for every provider. What it has no name for stays in
    the metadata, in the provider's own terms.
    """
    usage, metadata = (
        fields(message.get("usage_metadata")),
        fields(message.get("response_metadata")),
    )
    own = parse_provider_usage(metadata.get("token_usage") or metadata.get("usage"), metadata)
    # LangChain marks an answer from its own cache with a total cost of 0.
    stated_usd = parse_usd(usage.get("total_cost"))
    if stated_usd is None:
        stated_usd = own.stated_usd if own else parse_stated_usd(metadata)
    if stated_usd is None:
        stated_usd = usd_in_headers(fields(metadata.get("headers")))
    if count(usage.get("input_tokens")) is None:
        return with_stated_usd(own, stated_usd)

    def detail(side: str, name: str) -> int | None:
        # A key may start with a service tier, as `flex_cache_read` does.
        details = fields(usage.get(f"{side}_token_details")).items()
        return next((count(value) for key, value in details if str(key).endswith(name)), None)

    for_an_hour = detail("input", "1h_input_tokens") or 0
    by_ttl = for_an_hour + (detail("input", "5m_input_tokens") or 0)
    own = own or Usage()
    details = {
        "cache_write_1h_tokens": for_an_hour,
        "input_audio_tokens": detail("input", "audio"),
        "output_audio_tokens": detail("output", "audio"),
        **(own.details or {}),
    }
    tier = metadata.get("service_tier") or fields(metadata.get("serviceTier")).get("type")
    # Joining a stream's chunks also joins the tier that each of them names.
    tier = re.sub(r"^(.+?)\1+$", r"\1", (text(tier) or "")[:200])
    return Usage(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        detail("input", "cache_read") or 0,
        detail("input", "cache_creation") or by_ttl,
        detail("output", "reasoning"),
        parse_details(details),
        parse_tier(tier) if tier else own.service_tier,
        own.speed,
        own.inference_geo,
        stated_usd,
        own.side_calls,
    )
