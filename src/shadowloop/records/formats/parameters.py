"""The request parameters that are recorded, and that a mirror may send again."""

from collections.abc import Mapping
from typing import Any

from shadowloop.records.formats.values import fields

# An allow list: other fields can name live conversations, users, hosted tools and credentials.
ALLOWED = frozenset(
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
KEPT_HISTORY = frozenset({"conversation", "previous_response_id"})
OUT_OF_SIGHT = KEPT_HISTORY | {"container", "functions", "mcp_servers", "web_search_options"}

_ANTHROPIC_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def is_given(value: object) -> bool:
    """False for None and for the clients' `NOT_GIVEN` and `omit` markers."""
    return value is not None and type(value).__name__ not in ("NotGiven", "Omit")


def read_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """The allowed parameters of an OpenAI or Anthropic request, under OpenAI's names."""
    parameters = {key: request[key] for key in request if key in ALLOWED}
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
