"""The providers whose addresses, APIs and environment variables are known."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from shadowloop.records.messages import Api
from shadowloop.records.tables import OPENAI_URL


class Provider(NamedTuple):
    """A provider, as its own client reaches it."""

    name: str
    url: str
    apis: tuple[Api, ...]
    """Its APIs. The first is for a reference that used none of them."""
    models: str
    """A pattern for the start of its models' names."""
    key_variables: tuple[str, ...]
    url_variable: str
    """The variable that points its client elsewhere. The key is then meant for that address."""


OPENAI = Provider(
    "OpenAI", OPENAI_URL, ("chat", "responses"), "", ("OPENAI_API_KEY",), "OPENAI_BASE_URL"
)
ANTHROPIC = Provider(
    "Anthropic",
    "https://api.anthropic.com/v1",
    ("anthropic",),
    "claude-",
    ("ANTHROPIC_API_KEY",),
    "ANTHROPIC_BASE_URL",
)
GOOGLE = Provider(
    "Google",
    "https://generativelanguage.googleapis.com/v1beta",
    ("gemini",),
    "(models/)?gemini-",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
)
# The region is added when the endpoint is opened. It must not be part of a candidate's definition,
# which is also computed where the environment differs.
BEDROCK = Provider(
    "Bedrock",
    "https://bedrock-runtime.amazonaws.com",
    ("bedrock",),
    r"arn:aws[\w-]*:bedrock:|([a-z-]{2,7}\.)?(anthropic|amazon|meta|mistral|cohere|openai|deepseek|qwen)\.",
    ("AWS_BEARER_TOKEN_BEDROCK",),
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
)
PROVIDERS = (ANTHROPIC, GOOGLE, BEDROCK, OPENAI)

_BEDROCK_HOST = re.compile(
    r"(?:.+\.)?bedrock-runtime(?:-fips)?(?:\.(?P<region>[a-z]+(?:-[a-z]+)+-\d+))?"
    r"(?:\.vpce)?\.(?:amazonaws\.com(?:\.cn)?|api\.aws)"
)


def default_provider(api: object, model: str) -> Provider:
    """Return the provider for a table with no `base_url`: by its API, or else by its model."""
    found = (
        provider
        for provider in PROVIDERS
        if (api in provider.apis if api else re.match(provider.models, model))
    )
    return next(found, OPENAI)


def provider_at(url: str) -> Provider | None:
    """Return the provider whose own host this address has, if there is one."""
    address = urlsplit(url)
    if address.scheme != "https" or address.port not in (None, 443):
        return None
    if _BEDROCK_HOST.fullmatch(address.hostname or ""):
        return BEDROCK
    found = (one for one in PROVIDERS if urlsplit(one.url).hostname == address.hostname)
    return next(found, None)


def bedrock_region(url: str) -> str | None:
    """Return the region in the host of one of Bedrock's own addresses."""
    found = _BEDROCK_HOST.fullmatch(urlsplit(url).hostname or "")
    return found["region"] if found else None


def apis_to_try(url: str, recorded: Api | None, model: str) -> tuple[Api, ...]:
    """Return the APIs that an endpoint may have for a model, with the reference's first."""
    address, provider = urlsplit(url), provider_at(url)
    if provider in (GOOGLE, BEDROCK) and "/openai" in address.path:
        return ("chat",)
    if "/publishers/google" in address.path:  # This is Vertex AI.
        return ("gemini",)
    of_maker = default_provider(None, model).apis
    apis = provider.apis if provider else (recorded or "chat", "chat", *of_maker, "responses")
    return tuple(sorted(dict.fromkeys(apis), key=lambda api: api != recorded))
