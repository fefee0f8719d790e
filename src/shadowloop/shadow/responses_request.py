"""A chat request as the Responses API spells it."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.formats.responses_input import as_responses_input
from shadowloop.records.formats.values import fields

_CHAT_ONLY = ("stop", "seed", "frequency_penalty", "presence_penalty")


def as_responses_request(chat: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters that the API does not have are left out."""
    body = {name: value for name, value in chat.items() if name not in _CHAT_ONLY}
    body["input"] = as_responses_input(body.pop("messages"))
    if "tools" in body:
        # Unlike chat, this API takes a schema as strict unless told otherwise.
        body["tools"] = [{"strict": False, **_flat(tool, "function")} for tool in body["tools"]]
    if "function" in fields(body.get("tool_choice")):
        body["tool_choice"] = _flat(body["tool_choice"], "function")
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if "reasoning_effort" in body:
        body["reasoning"] = {"effort": body.pop("reasoning_effort")}
    if "response_format" in body:
        body["text"] = {"format": _flat(body.pop("response_format"), "json_schema")}
    if "verbosity" in body:
        body["text"] = {**body.get("text", {}), "verbosity": body.pop("verbosity")}
    return body


def _flat(value: Mapping[str, Any], inner: str) -> dict[str, Any]:
    return {"type": value.get("type"), **fields(value.get(inner))}
