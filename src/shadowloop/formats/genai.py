"""The codec for messages and parameters in the OpenTelemetry GenAI conventions' span attributes."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import fields, identifier, items, json_text, text
from shadowloop.records import attributes
from shadowloop.records.messages import (
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolRequest,
    ToolResult,
)

_OUTPUT_TYPES = {"text": "text", "json_object": "json", "json_schema": "json"}


def parse_message(raw: object) -> Message:
    """Return the message in an entry of `gen_ai.input.messages` or `gen_ai.output.messages`."""
    message = fields(raw)
    role = text(message.get("role")) or "user"
    if "parts" not in message:
        return Message(role, (Opaque("message without parts"),))
    return Message(role, parse_parts(message["parts"]), text(message.get("name")))


def parse_parts(raw: object) -> tuple[Part, ...]:
    """Return the parts in a list. A part of an unknown type becomes `Opaque`."""
    return tuple(map(_parse_part, items(raw)))


def dump_message(message: Message) -> dict[str, Any]:
    """Return a message as an entry of `gen_ai.input.messages` or `gen_ai.output.messages`."""
    dumped = {"role": message.role, "parts": [dump_part(part) for part in message.parts]}
    if message.name is not None:
        dumped["name"] = message.name
    return dumped


def dump_part(part: Part) -> dict[str, Any]:
    """Return one part of a message in the conventions' shape."""
    if isinstance(part, Text):
        if part.phase:
            return {"type": "text", "content": part.content, "phase": part.phase}
        return {"type": "text", "content": part.content}
    if isinstance(part, ToolRequest):
        # The arguments stay text, so that a candidate is shown the characters the model wrote.
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
    if isinstance(part, ToolResult):
        dumped = {"type": "tool_call_response", "id": part.id, "response": part.content}
        return {**dumped, "is_error": True} if part.failed else dumped
    if isinstance(part, Reasoning):
        signed = {"signature": part.signature} if part.signature else {}
        return {"type": "reasoning", "content": part.content, **signed}
    if isinstance(part, Image):
        return _dump_image(part)
    return {"type": part.type}


def dump_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return span attributes for the OpenAI chat parameters that the conventions define."""
    dumped: dict[str, Any] = {}
    for name, value in parameters.items():
        attribute = attributes.REQUEST_PARAMETERS.get(name.replace("_completion", ""))
        if name == "response_format":
            attribute = attributes.OUTPUT_TYPE
            value = _OUTPUT_TYPES.get(text(fields(value).get("type")) or "")
        elif name == "stop":
            value = tuple(filter(text, items(value) or [value]))
        elif not isinstance(value, (str, int, float)):
            continue
        if attribute and value not in (None, ()):
            dumped[attribute] = value
    return dumped


def _parse_part(raw: object) -> Part:
    part = fields(raw)
    kind, content = part.get("type"), part.get("content")
    if kind == "text" and isinstance(content, str):
        return Text(content, text(part["phase"])) if "phase" in part else Text(content)
    if kind == "tool_call":
        arguments = part.get("arguments")
        arguments = "{}" if arguments is None else json_text(arguments)
        return ToolRequest(identifier(part.get("id")), text(part.get("name")) or "", arguments)
    if kind == "tool_call_response" and ("response" in part or "result" in part):
        response = json_text(part.get("response", part.get("result")))
        return ToolResult(identifier(part.get("id")), response, part.get("is_error") is True)
    if kind in ("reasoning", "thinking"):
        return Reasoning(text(content) or "", text(part.get("signature")))
    if part.get("modality") == "image":
        detail = text(part.get("detail"))
        if kind == "uri" and isinstance(part.get("uri"), str):
            return Image(part["uri"], detail)
        if kind == "blob" and isinstance(content, str):
            return Image(f"data:{part.get('mime_type')};base64,{content}", detail)
    return Opaque(text(kind) or "unknown")


def _dump_image(image: Image) -> dict[str, Any]:
    dumped = {"type": "uri", "modality": "image", "uri": image.url}
    if image.url.startswith("data:") and ";base64," in image.url:
        mime_type, _, content = image.url.removeprefix("data:").partition(";base64,")
        dumped = {"type": "blob", "modality": "image", "mime_type": mime_type, "content": content}
    return {**dumped, "detail": image.detail} if image.detail else dumped
