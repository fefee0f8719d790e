"""A chat request as the Responses API spells it."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.formats.responses_input import as_responses_input
from shadowloop.records.formats.values import count, fields, items

_CHAT_ONLY = ("stop", "seed", "frequency_penalty", "presence_penalty")
_FEWEST_OUTPUT_TOKENS = 16  # it refuses a lower limit


def as_responses_request(chat: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters that the API does not have are left out."""
    body = {name: value for name, value in chat.items() if name not in _CHAT_ONLY}
    body["input"] = as_responses_input(body.pop("messages"))
    if "tools" in body:
        # Unlike chat, this API takes a schema as strict unless told otherwise.
        unsaid = {"strict": False, "parameters": None}
        body["tools"] = [unsaid | _flat(tool, "function") for tool in body["tools"]]
    choice = fields(body.get("tool_choice"))
    if "function" in choice:
        body["tool_choice"] = _flat(choice, "function")
    elif "allowed_tools" in choice:
        allowed = _flat(choice, "allowed_tools")
        tools = [_flat(fields(tool), "function") for tool in items(allowed.get("tools"))]
        body["tool_choice"] = allowed | {"tools": tools}
    for name in ("max_tokens", "max_completion_tokens"):
        if longest := count(body.pop(name, None)):  # some servers take 0 or -1 for no limit
            body["max_output_tokens"] = max(longest, _FEWEST_OUTPUT_TOKENS)
    if "reasoning_effort" in body:
        body["reasoning"] = {"effort": body.pop("reasoning_effort")}
    if "response_format" in body:
        body["text"] = {"format": _flat(body.pop("response_format"), "json_schema")}
    if "verbosity" in body:
        body["text"] = {**body.get("text", {}), "verbosity": body.pop("verbosity")}
    return body


def _flat(value: Mapping[str, Any], inner: str) -> dict[str, Any]:
    return {"type": value.get("type"), **fields(value.get(inner))}
