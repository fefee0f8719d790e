"""The codec for the OpenAI Responses API, whose items stand for chat messages."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from shadowloop.formats import chat, hosted
from shadowloop.formats.requests import (
    EARLIER_REASONING,
    OutgoingPrompt,
    ParsedRequest,
    parse_extras,
)
from shadowloop.formats.usage import parse_usage, with_searches
from shadowloop.formats.values import fields, identifier, is_given, items, json_text, text
from shadowloop.records.messages import (
    REFUSAL,
    UNFINISHED,
    Image,
    Message,
    Opaque,
    Part,
    Reply,
    Text,
    ToolRequest,
)

_REASONING_EXTRAS = ("context", "mode", "summary")
EXTRAS = chat.OPENAI_EXTRAS | {
    *("truncation", "context_management", "max_tool_calls"),
    *(f"reasoning.{name}" for name in _REASONING_EXTRAS),
}
_KNOWN_FIELDS = chat.KNOWN_FIELDS | {
    *("input", "instructions", "max_output_tokens", "reasoning", "text", "text_format"),
    *("prompt", "include", "background"),
}

# The API refuses a lower limit.
_MIN_OUTPUT_TOKENS = 16


def is_response(raw: object) -> bool:
    """Return whether a value is a response object of this API."""
    response = fields(raw)
    return response.get("object") == "response" or isinstance(response.get("output"), list)


def is_request(request: Mapping[str, Any]) -> bool:
    """Return whether a request is of this API.

    A user's own function may call a bare question `input`, and add the rest out of sight.
    """
    if "input" not in request or "messages" in request:
        return False
    return not isinstance(request["input"], str) or "instructions" in request or "model" in request


def parse_request(request: Mapping[str, Any]) -> ParsedRequest:
    """Return a request taken apart."""
    parsed, given = chat.parse_request(_with_chat_names(request)), request.get("input")
    history = [{"role": "user", "content": given}] if isinstance(given, str) else items(given)
    extras = parse_extras(request, EXTRAS, _KNOWN_FIELDS)
    reasoning = fields(request.get("reasoning"))
    extras |= parse_extras(reasoning, _REASONING_EXTRAS, ["effort"], "reasoning.")
    if any(fields(item).get("type") == "reasoning" for item in history):
        extras[EARLIER_REASONING] = None  # It is encrypted for one account, so not recorded.
    return parsed._replace(
        api="responses",
        raw_messages=history,
        parse_messages=parse_input,
        extras=extras,
        unrecorded=parsed.unrecorded + ("prompt",) * is_given(request.get("prompt")),
    )


def parse_input(raw: object) -> tuple[Message, ...]:
    """Return the messages in a request's `input`.

    Consecutive items that the model produced are joined into one assistant message.
    """
    messages: list[Message] = []
    for item in [{"role": "user", "content": raw}] if isinstance(raw, str) else items(raw):
        message = parse_item(fields(item))
        if messages and messages[-1].role == message.role == "assistant":
            message = Message("assistant", messages.pop().parts + message.parts)
        messages.append(message)
    return tuple(messages)


def parse_item(item: Mapping[str, Any]) -> Message:
    """Return one input or output item as a message."""
    kind, call_id = (
        text(item.get("type")) or "message",
        identifier(item.get("call_id") or item.get("id")),
    )
    if kind == "message":
        message = chat.parse_message(item)
        if phase := text(item.get("phase")):
            labelled = (
                Text(part.content, phase) if isinstance(part, Text) else part
                for part in message.parts
            )
            return replace(message, parts=tuple(labelled))
        return message
    if kind in ("function_call_output", "custom_tool_call_output"):
        return chat.parse_message(
            {"role": "tool", "tool_call_id": call_id, "content": item.get("output")}
        )
    parts: tuple[Part, ...] = () if kind == "reasoning" else (Opaque(kind),)
    if kind in ("function_call", "custom_tool_call"):
        arguments = json_text(item.get("arguments") or item.get("input") or "{}")
        parts = (ToolRequest(call_id, text(item.get("name")) or "", arguments),)
    if kind in hosted.HOSTED_TOOLS:  # The provider has already made this call.
        name = text(item.get("name")) or hosted.HOSTED_TOOLS[kind]
        parts = (hosted.parse_request(call_id, name, item), hosted.parse_result(call_id, item))
    return Message("assistant", parts)


def parse_response(raw: object) -> Reply:
    """Return the reply in a response, with a finish reason in the chat API's terms."""
    response = fields(raw)
    parts = [
        part for item in items(response.get("output")) for part in parse_item(fields(item)).parts
    ]
    message = Message("assistant", tuple(parts))
    finish_reason = text(fields(response.get("incomplete_details")).get("reason"))
    if response.get("status") == "completed":
        finish_reason = "tool_calls" if len(message.requests) > len(message.results) else "stop"
        if any(map(chat.holds_refusal, items(response.get("output")))):
            finish_reason = REFUSAL
    elif response.get("status") in ("failed", "cancelled"):
        finish_reason = UNFINISHED
    return Reply(
        message,
        finish_reason,
        with_searches(parse_usage(response.get("usage"), response), message),
        text(response.get("model")),
        text(response.get("id")),
    )


def dump_request(prompt: OutgoingPrompt) -> dict[str, Any]:
    """Return the body of a request."""
    body: dict[str, Any] = {"model": prompt.model, "input": dump_input(prompt.messages)}
    if prompt.tools:
        # Unlike the others, this API makes a schema strict where it can, unless told otherwise.
        strictness = {} if prompt.recorded_api == "responses" else {"strict": False}
        body["tools"] = [{**strictness, "parameters": None, **tool} for tool in prompt.tools]
    for name in ("temperature", "top_p", "parallel_tool_calls", "tool_choice"):
        if (value := prompt.take(name)) is not None:
            body[name] = value
    choice = fields(body.get("tool_choice"))
    if "function" in choice:
        body["tool_choice"] = _flatten(choice, "function")
    elif "allowed_tools" in choice:
        allowed = _flatten(choice, "allowed_tools")
        tools = [_flatten(fields(tool), "function") for tool in items(allowed.get("tools"))]
        body["tool_choice"] = allowed | {"tools": tools}
    if max_tokens := prompt.take_max_tokens():
        body["max_output_tokens"] = max(max_tokens, _MIN_OUTPUT_TOKENS)
    if effort := prompt.take("reasoning_effort"):
        body["reasoning"] = {"effort": effort}
    if response_format := prompt.take("response_format"):
        body["text"] = {"format": _flatten(fields(response_format), "json_schema")}
    if verbosity := prompt.take("verbosity"):
        body["text"] = {**body.get("text", {}), "verbosity": verbosity}
    return body | {"store": False}


def path(model: str, base_path: str) -> str:
    """Return the path of a request."""
    return f"{base_path}/responses"


def dump_input(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return the input items for messages whose calls all have ids."""
    return [item for message in messages for item in _dump_items(message)]


def _with_chat_names(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request with its parameters also under their names in the chat API."""
    choice, output_format = (
        fields(request.get("tool_choice")),
        fields(fields(request.get("text")).get("format")),
    )
    renamed = {
        "system": request.get("instructions"),
        "max_completion_tokens": request.get("max_output_tokens"),
        "reasoning_effort": fields(request.get("reasoning")).get("effort"),
        "response_format": request.get("text_format"),
        "verbosity": fields(request.get("text")).get("verbosity"),
    }
    if choice.get("type") == "function":
        renamed["tool_choice"] = _chat_tool_choice(choice)
    elif choice.get("type") == "allowed_tools":
        tools = [_chat_tool_choice(fields(tool)) for tool in items(choice.get("tools"))]
        allowed = {"mode": choice.get("mode"), "tools": tools}
        renamed["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    if output_format.get("type") == "json_schema":
        schema = {key: value for key, value in output_format.items() if key != "type"}
        renamed["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif output_format:
        renamed["response_format"] = dict(output_format)
    return {**request, **renamed}


def _chat_tool_choice(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": tool.get("name")}}


def _dump_items(message: Message) -> Iterator[dict[str, Any]]:
    for result in message.results:
        yield {"type": "function_call_output", "call_id": result.id, "output": result.content}
    role = "user" if message.role == "tool" else message.role
    shown = [part for part in message.parts if isinstance(part, (Text, Image))]
    for phase, group in groupby(shown, lambda part: getattr(part, "phase", None)):
        parts = list(group)
        content: object = [_dump_part(part, role) for part in parts]
        if len(parts) == 1 and isinstance(parts[0], Text):
            content = parts[0].content
        if content or not message.requests:
            yield {"role": role, "content": content, **({"phase": phase} if phase else {})}
    if not (shown or message.requests or message.results):
        yield {"role": role, "content": ""}
    for call in message.requests:
        arguments = {"name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "call_id": call.id, **arguments}


def _dump_part(part: Text | Image, role: str) -> dict[str, Any]:
    if isinstance(part, Text):
        return {
            "type": "output_text" if role == "assistant" else "input_text",
            "text": part.content,
        }
    return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}


def _flatten(value: Mapping[str, Any], inner: str) -> dict[str, Any]:
    """Return a chat API object with the fields under `inner` moved up beside its type."""
    return {"type": value.get("type"), **fields(value.get(inner))}
