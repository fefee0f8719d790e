"""Which of the environment's credentials are sent to which endpoint."""

import base64
import os
import re
from urllib.parse import unquote, urlsplit

from shadowloop.records.errors import InputError
from shadowloop.records.tables import OPENAI_URL
from shadowloop.server.config.candidates import EndpointSettings

_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
# The key that a candidate's entry gets without `env`, and the variable that says whose key it is.
_PROVIDERS = {
    "api.openai.com:443": ("OPENAI_API_KEY", "OPENAI_BASE_URL"),
    "api.anthropic.com:443": ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
}


def origin(url: str) -> tuple[str, str | None, int | None] | None:
    """Return the scheme, host and port of an address, or None if it cannot be read."""
    try:
        address = urlsplit(url.strip())
        return address.scheme, address.hostname, address.port or _DEFAULT_PORTS.get(address.scheme)
    except ValueError:
        return None


def without_password(url: str) -> str:
    """Return the address without the user and password that stand before its host."""
    address = urlsplit(url)
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def api_key(keys: EndpointSettings) -> str | None:
    """Return a table's key. `OPENAI_API_KEY` goes to OpenAI alone, unless the table names it."""
    variable = keys.api_key_env
    if not variable:
        if not keys.model or keys.base_url != OPENAI_URL:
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


def credential_headers(keys: EndpointSettings) -> dict[str, str]:
    """Return the headers that were given for this endpoint, with their names in lower case.

    The variables of OpenAI's client were set for the endpoint that this client would ask. What
    the table itself gives comes before them.
    """
    headers: dict[str, str] = {}
    if key := api_key(keys):
        headers["authorization"] = f"Bearer {key}"
    is_the_environments = _is_same_endpoint(keys.base_url, _environment_url())
    if is_the_environments or keys.base_url == OPENAI_URL:
        for name, variable in _ACCOUNT_HEADERS.items():
            if value := os.environ.get(variable, "").strip():
                headers[name] = value
    if is_the_environments:
        headers |= _custom_headers()
    if keys.api_key_env:
        headers["authorization"] = f"Bearer {key}"
    address = urlsplit(keys.base_url)
    if address.username or address.password:
        login = unquote(f"{address.username or ''}:{address.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers


def hide_credentials(message: str, url: str, headers: dict[str, str]) -> str:
    """Return an endpoint's message without the credentials that it was sent, and may quote."""
    address = urlsplit(url)
    in_query = (each.partition("=")[2] for each in address.query.split("&"))
    # A short value of another header, such as "1" or "eu", is no secret and is part of many words.
    others = (each for each in (*headers.values(), *map(unquote, in_query)) if len(each) >= 8)
    key = headers.get("authorization", "").rpartition(" ")[2]
    for secret in filter(None, (key, unquote(address.password or ""), *others)):
        message = message.replace(secret, "[key]")
    return message


def provider_key_variable(host_and_port: str) -> str | None:
    """Return the variable with the key of a well-known provider, if this is one's address.

    Raises `InputError` where the variable holds the key of a gateway instead.
    """
    if host_and_port not in _PROVIDERS:
        return None
    variable, url_variable = _PROVIDERS[host_and_port]
    url = os.environ.get(url_variable, "").strip()
    if url and variable in os.environ and origin(url) != origin(f"https://{host_and_port}"):
        raise InputError(
            f"{url_variable} names another endpoint than {host_and_port}, so {variable} is not "
            "passed on; list the variables that the entry needs in env"
        )
    return variable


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
