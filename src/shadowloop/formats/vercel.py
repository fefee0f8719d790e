"""The parser for the messages of the Vercel AI SDK, from version 4 on.

Model messages have `content`, and are what a model is sent. UI messages have `parts`, and one of
them holds every step of a reply, with the results of its tools.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from shadowloop.formats import chat, gemini
from shadowloop.formats.usage import parse_stated_usd, parse_tier, parse_usd, with_stated_usd
from shadowloop.formats.usage import parse_usage as parse_provider_usage
from shadowloop.formats.values import count, fields, identifier, items, json_text, text
from shadowloop.records.messages import (
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolRequest,
    ToolResult,
    Usage,
)

_Part = Mapping[str, Any]

_OWN_PARTS = ("tool-call", "tool-result", "redacted-reasoning")
_OWN_FIELDS = ("toolInvocations", "experimental_attachments", "providerOptions")
# The user sees these, or the SDK acts on them, but no model is sent them.
_UNSENT_PARTS = ("source", "data-", "step-start", "tool-approval-")
_DENIED = "Tool execution denied."


def is_message(raw: object) -> bool:
    """Return whether a message has something that only this SDK writes."""
    message = fields(raw)
    return (
        any(name in message for name in _OWN_FIELDS)
        or any("type" in fields(part) for part in items(message.get("parts")))
        or any(map(_is_own_part, map(fields, items(message.get("content")))))
    )


def parse_messages(raw: object) -> list[Message]:
    """Return the messages that a model is sent for one model message or UI message."""
    message = fields(raw)
    role = text(message.get("role")) or "user"
    if role == "data":
        return []
    parts = [fields(part) for part in items(message.get("parts"))] or list(_content(message))
    for attachment in map(fields, items(message.get("experimental_attachments"))):
        parts.append({**attachment, "type": "file", "mediaType": attachment.get("contentType")})
    if role != "assistant":
        return [Message(role, tuple(found for part in parts for found in _parse_part(part)))]

    messages = []
    for step in _steps(parts):
        said: list[Part] = []
        results: list[Part] = []
        for part in step:
            for found in _parse_part(part):
                is_own_result = isinstance(found, ToolResult) and not _is_hosted(part)
                (results if is_own_result else said).append(found)
        messages += [Message(role, tuple(said))] if said else []
        messages += [Message("tool", tuple(results))] if results else []
    return messages


def parse_call(call: _Part) -> ToolRequest:
    """Return the request in a tool call."""
    arguments = call.get("input", call.get("args", call.get("rawInput")))
    name = text(call.get("toolName")) or (text(call.get("type")) or "").removeprefix("tool-")
    return ToolRequest(
        identifier(call.get("toolCallId")),
        name,
        "{}" if arguments is None else json_text(arguments),
    )


def parse_tool(tool: _Part) -> dict[str, Any]:
    """Return a tool's definition in a form that `chat.parse_tools` reads."""
    schema = tool.get("inputSchema", tool.get("parameters"))
    return {
        "type": tool.get("type"),
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": fields(schema).get("jsonSchema", schema),
        **({"annotations": tool["annotations"]} if tool.get("annotations") else {}),
    }


def parse_usage(raw: object, provider_metadata: object = None, provider: str = "") -> Usage | None:
    """Return the usage in a result, or in a UI message's metadata.

    Much of it is only in the result's `providerMetadata`. `provider` is the AI SDK's name for one.
    """
    metadata = fields(provider_metadata)
    google = fields(metadata.get("google") or metadata.get("vertex"))
    usage = gemini.parse_usage(google.get("usageMetadata"), google)
    if usage := usage or _parse_counts(fields(raw), metadata, provider):
        tiers = (fields(each).get("serviceTier") for each in metadata.values())
        tier = next((parse_tier(fields(tier).get("type", tier)) for tier in tiers if tier), None)
        usage = replace(usage, service_tier=usage.service_tier or tier)
    return with_stated_usd(usage, _stated_usd(metadata))


def _parse_counts(usage: _Part, metadata: _Part, provider: str) -> Usage | None:
    input_tokens = count(usage.get("inputTokens", usage.get("promptTokens")))
    output_tokens = count(usage.get("outputTokens", usage.get("completionTokens")))
    if input_tokens is None and output_tokens is None:
        return None
    details, anthropic = fields(usage.get("inputTokenDetails")), fields(metadata.get("anthropic"))
    # In a stream, Anthropic's own count of the output may be that of its first event.
    own = parse_provider_usage(anthropic.get("usage")) or Usage()
    apart = {**anthropic, **fields(fields(metadata.get("bedrock")).get("usage"))}
    read = (
        count(
            details.get("cacheReadTokens")
            or usage.get("cachedInputTokens")
            or apart.get("cacheReadInputTokens")
        )
        or own.cache_read_tokens
    )
    written = (
        count(
            details.get("cacheWriteTokens")
            or apart.get("cacheCreationInputTokens")
            or apart.get("cacheWriteInputTokens")
        )
        or own.cache_write_tokens
    )
    # Before version 6, the input is Anthropic's or Bedrock's own count, which omits the cache.
    if input_tokens is not None and details.get("noCacheTokens") is None:
        is_apart = bool(apart) or "anthropic" in provider or "bedrock" in provider
        if read + written > input_tokens or (is_apart and input_tokens != own.input_tokens):
            input_tokens += read + written
    return replace(
        own,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count(usage.get("reasoningTokens")),
    )


def _stated_usd(metadata: _Part) -> float | None:
    """Return what OpenRouter or Vercel's own gateway billed."""
    if routed := fields(fields(metadata.get("openrouter")).get("usage")):
        upstream = fields(routed.get("costDetails")).get("upstreamInferenceCost")
        details = {"upstream_inference_cost": upstream}
        return parse_stated_usd({"cost": routed.get("cost"), "cost_details": details})
    # With the user's own key the gateway bills nothing, and the provider its own price.
    return parse_usd(fields(metadata.get("gateway")).get("cost")) or None


def _is_own_part(part: _Part) -> bool:
    kind = part.get("type")
    return (
        kind in _OWN_PARTS
        or (kind == "reasoning" and "text" in part)
        or (kind == "image" and "image" in part)
        or (kind == "file" and "data" in part)
    )


def _content(message: _Part) -> Iterator[_Part]:
    """Yield the parts of a model message, or of a UI message from before there were `parts`."""
    for invocation in items(message.get("toolInvocations")):
        yield {"type": "tool-invocation", "toolInvocation": invocation}
    content = message.get("content")
    if isinstance(content, str) and (content or not message.get("toolInvocations")):
        yield {"type": "text", "text": content}
    yield from map(fields, items(content))


def _steps(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Yield the parts of each model call in an assistant's message."""
    if any(part.get("type") == "step-start" for part in parts):
        groups = groupby(parts, lambda part: part.get("type") == "step-start")
        yield from (list(group) for is_start, group in groups if not is_start)
        return
    # Without markers, a step ends with the results of its tools.
    step: list[_Part] = []
    for part in parts:
        if step and _is_invocation(step[-1]) and not _is_hosted(step[-1]):
            numbers = (fields(one.get("toolInvocation")).get("step") for one in (part, step[-1]))
            if not _is_invocation(part) or next(numbers) != next(numbers):
                yield step
                step = []
        step.append(part)
    yield step


def _is_invocation(part: _Part) -> bool:
    """Return whether this is a part of a UI message that holds a call with its result."""
    return "toolInvocation" in part or ("toolCallId" in part and "state" in part)


def _is_hosted(part: _Part) -> bool:
    return part.get("providerExecuted") is True or not _is_invocation(part)


def _parse_part(part: _Part) -> list[Part]:
    kind = text(part.get("type")) or "unknown"
    if _is_invocation(part):
        return _parse_invocation(fields(part.get("toolInvocation")) or part)
    if kind == "text" and isinstance(part.get("text"), str):
        return [Text(part["text"])]
    if kind in ("reasoning", "redacted-reasoning"):
        options = fields(part.get("providerOptions") or part.get("providerMetadata"))
        signature = text(part.get("signature") or fields(options.get("anthropic")).get("signature"))
        return [Reasoning(text(part.get("text") or part.get("reasoning")) or "", signature)]
    if kind == "tool-call":
        return [parse_call(part)]
    if kind == "tool-result":
        return _parse_result(part)
    if kind in ("file", "image"):
        return [_parse_file(part)]
    return [] if kind.startswith(_UNSENT_PARTS) else [Opaque(kind)]


def _parse_invocation(call: _Part) -> list[Part]:
    request, state = parse_call(call), call.get("state")
    if state in ("result", "output-available"):
        return [request, ToolResult(request.id, json_text(call.get("output", call.get("result"))))]
    if state in ("output-error", "output-denied"):
        cause = call.get("errorText") or fields(call.get("approval")).get("reason") or _DENIED
        return [request, ToolResult(request.id, json_text(cause), failed=True)]
    return [request]


def _parse_result(part: _Part) -> list[Part]:
    output = fields(part.get("output"))
    kind = text(output.get("type")) or ""
    value = output.get("value", part.get("result", part.get("output")))
    others: list[Part] = []
    if kind == "execution-denied":
        value = output.get("reason") or _DENIED
    elif kind == "content":
        shown = chat.parse_content(value)
        others = [Opaque("tool result with media") for one in shown if not isinstance(one, Text)]
        value = Message("tool", tuple(shown)).text
    failed = kind.startswith(("error", "execution-denied")) or part.get("isError") is True
    return [ToolResult(identifier(part.get("toolCallId")), json_text(value), failed), *others]


def _parse_file(part: _Part) -> Part:
    media_type = text(part.get("mediaType") or part.get("mimeType")) or ""
    data = text(part.get("data") or part.get("url") or part.get("image")) or ""
    is_image = media_type.startswith("image/")
    if data.startswith(("http:", "https:", "data:")):
        return Image(data) if is_image or part["type"] == "image" else Opaque("file")
    return Image(f"data:{media_type};base64,{data}") if is_image and data else Opaque(part["type"])
