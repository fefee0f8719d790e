"""The codec for OpenAI's chat API.

It also parses Anthropic's content blocks and other APIs' tool definitions, because gateways and
frameworks mix them into chat requests, and their types do not collide.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from shadowloop.formats import hosted
from shadowloop.formats.cache_points import dump_mark, find_points, take_points
from shadowloop.formats.requests import (
    SYSTEM_ROLES,
    OutgoingPrompt,
    ParsedRequest,
    parse_extras,
    with_call_ids,
)
from shadowloop.formats.usage import parse_usage
from shadowloop.formats.values import (
    fields,
    identifier,
    is_given,
    items,
    json_text,
    parse_json,
    text,
)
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
)

_Block = Mapping[str, Any]

REDACTED = "redacted:"
"""The start of the signature of a `Reasoning` that stands for one of Claude's redacted blocks."""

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
HISTORY_PARAMETERS = frozenset({"conversation", "previous_response_id", "thread"})
HIDDEN_CONTEXT_PARAMETERS = HISTORY_PARAMETERS - {"thread"} | {
    "container",
    "functions",
    "mcp_servers",
    "web_search_options",
}

# These fields are read apart from the parameters, or do not affect the answer.
KNOWN_FIELDS = frozenset(
    {
        *ALLOWED_PARAMETERS,
        *HIDDEN_CONTEXT_PARAMETERS,
        *("model", "messages", "system", "tools", "stream", "stream_options", "store", "n"),
        *("metadata", "user", "safety_identifier", "prompt_cache_key", "logprobs", "top_logprobs"),
        *("timeout", "extra_body", "extra_headers", "extra_query", "api_key"),
    }
)

OPENAI_EXTRAS = frozenset({"service_tier", "prompt_cache_options", "prompt_cache_retention"})
# The others are those of vLLM, llama.cpp, Ollama and gateways.
EXTRAS = OPENAI_EXTRAS | {
    *("top_k", "top_a", "min_p", "typical_p", "repetition_penalty", "repeat_penalty"),
    *("length_penalty", "min_tokens", "ignore_eos", "bad_words", "truncate_prompt_tokens"),
    *("skip_special_tokens", "include_stop_str_in_output", "spaces_between_special_tokens"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("enable_thinking", "think", "thinking", "thinking_budget", "thinking_token_budget"),
    *("reasoning", "reasoning_format", "include_reasoning", "cache_control", "transforms"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar"),
    "structured_outputs",
}

_NEEDS_MAX_COMPLETION_TOKENS = re.compile(r"\bgpt-(?:[5-9]|\d\d\b(?!-turbo))|\bo\d\b")
_OPENAI_HOST = re.compile(r"(?:^|\.)(?:api\.openai|openai\.azure)\.com$")
# Gemini and DeepSeek refuse a tool call without its reasoning, unless it says that it has none.
_UNSIGNED_FOR_GOOGLE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_DEEPSEEK = "api.deepseek.com"


def is_request(request: Mapping[str, Any]) -> bool:
    """Return whether a request has a list of messages."""
    return "messages" in request


def parse_request(request: Mapping[str, Any]) -> ParsedRequest:
    """Return a request taken apart."""
    system, tools = request.get("system"), request.get("tools")
    unrecorded = [name for name in HIDDEN_CONTEXT_PARAMETERS if name in request]
    # A user's own function may call its list of messages `conversation`, which does not count.
    unrecorded = [
        name for name in unrecorded if is_given(request[name]) and not is_chat(request[name])
    ]
    if is_given(tools) and not isinstance(tools, (list, tuple)):
        unrecorded.append("tools given as an iterator")
    conversation, model = request.get("conversation"), text(request.get("model"))
    messages, extras = items(request.get("messages")), parse_extras(request, EXTRAS, KNOWN_FIELDS)
    if messages and model and "claude" in model:  # Gateways pass its cache points on.
        points, messages = find_points(request, items(tools))
        extras |= {"cache_control": points} if points else {}
    return ParsedRequest(
        "chat",
        model,
        tuple(parse_content(system)) if is_given(system) else (),
        messages,
        parse_messages,
        items(tools),
        parse_parameters(request),
        extras,
        tuple(sorted(unrecorded)),
        request.get("stream") is True,
        text(request.get("previous_response_id")),
        conversation and text(fields(conversation).get("id", conversation)),
    )


def is_chat(value: object) -> bool:
    """Return whether a value is a list of messages."""
    return any("role" in fields(first) for first in items(value)[:1])


def parse_messages(raw: Sequence[object]) -> tuple[Message, ...]:
    """Return the messages of a history."""
    return tuple(map(parse_message, raw))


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


def is_response(raw: object) -> bool:
    """Return whether a value is a response of the chat API."""
    return "choices" in fields(raw)


def parse_response(raw: object) -> Reply:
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
        usage=parse_usage(response.get("usage"), response),
        model=text(response.get("model")),
        id=text(response.get("id")),
    )


def holds_refusal(raw: object) -> bool:
    """Return whether a message has the API's `refusal` field, itself or in one of its blocks."""
    message = fields(raw)
    return any(
        text(fields(block).get("refusal")) for block in (message, *items(message.get("content")))
    )


def parse_tools(raw: object) -> list[dict[str, Any]]:
    """Return tool definitions in the shape of the GenAI conventions.

    A hosted tool keeps only its type and name, because the rest holds addresses and credentials.
    Of MCP's annotations, only `read_only_hint` is kept.
    """
    definitions = []
    for entry in items(raw):
        tool = fields(entry)
        if "cachePoint" in tool:
            continue
        if spec := fields(tool.get("toolSpec")):
            schema = parse_json(fields(spec.get("inputSchema")).get("json"))
            tool = {**spec, "parameters": schema}
        elif "systemTool" in tool:
            tool = {**fields(tool["systemTool"]), "type": "systemTool"}
        kind = text(tool.get("type")) or "function"
        function = fields(tool.get("function")) or tool
        if kind != "function" and "input_schema" not in tool:
            definitions.append({"type": kind, "name": text(tool.get("name")) or kind})
            continue
        schema = function.get("input_schema", function.get("inputSchema"))
        hint = read_only_hint(tool.get("annotations") or function.get("annotations"))
        definition = {
            "type": "function",
            "name": text(function.get("name")) or "",
            "description": function.get("description"),
            "parameters": function.get("parameters", schema),
            "strict": function.get("strict"),
            "annotations": None if hint is None else {"readOnlyHint": hint},
        }
        definitions.append({key: value for key, value in definition.items() if value is not None})
    return definitions


def read_only_hint(annotations: object) -> bool | None:
    """Return whether a tool's MCP annotations say that it only reads, or None if they do not say.

    The keys may be spelt as in the protocol, in its Python SDK or in Pydantic AI. A tool that is
    marked as destructive never counts as read-only.
    """
    hints = fields(annotations)
    if any(
        hints.get(key) is True for key in ("destructiveHint", "destructive_hint", "destructive")
    ):
        return False
    given = (hints.get(key) for key in ("readOnlyHint", "read_only_hint", "read_only"))
    return next((hint for hint in given if isinstance(hint, bool)), None)


def parse_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the allowed parameters of a request."""
    parameters = {key: request[key] for key in request if key in ALLOWED_PARAMETERS}
    if response_format := _response_format(request):
        parameters["response_format"] = response_format
    return {key: value for key, value in parameters.items() if is_given(value)}


def dump_request(prompt: OutgoingPrompt) -> dict[str, Any]:
    """Return the body of a chat request."""
    messages = list(dump_messages(prompt.messages))
    is_gemini = prompt.host.endswith(".googleapis.com") and "gemini" in prompt.model
    for message in messages:
        if is_gemini and "tool_calls" in message:
            message["tool_calls"][0]["extra_content"] = _UNSIGNED_FOR_GOOGLE
        if prompt.host == _DEEPSEEK and message["role"] == "assistant":
            message["reasoning_content"] = ""
    body: dict[str, Any] = {"model": prompt.model, "messages": messages, "store": False}
    if prompt.tools:
        body["tools"] = [
            {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
            for tool in prompt.tools
        ]
    if "claude" in prompt.model:
        _place_cache_points(prompt, body)
    elif items(prompt.unsent.get("cache_control")):
        prompt.leave_out("cache_control")
    if _OPENAI_HOST.search(prompt.host) or _NEEDS_MAX_COMPLETION_TOKENS.search(prompt.model):
        body["max_completion_tokens"] = prompt.take_max_tokens()
    elif prompt.recorded_api not in ("chat", "responses", None):
        body["max_tokens"] = prompt.take_max_tokens()  # More servers know this name.
    body |= {name: prompt.take(name) for name in [*prompt.unsent] if name in ALLOWED_PARAMETERS}
    if any(
        isinstance(part, Text) and part.phase for sent in prompt.messages for part in sent.parts
    ):
        prompt.leave_out("phase")
    return {name: value for name, value in body.items() if value is not None}


def path(model: str, base_path: str) -> str:
    """Return the path of a chat request."""
    return f"{base_path}/chat/completions"


def dump_messages(messages: Sequence[Message]) -> Iterator[dict[str, Any]]:
    """Yield messages in OpenAI's chat form.

    Each tool result becomes a message of its own. A call that was recorded without an id gets one.
    """
    for message in with_call_ids(messages):
        name = {"name": message.name} if message.name else {}
        for result in message.results:
            yield {"role": "tool", "tool_call_id": result.id, "content": result.content, **name}

        calls = [
            {
                "id": request.id,
                "type": "function",
                "function": {"name": request.name, "arguments": request.arguments},
            }
            for request in message.requests
        ]
        content = _dump_content(message)
        role = "user" if message.role == "tool" else message.role
        if calls:
            yield {"role": role, "content": content, "tool_calls": calls, **name}
        elif content is not None or not message.results:
            yield {"role": role, "content": content or "", **name}


def _place_cache_points(prompt: OutgoingPrompt, body: dict[str, Any]) -> None:
    """Put `cache_control` where LiteLLM and gateways read it. Claude caches nothing without."""
    messages = body["messages"]
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    for point in take_points(prompt):
        place, holders = point["in"], [body]
        if place == "tools":
            holders = body.get("tools", [])
        elif place != "request":
            found = system[-1:] if place == "system" else messages[place:]
            message = found[0] if found else {}
            if isinstance(content := message.get("content"), str) and content:
                message["content"] = [{"type": "text", "text": content}]
            holders = message.get("content") or [message]
        for holder in holders[: point["index"] + 1 or None][-1:]:
            holder["cache_control"] = dump_mark(point)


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
    "thinking": lambda block: [
        Reasoning(text(block.get("thinking")) or "", text(block.get("signature")) or None)
    ],
    "redacted_thinking": lambda block: [Reasoning("", REDACTED + (text(block.get("data")) or ""))],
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


def _response_format(request: Mapping[str, Any]) -> object:
    """Return the format of a structured reply that is given as a class."""
    model_class = request.get("response_format")
    parsing = sys.modules.get("openai.lib._parsing")
    if parsing and isinstance(model_class, type):
        # The client rewrites the class's schema into a strict one, and that is what it sends.
        with suppress(Exception):
            return parsing.type_to_response_format_param(model_class)
    if not hasattr(model_class, "model_json_schema"):
        return None
    schema = model_class.model_json_schema()  # type: ignore[union-attr]
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
