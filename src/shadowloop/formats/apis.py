"""The model APIs, and the functions that choose the right codec for a request or a response.

To add an API, write a module that fits `Codec`, and list it in `CODECS` and in `Api`.
"""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from shadowloop.formats import anthropic, bedrock, chat, gemini, responses
from shadowloop.formats.portable_schemas import fit_schemas
from shadowloop.formats.requests import (
    DEFAULT_PARAMETERS,
    ApiRequest,
    OutgoingPrompt,
    ParsedRequest,
    set_field,
)
from shadowloop.formats.usage import parse_usage
from shadowloop.formats.values import fields, items, parse_json
from shadowloop.records.messages import Api, Prompt, Reply, Usage


class Codec(Protocol):
    """What a module offers to read and write one API. `responses` is a short example."""

    EXTRAS: frozenset[str]
    """The paths of the extras that are sent again as they are, to a model on the same API."""

    def is_request(self, request: Mapping[str, Any]) -> bool:
        """Return whether a body, or the arguments of a client's method, are in this API."""

    def parse_request(self, request: Mapping[str, Any]) -> ParsedRequest:
        """Return such a request taken apart."""

    def is_response(self, raw: object) -> bool:
        """Return whether a body, or a client's object, is a response of this API."""

    def parse_response(self, raw: object) -> Reply:
        """Return the reply in a response, with a finish reason that `finish_rule` knows."""

    def dump_request(self, prompt: OutgoingPrompt) -> dict[str, Any]:
        """Return the body that asks a model about this prompt, and asks not to store it."""

    def path(self, model: str, base_path: str) -> str:
        """Return the path to post that body to, given the path in the endpoint's address."""


CODECS: dict[Api, Codec] = {
    "gemini": gemini,
    "responses": responses,
    "bedrock": bedrock,
    "anthropic": anthropic,
    "chat": chat,
}
"""The codecs in the order in which they are tried. Chat is last, since it reads anything."""


def parse_request(request: Mapping[str, Any], api: Api | None = None) -> ParsedRequest:
    """Return a request taken apart. Unless its API is given, its shape tells which it is."""
    if api:
        return CODECS[api].parse_request(request)
    codec = next((codec for codec in CODECS.values() if codec.is_request(request)), chat)
    return codec.parse_request(request)


def parse_response(raw: object) -> Reply:
    """Return the reply in any API's response, or in the message or text taken from one."""
    codec = next((codec for codec in CODECS.values() if codec.is_response(raw)), chat)
    return codec.parse_response(raw)


def usage_in(raw: object) -> Usage | None:
    """Return the usage, in any API's terms, that a response or a logged message holds."""
    holder = fields(raw)
    usage = holder.get("usage") or holder.get("usageMetadata") or holder.get("usage_metadata")
    if not usage:
        return None
    candidate = next(iter(items(holder.get("candidates"))), holder)
    return (
        parse_usage(usage, holder)
        or bedrock.parse_usage(holder)
        or gemini.parse_usage(usage, candidate)
    )


def dump_request(
    api: Api, prompt: Prompt, model: str, host: str = "", refused: Collection[str] = ()
) -> ApiRequest:
    """Return the request that sends a prompt to a model, with the names of what it leaves out."""
    codec = CODECS[api]
    tools = chat.parse_tools(parse_json(prompt.tools))
    for tool in tools:
        tool.pop("annotations", None)  # They are for MCP's clients, and no model's API takes them.
    outgoing = OutgoingPrompt(prompt, tools, model, host, refused)
    if not outgoing.tools:
        outgoing.take("tool_choice")
        outgoing.take("parallel_tool_calls")
    fit_schemas(outgoing, api)
    body = codec.dump_request(outgoing)
    # Spans come from outside, so the names of their extras are checked again here.
    for name in prompt.extras if api == prompt.api else ():
        if name in codec.EXTRAS and (value := outgoing.take(name)) is not None:
            set_field(body, name, value)
    left_out = (
        name
        for name, value in outgoing.unsent.items()
        if value is None or value != DEFAULT_PARAMETERS.get(name)
    )
    return ApiRequest(api, body, outgoing.headers, tuple(sorted(left_out)), outgoing.tool_names)
