"""The codec for OpenAI chat and Anthropic messages, tools, parameters and token counts.

One parser serves both APIs, because a plain message is the same in each and their block types do
not collide. Messages are dumped in OpenAI's form.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shadowloop.formats import hosted
from shadowloop.formats.values import count, fields, identifier, is_given, items, json_text, text
from shadowloop.records.messages import (
    REFUSAL,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolRequest,
    ToolResult,
    Usage,
)

_Block = Mapping[str, Any]

_RESULT_BLOCK_TYPES = (
    "text",
    "image",
    "image_url",
    "document",
    "input_text",
    "input_image",
    "input_file",
)

# These request parameters are recorded and sent to candidates. It is an allow list, because other
# fields can name live conversations, users, hosted tools and credentials.
ALLOWED_PARAMETERS = frozenset(
    {
        "frequency_penalty",
        "max_completion_tokens",
        "max_tokens",
        "parallel_tool_calls",
        "presence_penalty",
        "reasoning_effort",
        "response_format",
        "seed",
        "stop",
        "temperature",
        "tool_choice",
        "top_p",
        "verbosity",
    }
)

# These parameters add context or tools that are not in the request's messages and tool definitions.
HISTORY_PARAMETERS = frozenset({"conversation", "previous_response_id"})
HIDDEN_CONTEXT_PARAMETERS = HISTORY_PARAMETERS | {
    "container",
    "functions",
    "mcp_servers",
    "web_search_options",
}

_ANTHROPIC_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def parse_message(raw: object) -> Message:
    """Return one message of a history or a response. The role defaults to "assistant"."""
    message = fields(raw)
    role = text(message.get("role")) or "assistant"
    content = message.get("content")
    name = text(message.get("name"))
    if role in ("tool", "function"):
        result = _parse_tool_result(message.get("tool_call_id"), content, message.get("is_error"))
        return Message("tool", tuple(result), name)

    parts = parse_content(content)
    if isinstance(refusal := message.get("refusal"), str):
        parts.append(Text(refusal))
    parts.extend(_parse_tool_call(fields(call)) for call in items(message.get("tool_calls")))
    if legacy_call := message.get("function_call"):
        parts.append(_parse_tool_call({"function": legacy_call}))
    return Message(role, tuple(parts), name)


def parse_content(content: object) -> list[Part]:
    """Return the parts of a message's content, which is a string or a list of blocks."""
    if content is None:
        return []
    if isinstance(content, str):
        return [Text(content)]
    if not isinstance(content, (list, tuple)):
        return [Opaque(type(content).__name__)]
    return [part for block in content for part in _parse_block(block)]


def parse_reply(raw: object) -> Reply:
    """Return the reply in a response, or in the message or text that user code took from one."""
    if isinstance(raw, str):
        return Reply(Message("assistant", (Text(raw),)))
    response = fields(raw)
    if choices := items(response.get("choices")):
        choice = fields(choices[0])
        message, finish_reason = choice.get("message"), choice.get("finish_reason")
    elif "content" in response or "tool_calls" in response:
        message, finish_reason = response, response.get("stop_reason")
    else:
        message, finish_reason = response.get("message"), response.get("finish_reason")
    return Reply(
        message=parse_message(message) if fields(message) else None,
        finish_reason=REFUSAL if holds_refusal(message) else text(finish_reason),
        usage=parse_usage(response.get("usage")),
        model=text(response.get("model")),
        id=text(response.get("id")),
    )


def holds_refusal(raw: object) -> bool:
    """Return whether a message has the API's `refusal` field, itself or in one of its blocks."""
    message = fields(raw)
    return any(
        text(fields(block).get("refusal")) for block in (message, *items(message.get("content")))
    )


def parse_usage(raw: object) -> Usage | None:
    """Return the token counts of a response, or None if it reports none.

    The input count always includes cached tokens. OpenAI reports it that way, while Anthropic
    reports cached tokens separately.
    """
    usage = fields(raw)
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    if input_tokens is None and output_tokens is None:
        return None

    details = fields(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    extra_read = count(usage.get("cache_read_input_tokens")) or 0
    extra_written = count(usage.get("cache_creation_input_tokens")) or 0
    # Gateways that put Anthropic behind OpenAI's names have already added the cache in.
    if input_tokens is not None and "prompt_tokens" not in usage:
        input_tokens += extra_read + extra_written
    read = count(details.get("cached_tokens")) or extra_read
    written = count(details.get("cache_write_tokens")) or extra_written

    output = fields(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    reasoning = count(output.get("reasoning_tokens", output.get("thinking_tokens")))
    if input_tokens is not None and output_tokens is not None and not extra_read + extra_written:
        # Gemini and xAI bill reasoning as output, but count it in the total alone.
        uncounted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if uncounted > 0 and reasoning in (None, uncounted):
            output_tokens, reasoning = output_tokens + uncounted, uncounted
    return Usage(input_tokens, output_tokens, read, written, reasoning)


def parse_tools(raw: object) -> list[dict[str, Any]]:
    """Return tool definitions in the shape of the GenAI conventions.

    A hosted tool keeps only its type and name, because the rest holds addresses and credentials.
    """
    definitions = []
    for entry in items(raw):
        tool = fields(entry)
        kind = text(tool.get("type")) or "function"
        function = fields(tool.get("function")) or tool
        if kind != "function" and "input_schema" not in tool:
            definitions.append({"type": kind, "name": text(tool.get("name")) or kind})
            continue
        definition = {
            "type": "function",
            "name": text(function.get("name")) or "",
            "description": function.get("description"),
            "parameters": function.get("parameters", function.get("input_schema")),
            "strict": function.get("strict"),
        }
        definitions.append({key: value for key, value in definition.items() if value is not None})
    return definitions


def parse_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the allowed parameters of an OpenAI or Anthropic request, under OpenAI's names."""
    parameters = {key: request[key] for key in request if key in ALLOWED_PARAMETERS}
    if "stop_sequences" in request:
        parameters["stop"] = request["stop_sequences"]

    choice = fields(request.get("tool_choice"))
    if choice.get("type") == "tool":
        parameters["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    elif choice.get("type") in _ANTHROPIC_TOOL_CHOICES:
        parameters["tool_choice"] = _ANTHROPIC_TOOL_CHOICES[choice["type"]]
    if choice.get("disable_parallel_tool_use"):
        parameters["parallel_tool_calls"] = False

    if schema := _output_schema(request):
        parameters["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema},
        }
    return {key: value for key, value in parameters.items() if is_given(value)}


def dump_messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Yield messages in OpenAI's chat form.

    Each tool result becomes a message of its own. A call that was recorded without an id gets one.
    """
    generated_ids: list[str] = []
    for position, message in enumerate(messages):
        name = {"name": message.name} if message.name else {}
        for result in message.results:
            call_id = result.id or (generated_ids.pop(0) if generated_ids else "")
            yield {"role": "tool", "tool_call_id": call_id, "content": result.content, **name}

        calls = []
        for index, request in enumerate(message.requests):
            if request.id is None:
                generated_ids.append(f"call_{position}_{index}")
            function = {"name": request.name, "arguments": request.arguments}
            calls.append(
                {"id": request.id or generated_ids[-1], "type": "function", "function": function}
            )
        content = _dump_content(message)
        role = "user" if message.role == "tool" else message.role
        if calls:
            yield {"role": role, "content": content, "tool_calls": calls, **name}
        elif content is not None or not message.results:
            yield {"role": role, "content": content or "", **name}


def _parse_tool_call(call: _Block) -> ToolRequest:
    function = fields(call.get("function") or call.get("custom")) or call
    arguments = function.get("arguments", function.get("input"))
    return ToolRequest(
        id=identifier(call.get("id")),
        name=text(function.get("name")) or "",
        arguments="{}" if arguments is None else json_text(arguments),
    )


def _parse_tool_result(call_id: object, content: object, failed: object) -> list[Part]:
    others: list[Part] = []
    if items(content) and all(_is_result_block(block) for block in items(content)):
        parts = parse_content(content)
        others = [Opaque("tool result with media") for part in parts if not isinstance(part, Text)]
        content = Message("tool", tuple(parts)).text
    result = "" if content is None else json_text(content)
    return [ToolResult(identifier(call_id), result, failed is True), *others]


def _is_result_block(block: object) -> bool:
    return fields(block).get("type") in _RESULT_BLOCK_TYPES


def _parse_openai_image(block: _Block) -> list[Part]:
    image = fields(block.get("image_url"))
    url = text(image.get("url")) or text(block.get("image_url"))
    return [Image(url, text(image.get("detail"))) if url else Opaque("image")]


def _parse_anthropic_image(block: _Block) -> list[Part]:
    source = fields(block.get("source"))
    if data := text(source.get("data")):
        return [Image(f"data:{source.get('media_type')};base64,{data}")]
    url = text(source.get("url"))
    return [Image(url) if url else Opaque("image")]


_BLOCK_PARSERS: dict[str, Callable[[_Block], list[Part]]] = {
    "text": lambda block: [Text(text(block.get("text")) or "")],
    "input_text": lambda block: [Text(text(block.get("text")) or "")],
    "output_text": lambda block: [Text(text(block.get("text")) or "")],
    "input_image": _parse_openai_image,
    "refusal": lambda block: [Text(text(block.get("refusal")) or "")],
    "thinking": lambda block: [Reasoning(text(block.get("thinking")) or "")],
    "redacted_thinking": lambda block: [],
    "image_url": _parse_openai_image,
    "image": _parse_anthropic_image,
    **dict.fromkeys(("tool_use", *hosted.ANTHROPIC_CALLS), lambda block: [_parse_tool_call(block)]),
    "tool_result": lambda block: _parse_tool_result(
        block.get("tool_use_id"), block.get("content"), block.get("is_error")
    ),
}


def _parse_block(raw: object) -> list[Part]:
    if isinstance(raw, str):
        return [Text(raw)]
    block = fields(raw)
    kind = text(block.get("type")) or "unknown"
    if kind in _BLOCK_PARSERS:
        return _BLOCK_PARSERS[kind](block)
    if kind.endswith(hosted.ANTHROPIC_RESULT_SUFFIX):
        return [hosted.parse_result(identifier(block.get("tool_use_id")), block)]
    return [Opaque(kind)]


def _dump_content(message: Message) -> str | list[dict[str, Any]] | None:
    parts = [part for part in message.parts if isinstance(part, (Text, Image))]
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].content
    return [_dump_part(part) for part in parts] or None


def _dump_part(part: Text | Image) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.content}
    detail = {"detail": part.detail} if part.detail else {}
    return {"type": "image_url", "image_url": {"url": part.url, **detail}}


def _output_schema(request: Mapping[str, Any]) -> object:
    """Return the schema of a structured reply, given as a pydantic class or in Anthropic's form."""
    model_class = request.get("response_format") or request.get("output_format")
    if hasattr(model_class, "model_json_schema"):
        return model_class.model_json_schema()  # type: ignore[union-attr]
    return fields(fields(request.get("output_config")).get("format")).get("schema")
