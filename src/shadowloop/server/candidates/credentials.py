"""Which of the environment's credentials are sent to which endpoint, and in which header."""

import base64
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Api
from shadowloop.records.tables import origin
from shadowloop.server.config.candidates import EndpointSettings
from shadowloop.server.config.providers import (
    BEDROCK,
    OPENAI,
    Provider,
    bedrock_region,
    provider_at,
)

KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")

_KEY_HEADER_BY_API: dict[Api, str] = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
_ACCOUNT_HEADERS = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def api_key(settings: EndpointSettings) -> str | None:
    """Return a table's key. A provider's variable goes to it alone, unless the table names it."""
    if settings.api_key_env:
        return _read_variable(settings.api_key_env, "api_key_env")
    provider = provider_at(settings.base_url) if settings.model else None
    if provider is None or settings.headers.keys() & set(KEY_HEADERS):
        return None
    variables = provider.key_variables
    variable = next((name for name in variables if os.environ.get(name, "").strip()), None)
    if provider is BEDROCK and variable is None:
        return None  # Its requests are signed instead.
    if provider_at(_environment_url(provider)) is not provider:
        raise InputError(
            f"{provider.url_variable} names another endpoint than {provider.name}'s, and is not "
            "followed; give that as base_url, with api_key_env, or give "
            f'api_key_env = "{variable or variables[-1]}" to ask {provider.name}'
        )
    return _read_variable(variable or variables[-1], "api_key_env")


def credential_headers(settings: EndpointSettings, api: Api = "chat") -> dict[str, str]:
    """Return the headers that were given for this endpoint, with their names in lower case.

    The variables of OpenAI's client were set for the endpoint that this client would ask. What
    the table itself gives comes before them.
    """
    address = urlsplit(settings.base_url)
    key_headers = (
        _key_headers(key, api, address.hostname or "") if (key := api_key(settings)) else {}
    )
    headers = dict(key_headers)
    is_default_endpoint = _is_same_endpoint(settings.base_url, _environment_url(OPENAI))
    if is_default_endpoint or settings.base_url == OPENAI.url:
        for name, variable in _ACCOUNT_HEADERS.items():
            if value := os.environ.get(variable, "").strip():
                headers[name] = value
    if is_default_endpoint:
        headers |= _custom_headers()
    if settings.api_key_env:
        headers |= key_headers
    if address.username or address.password:
        login = unquote(f"{address.username or ''}:{address.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers | _with_variables(settings.headers, "headers")


def query_of(settings: EndpointSettings) -> list[tuple[str, str]]:
    """Return the query that goes with every request: that of `base_url`, then `query`."""
    given = _with_variables(settings.query, "query")
    in_address = parse_qsl(urlsplit(settings.base_url).query, keep_blank_values=True)
    return [*(pair for pair in in_address if pair[0] not in given), *given.items()]


def secrets_of(settings: EndpointSettings, headers: Mapping[str, str]) -> list[str]:
    """Return the values that an endpoint is sent, and that must not be stored if it quotes them."""
    keys = [headers.get(name, "").rpartition(" ")[2] for name in KEY_HEADERS]
    keys.append(unquote(urlsplit(settings.base_url).password or ""))
    templates = (*settings.headers.values(), *settings.query.values())
    keys += [os.environ[name].strip() for text in templates for name in _VARIABLE.findall(text)]
    # A short value of another header, such as "1" or "eu", is no secret and is part of many words.
    others = (*headers.values(), *(value for _, value in query_of(settings)))
    return [*filter(None, keys), *(value for value in others if len(value) >= 8)]


def hide_secrets(message: str, secrets: list[str]) -> str:
    """Return an endpoint's message without these values."""
    for secret in secrets:
        message = message.replace(secret, "[key]")
    return message


class AwsSigner:
    """Signs requests to Bedrock with the credentials that AWS's own clients would find.

    The constructor raises `InputError` if botocore, the region or the credentials are missing.
    """

    def __init__(self, url: str) -> None:
        session = _aws_session()
        self._region = aws_region(url)
        try:
            self._credentials = session.get_credentials()
        except Exception as error:  # noqa: BLE001 (botocore has many kinds)
            raise InputError(f"the AWS credentials cannot be read: {error}") from None
        if self._credentials is None:
            raise InputError(
                "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                f"AWS_SECRET_ACCESS_KEY, or give a Bedrock API key in {BEDROCK.key_variables[0]}"
            )

    def sign(self, url: str, content: bytes) -> dict[str, str]:
        """Return the headers that sign a POST. It may wait for credentials to be renewed."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("POST", url, {"content-type": "application/json"}, content)
        credentials = self._credentials.get_frozen_credentials()
        SigV4Auth(credentials, "bedrock", self._region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


def needs_signature(settings: EndpointSettings, headers: Mapping[str, str]) -> bool:
    """Return whether requests are signed: at Bedrock, or at a gateway for it, given no key."""
    if headers.keys() & set(KEY_HEADERS):
        return False
    has_aws_login = any(map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_PROFILE")))
    return provider_at(settings.base_url) is BEDROCK or (
        settings.api == "bedrock" and has_aws_login
    )


def aws_region(url: str) -> str:
    """Return the region in an address, or else that of the environment or the AWS profile."""
    region = (
        bedrock_region(url) or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    )
    region = region or _aws_session().get_config_variable("region")
    if region is None and provider_at(url) is not BEDROCK:
        return "us-east-1"
    if not re.fullmatch(r"[a-z0-9-]+", region or ""):
        raise InputError("Bedrock needs a region; set AWS_REGION, or give a region's base_url")
    return str(region)


def _aws_session() -> Any:
    try:
        import botocore.session
    except ImportError:
        raise InputError(
            "to sign requests to Bedrock, install shadowloop[bedrock]; or set "
            f"{BEDROCK.key_variables[0]} and AWS_REGION"
        ) from None
    return botocore.session.Session()


def _key_headers(key: str, api: Api, host: str) -> dict[str, str]:
    # An OAuth token of Google's or Microsoft's goes where other tokens go.
    if api in _KEY_HEADER_BY_API and not key.startswith(("ya29.", "eyJ")):
        return {_KEY_HEADER_BY_API[api]: key}
    is_azure_key = host.endswith(".azure.com") and not key.startswith("eyJ")
    return {"authorization": f"Bearer {key}"} | ({"api-key": key} if is_azure_key else {})


def _read_variable(variable: str, setting: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and not re.fullmatch(r"[A-Z_][A-Z0-9_]*|\w{1,20}", variable):
        # It is not quoted, since it may be the key itself.
        raise InputError(f"{setting} names no variable that is set; give a name, not the key")
    if not key:
        raise InputError(
            f"the environment variable {variable} is not set; set it, or name another in {setting}"
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the environment variable {variable} does not hold an API key")
    return key


def _with_variables(table: Mapping[str, str], setting: str) -> dict[str, str]:
    """Return a table with each `${NAME}` replaced by that environment variable."""
    return {
        name: _VARIABLE.sub(lambda found: _read_variable(found[1], setting), value)
        for name, value in table.items()
    }


def _environment_url(provider: Provider) -> str:
    return os.environ.get(provider.url_variable, "").strip() or provider.url


def _is_same_endpoint(one: str, other: str) -> bool:
    """The path counts too, because one gateway can lead to several providers."""
    if origin(one) is None or origin(one) != origin(other):
        return False
    return urlsplit(one).path.rstrip("/") == urlsplit(other).path.rstrip("/")


def _custom_headers() -> dict[str, str]:
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    return {name.strip().lower(): value.strip() for name, value in pairs}
