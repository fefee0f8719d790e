"""The codec for the OpenAI Responses API, whose items stand for chat messages."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shadowloop.formats import chat, hosted
from shadowloop.formats.chat import parse_usage
from shadowloop.formats.values import count, fields, identifier, items, json_text, text
from shadowloop.records.messages import (
    REFUSAL,
    UNFINISHED,
    Message,
    Opaque,
    Part,
    Reply,
    ToolRequest,
)

_CHAT_ONLY_PARAMETERS = ("stop", "seed", "frequency_penalty", "presence_penalty")
# The API refuses a lower limit.
_MIN_OUTPUT_TOKENS = 16


def is_response(raw: object) -> bool:
    """Return whether a value is a response object of this API."""
    return fields(raw).get("object") == "response"


def parse_request(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request with its parameters also under their chat names.

    Messages are not converted.
    """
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
        return chat.parse_message(item)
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
        parse_usage(response.get("usage")),
        text(response.get("model")),
        text(response.get("id")),
    )


def dump_request(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a chat request's body for this API, without the parameters that it lacks."""
    body = {name: value for name, value in request.items() if name not in _CHAT_ONLY_PARAMETERS}
    body["input"] = dump_input(body.pop("messages"))
    if "tools" in body:
        # Unlike chat, this API takes a schema as strict unless told otherwise.
        defaults = {"strict": False, "parameters": None}
        body["tools"] = [defaults | _flatten(tool, "function") for tool in body["tools"]]
    choice = fields(body.get("tool_choice"))
    if "function" in choice:
        body["tool_choice"] = _flatten(choice, "function")
    elif "allowed_tools" in choice:
        allowed = _flatten(choice, "allowed_tools")
        tools = [_flatten(fields(tool), "function") for tool in items(allowed.get("tools"))]
        body["tool_choice"] = allowed | {"tools": tools}
    for name in ("max_tokens", "max_completion_tokens"):
        if max_tokens := count(body.pop(name, None)):  # 0 or -1 can mean no limit.
            body["max_output_tokens"] = max(max_tokens, _MIN_OUTPUT_TOKENS)
    if "reasoning_effort" in body:
        body["reasoning"] = {"effort": body.pop("reasoning_effort")}
    if "response_format" in body:
        body["text"] = {"format": _flatten(body.pop("response_format"), "json_schema")}
    if "verbosity" in body:
        body["text"] = {**body.get("text", {}), "verbosity": body.pop("verbosity")}
    return body


def dump_input(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return the input items for messages that are in OpenAI's chat form."""
    return [item for message in messages for item in _dump_items(message)]


def _chat_tool_choice(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": tool.get("name")}}


def _dump_items(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id = message["tool_call_id"]
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
        return
    if isinstance(content, list):
        yield {"role": role, "content": [_dump_part(part, role) for part in content]}
    elif content or "tool_calls" not in message:
        yield {"role": role, "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _dump_part(part: Mapping[str, Any], role: str) -> dict[str, Any]:
    if part["type"] == "text":
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": kind, "text": part["text"]}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def _flatten(value: Mapping[str, Any], inner: str) -> dict[str, Any]:
    """Return a chat API object with the fields under `inner` moved up beside its type."""
    return {"type": value.get("type"), **fields(value.get(inner))}
