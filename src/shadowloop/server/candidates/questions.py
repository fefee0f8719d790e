"""A question for a model, and the request that asks it under an endpoint's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from shadowloop.formats import apis
from shadowloop.formats.anthropic import parse_parameters
from shadowloop.formats.chat import ALLOWED_PARAMETERS
from shadowloop.formats.requests import ApiRequest, set_field
from shadowloop.formats.values import count, fields
from shadowloop.records.messages import (
    Api,
    Message,
    Prompt,
    Text,
    estimate_text_tokens,
    estimate_tokens,
)
from shadowloop.server.config.candidates import EndpointSettings

NEEDS_RESPONSES = "the chat API, since the model needs Responses for this request"

_LIMIT_PATHS = (
    *("max_completion_tokens", "max_output_tokens", "max_tokens"),
    *("generationConfig.maxOutputTokens", "inferenceConfig.maxTokens"),
)
_NEVER_DROPPED = {"model", "messages", "input", "contents", "tools", "toolConfig"}


class ModelQuestion(NamedTuple):
    """A prompt, and the model to ask."""

    prompt: Prompt
    model: str
    is_probe: bool = False
    """Whether it only asks if the model is up. The table's `parameters` are then not sent."""

    def probe(self) -> "ModelQuestion":
        """Return a question that any working server of this model can answer."""
        prompt = Prompt((Message("user", (Text("Say OK."),)),), api=self.prompt.api)
        return ModelQuestion(prompt, self.model, is_probe=True)

    def estimate_tokens(self) -> int:
        return estimate_tokens(self.prompt.messages) + estimate_text_tokens(self.prompt.tools)

    def max_output_tokens(self, settings: EndpointSettings) -> int | None:
        """Return the limit on the reply's length that the request will have, if any."""
        return _limit_in(_overrides(self, settings)) or _limit_in(
            _kept(self.prompt.parameters, settings)
        )


@dataclass(frozen=True)
class Adjustments:
    """What an endpoint's refusals have shown about the form in which one model takes requests."""

    missing_apis: frozenset[Api] = frozenset()
    refused: frozenset[str] = frozenset()
    """The settings and features that are left out, and named, because it refused them."""
    limit_name: str | None = None
    """The name that it knows for the chat API's limit on the reply's length."""
    needs_responses: bool = False


def api_request(
    question: ModelQuestion, api: Api, settings: EndpointSettings, adjustments: Adjustments
) -> ApiRequest:
    """Return the request that asks a question in one API, with the table's overrides.

    A parameter is translated like a recorded one. Any other override goes into the body as it is.
    """
    prompt, overrides = question.prompt, _overrides(question, settings)
    parameters = _kept(prompt.parameters, settings)
    if _limit_in(overrides):
        parameters = {name: parameters[name] for name in parameters if name not in _LIMIT_PATHS}
    common = {name: value for name, value in overrides.items() if name in ALLOWED_PARAMETERS}
    kept = _kept(prompt.extras, settings)
    extras = {name: value for name, value in kept.items() if name not in overrides}
    if "cache_control" in (*settings.drop_parameters, *overrides):
        prompt = replace(prompt, was_cached=False)
    prompt = replace(prompt, parameters=parameters | parse_parameters(common), extras=extras)
    host = urlsplit(settings.base_url).hostname or ""
    request = apis.dump_request(api, prompt, question.model, host, adjustments.refused)

    body = request.body
    for name in ("max_tokens", "max_completion_tokens") if api == "chat" else ():
        if adjustments.limit_name and name in body:
            body[adjustments.limit_name] = body.pop(name)
    for name, value in overrides.items():
        if name not in common:
            set_field(body, name, value)
    for name in set(settings.drop_parameters) - _NEVER_DROPPED - common.keys():
        body.pop(name, None)
    left_out = [name for name in request.left_out if name not in settings.drop_parameters]
    if adjustments.needs_responses and prompt.api == "chat":
        left_out.append(NEEDS_RESPONSES)
    return request._replace(left_out=tuple(left_out))


def _overrides(question: ModelQuestion, settings: EndpointSettings) -> Mapping[str, Any]:
    return {} if question.is_probe else _kept(settings.parameters, settings)


def _kept(recorded: Mapping[str, Any], settings: EndpointSettings) -> dict[str, Any]:
    """Return the settings that `drop_parameters` does not name, whole or by their first part."""
    dropped = set(settings.drop_parameters)
    return {
        name: value
        for name, value in recorded.items()
        if dropped.isdisjoint((name, name.partition(".")[0]))
    }


def _limit_in(parameters: Mapping[str, Any]) -> int | None:
    for path in _LIMIT_PATHS:
        outer, _, inner = path.partition(".")
        if limit := count(parameters.get(path) or fields(parameters.get(outer)).get(inner)):
            return limit
    return None
