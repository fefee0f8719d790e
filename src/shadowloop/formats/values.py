"""Lenient readers for values that came from other programs.

A value of the wrong type reads as absent.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import orjson

MAX_TOKEN_COUNT = 10**12


def fields(value: object) -> Mapping[str, Any]:
    """The fields of a dict or of a client library's object, without running its properties."""
    if isinstance(value, (dict, Mapping)):
        return value
    own: dict[str, Any] = getattr(value, "__dict__", {})
    extra = getattr(value, "__pydantic_extra__", None)
    return {**own, **extra} if extra else own


def items(value: object) -> Sequence[Any]:
    """A list's items. An iterator has none, because reading it would use it up."""
    return value if isinstance(value, (list, tuple)) else ()


def text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def identifier(value: object) -> str | None:
    """A name or id, which some senders give as a number."""
    if isinstance(value, str):
        return value or None
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else None


def count(value: object) -> int | None:
    if value is None:
        return None
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return int(value) if 0 <= value <= MAX_TOKEN_COUNT else None


_ENCODER = json.JSONEncoder(
    default=lambda value: dict(fields(value)), ensure_ascii=False, separators=(",", ":")
)


def json_text(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return _ENCODER.encode(value)


def parse_json(value: object) -> Any:
    """A structured value as it is, or its JSON text parsed. None where the text is broken."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return None


_WRAPPERS = ("result", "response", "output", "value", "text")
_DEEPEST_WRAPPING = 6


def is_mcp_error(text: str) -> bool:
    """An MCP server reports a failure inside its result, which frameworks then wrap in theirs."""
    if "isError" not in text:
        return False
    result: object = text
    for _ in range(_DEEPEST_WRAPPING):
        if isinstance(result, str):
            result = parse_json(result)
        elif isinstance(result, dict) and "isError" not in result:
            result = next((result[key] for key in _WRAPPERS if key in result), None)
        else:
            break
    return isinstance(result, dict) and result.get("isError") is True


def retry_after_s(headers: Mapping[str, str], now_s: float) -> float:
    """0 where it does not say. OpenAI and Azure add a finer header to HTTP's seconds or date."""
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(ValueError):
            if 0 <= (wait_s := float(headers.get(name, "")) * unit_s) < math.inf:
                return wait_s
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return 0.0
    return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_s, 0.0)


# An allow list: other fields can name live conversations, users, hosted tools and credentials.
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

# These add context or tools that are not in the request's messages and tool definitions.
HISTORY_PARAMETERS = frozenset({"conversation", "previous_response_id"})
HIDDEN_CONTEXT_PARAMETERS = HISTORY_PARAMETERS | {
    "container",
    "functions",
    "mcp_servers",
    "web_search_options",
}

_ANTHROPIC_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def is_given(value: object) -> bool:
    """False for None and for the clients' `NOT_GIVEN` and `omit` markers."""
    return value is not None and type(value).__name__ not in ("NotGiven", "Omit")


def parse_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """The allowed parameters of an OpenAI or Anthropic request, under OpenAI's names."""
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


def _output_schema(request: Mapping[str, Any]) -> object:
    """The schema of a structured reply, given as a pydantic class or in Anthropic's way."""
    model_class = request.get("response_format") or request.get("output_format")
    if hasattr(model_class, "model_json_schema"):
        return model_class.model_json_schema()  # type: ignore[union-attr]
    return fields(fields(request.get("output_config")).get("format")).get("schema")


def leaves(arguments: str, only: str | None = None) -> Iterator[tuple[str, str | int | float]]:
    """Every text and number, with the name of the nearest field. `only` names an argument."""
    parsed = parse_json(arguments)
    pending: list[tuple[str, object]] = [(only, fields(parsed).get(only)) if only else ("", parsed)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            pending += ((name, each) for each in reversed(value))
        elif isinstance(value, (str, int, float)) and not isinstance(value, bool):
            yield name, value
