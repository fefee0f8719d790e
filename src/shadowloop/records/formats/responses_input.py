"""Chat messages as the items that the Responses API takes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def as_responses_input(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [item for message in messages for item in _items(message)]


def _items(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message["content"]
    if role == "tool":
        call_id = message["tool_call_id"]
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
        return
    if isinstance(content, list):
        yield {"role": role, "content": [_part(part, role) for part in content]}
    elif content or "tool_calls" not in message:
        yield {"role": role, "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _part(part: Mapping[str, Any], role: str) -> dict[str, Any]:
    if part["type"] == "text":
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": kind, "text": part["text"]}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
