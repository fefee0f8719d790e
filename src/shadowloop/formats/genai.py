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

# How the APIs and frameworks name a block of media in a tool's result, and the field of its bytes.
_MEDIA_TYPES = frozenset(
    {"image", "audio", "video", "document", "media", "blob", "binary", "inline_data", "inlineData"}
    | {"image_url", "input_image", "input_audio", "input_file", "image-data", "file-data"}
)
_MEDIA_KEYS = ("source", "data", "base64", "image_url", "input_audio", "file_data", "modality")


def parse_message(raw: object) -> Message:
    """Return the message in an entry of `gen_ai.input.messages` or `gen_ai.output.messages`."""
    message = fields(raw)
    role = text(message.get("role")) or "user"
    if "parts" not in message:
        return Message(role, (Opaque("message without parts"),))
    return Message(role, parse_parts(message["parts"]), text(message.get("name")))


def parse_parts(raw: object) -> tuple[Part, ...]:
    """Return the parts in a list. A part of an unknown type becomes `Opaque`."""
    parts: list[Part] = []
    for entry in items(raw):
        part = fields(entry)
        result = part.get("response", part.get("result"))
        if isinstance(result, (list, dict)) and (texts := _without_media(result)) is not None:
            parts += _parse_part({**part, "response": texts}), Opaque("tool result with media")
        else:
            parts.append(_parse_part(part))
    return tuple(parts)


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


def _without_media(result: object) -> str | None:
    """Return the text of a tool's result that holds images or files, or None if it holds none.

    A model is not given those as characters, so their encoded bytes must not count as text.
    """
    blocks = items(result) or items(fields(result).get("content")) or [result]
    others = [block for block in blocks if not _is_media(fields(block))]
    if len(others) == len(blocks):
        return None
    return "\n".join(
        json_text(fields(block).get("text", fields(block).get("content", block)))
        for block in others
    )


def _is_media(block: Mapping[str, Any]) -> bool:
    if text(block.get("type", block.get("kind"))) in _MEDIA_TYPES:
        return any(key in block for key in _MEDIA_KEYS)
    # Bedrock and Gemini name a block by its only key.
    inner = fields(next(iter(block.values()))) if len(block) == 1 else {}
    return not block.keys().isdisjoint(_MEDIA_TYPES) and ("source" in inner or "data" in inner)


def _dump_image(image: Image) -> dict[str, Any]:
    dumped = {"type": "uri", "modality": "image", "uri": image.url}
    if image.url.startswith("data:") and ";base64," in image.url:
        mime_type, _, content = image.url.removeprefix("data:").partition(";base64,")
        dumped = {"type": "blob", "modality": "image", "mime_type": mime_type, "content": content}
    return {**dumped, "detail": image.detail} if image.detail else dumped
