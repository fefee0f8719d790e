"""Which of the environment's credentials are sent to which endpoint."""

import base64
import os
import re
from urllib.parse import unquote, urlsplit

from shadowloop.records.errors import InputError
from shadowloop.records.tables import OPENAI_URL, origin
from shadowloop.server.config.candidates import EndpointSettings

_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}


def without_password(url: str) -> str:
    """Return the address without the user and password that stand before its host."""
    address = urlsplit(url)
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def api_key(settings: EndpointSettings) -> str | None:
    """Return a table's key. `OPENAI_API_KEY` goes to OpenAI alone, unless the table names it."""
    variable = settings.api_key_env
    if not variable:
        if not settings.model or settings.base_url != OPENAI_URL:
            return None
        if not _is_same_endpoint(_environment_url(), OPENAI_URL):
            raise InputError(
                "OPENAI_BASE_URL names another endpoint than OpenAI's, and is not followed; give "
                'that as base_url, with api_key_env, or give api_key_env = "OPENAI_API_KEY" to ask '
                "OpenAI"
            )
        variable = "OPENAI_API_KEY"
    key = os.environ.get(variable, "").strip()
    if not key and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|\w{1,20}", variable):
        # It is not quoted, since it may be the key itself.
        raise InputError("api_key_env names no variable that is set; give a name, not the key")
    if not key:
        raise InputError(
            f"the environment variable {variable} is not set; set it, "
            "or name another in api_key_env"
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the environment variable {variable} does not hold an API key")
    return key


def credential_headers(settings: EndpointSettings) -> dict[str, str]:
    """Return the headers that were given for this endpoint, with their names in lower case.

    The variables of OpenAI's client were set for the endpoint that this client would ask. What
    the table itself gives comes before them.
    """
    headers: dict[str, str] = {}
    if key := api_key(settings):
        headers["authorization"] = f"Bearer {key}"
    is_default_endpoint = _is_same_endpoint(settings.base_url, _environment_url())
    if is_default_endpoint or settings.base_url == OPENAI_URL:
        for name, variable in _ACCOUNT_HEADERS.items():
            if value := os.environ.get(variable, "").strip():
                headers[name] = value
    if is_default_endpoint:
        headers |= _custom_headers()
    if settings.api_key_env:
        headers["authorization"] = f"Bearer {key}"
    address = urlsplit(settings.base_url)
    if address.username or address.password:
        login = unquote(f"{address.username or ''}:{address.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers


def hide_credentials(message: str, url: str, headers: dict[str, str]) -> str:
    """Return an endpoint's message without the credentials that it was sent, and may quote."""
    address = urlsplit(url)
    in_query = (pair.partition("=")[2] for pair in address.query.split("&"))
    # A short value of another header, such as "1" or "eu", is no secret and is part of many words.
    others = (value for value in (*headers.values(), *map(unquote, in_query)) if len(value) >= 8)
    key = headers.get("authorization", "").rpartition(" ")[2]
    for secret in filter(None, (key, unquote(address.password or ""), *others)):
        message = message.replace(secret, "[key]")
    return message


def _environment_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL


def _is_same_endpoint(one: str, other: str) -> bool:
    """The path counts too, because one gateway can lead to several providers."""
    if origin(one) is None or origin(one) != origin(other):
        return False
    return urlsplit(one).path.rstrip("/") == urlsplit(other).path.rstrip("/")


def _custom_headers() -> dict[str, str]:
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    return {name.strip().lower(): value.strip() for name, value in pairs}
