"""Single calls to a model's endpoint, in any API."""

import asyncio
import os
import ssl
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from urllib.parse import urlencode, urlsplit

import httpx2
import orjson

from shadowloop.formats.apis import CODECS
from shadowloop.formats.chat import ALLOWED_PARAMETERS
from shadowloop.formats.requests import EARLIER_REASONING, ApiRequest
from shadowloop.formats.usage import usd_in_headers, with_stated_usd
from shadowloop.formats.values import fields, json_text, parse_json, retry_after_s, valid_text
from shadowloop.records.errors import InputError
from shadowloop.records.messages import UNFINISHED, Api, Reply, ToolRequest
from shadowloop.records.tables import origin
from shadowloop.server.candidates import provider_errors as errors
from shadowloop.server.candidates.credentials import (
    KEY_HEADERS,
    AwsSigner,
    aws_region,
    credential_headers,
    hide_secrets,
    needs_signature,
    query_of,
    secrets_of,
)
from shadowloop.server.candidates.questions import Adjustments, ModelQuestion, api_request
from shadowloop.server.candidates.retries import ProviderFailure
from shadowloop.server.config.candidates import EndpointSettings
from shadowloop.server.config.providers import BEDROCK, apis_to_try, provider_at

_UNCLEAR_STATUSES = (403, 408, 409, 424)
_NO_ROUTE_STATUSES = (404, 405, 501)
_REFUSAL_STATUSES = (400, 401, 403, 422, *_NO_ROUTE_STATUSES)
_MAX_REDIRECTS = 5
_PLAIN_HEADERS = {
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": "shadowloop",
}
_LIMIT_NAMES = frozenset({"max_tokens", "max_completion_tokens"})
_DROPPABLE = ALLOWED_PARAMETERS | {"store", "reasoning", "max_output_tokens"}


@dataclass(frozen=True, slots=True)
class EndpointAttempt:
    """One call, which has either a `reply` or an `error`."""

    started_ns: int
    ended_ns: int
    reply: Reply | None
    error: str | None
    status: int | None = None
    """The HTTP status of an error that had one."""
    is_billed: bool = False
    """Whether the call may be billed although it gave no reply."""
    api: Api | None = None
    left_out: tuple[str, ...] = ()
    """The names of what the prompt had and the request lacked."""


class _CallFailed(Exception):
    """A call gave no usable reply."""

    def __init__(
        self,
        failure: ProviderFailure,
        *,
        status: int | None = None,
        is_billed: bool = False,
        body: object = None,
    ) -> None:
        self.failure, self.status, self.is_billed, self.body = failure, status, is_billed, body


class ModelEndpoint:
    """A client that makes single calls to one endpoint.

    A request that is refused for its form, such as its API, is sent again in another. Nothing else
    is retried, and a step's time is that of the last call alone.

    It does not send through the providers' clients. They fill headers from the environment wherever
    they are pointed, and so would hand one endpoint's credentials to another.

    The constructor raises `InputError` if a credential or the trusted certificates are missing.
    """

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings = settings
        url = settings.base_url
        if url == BEDROCK.url:
            url = f"https://bedrock-runtime.{aws_region(url)}.amazonaws.com"
        address = urlsplit(url)
        self.host = address.netloc.rpartition("@")[2]
        self._address = address._replace(netloc=self.host, query="", fragment="")
        self.url = self._address.geturl()
        """The address without its credentials and query."""
        self._query = urlencode(query_of(settings))
        self._headers = {api: credential_headers(settings, api) for api in CODECS}
        self._secrets = secrets_of(settings, self._headers["chat"])
        self._signer = AwsSigner(url) if needs_signature(settings, self._headers["chat"]) else None
        self._certificates = _certificates(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))
        self._origins = {origin(url)}
        if address.scheme == "http" and address.port in (None, 80):
            self._origins.add(("https", address.hostname, 443))
        self._adjustments: dict[str, Adjustments] = defaultdict(Adjustments)
        self._answered: set[tuple[str, Api]] = set()

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
        return httpx2.AsyncClient(timeout=None, limits=limits, verify=self._certificates)

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    async def send(self, question: ModelQuestion) -> tuple[EndpointAttempt, ProviderFailure | None]:
        """Make one call, and return it with the reason why it failed, if it did."""
        settings, model = self._settings, question.model
        apis = (
            (settings.api,) if settings.api else apis_to_try(self.url, question.prompt.api, model)
        )
        adjustments: Adjustments | None = self._adjustments[model]
        refusals: list[tuple[EndpointAttempt, ProviderFailure]] = []
        while adjustments is not None:
            usable = [api for api in apis if api not in adjustments.missing_apis] or [apis[-1]]
            request = api_request(question, usable[0], settings, adjustments)
            started_ns = time.time_ns()
            try:
                reply = await self._post(request, model)
            except _CallFailed as error:
                details = error.failure.reason, error.status, error.is_billed, request.api
                attempt = EndpointAttempt(started_ns, time.time_ns(), None, *details)
                refusals.append((attempt, error.failure))
                adjustments = self._adjusted(adjustments, question, request, error, usable[1:])
                continue
            # A signature is refused for one conversation's sake, such as a mask in its history.
            lasting = adjustments.refused - {EARLIER_REASONING}
            self._adjustments[model] = replace(adjustments, refused=lasting)
            self._answered.add((model, request.api))
            attempt = EndpointAttempt(started_ns, time.time_ns(), reply, None)
            return replace(attempt, api=request.api, left_out=request.left_out), None
        # That an endpoint lacks the next API says less than why it refused the one that it has.
        telling = (
            found for found in reversed(refusals) if found[0].status not in _NO_ROUTE_STATUSES
        )
        return next(
            telling, next((found for found in refusals if found[0].api == "chat"), refusals[0])
        )

    def _adjusted(
        self,
        adjustments: Adjustments,
        question: ModelQuestion,
        request: ApiRequest,
        error: _CallFailed,
        other_apis: list[Api],
    ) -> Adjustments | None:
        """Return how to send a refused request again, or None if no other form would help."""
        without_api = replace(adjustments, missing_apis=adjustments.missing_apis | {request.api})
        can_switch = request.api == "chat" and "responses" in other_apis
        if error.status in (400, 404) and can_switch and errors.asks_for_responses(error.body):
            return replace(without_api, needs_responses=True)
        is_in_blocks = request.api in ("anthropic", "bedrock", "gemini")
        if error.status in (400, 403, 422) and (is_in_blocks or "claude" in question.model):
            is_translated = is_in_blocks and request.api != question.prompt.api
            features = errors.refused_features(error.body, is_translated=is_translated)
            if features := features - adjustments.refused - self._settings.parameters.keys():
                return replace(adjustments, refused=adjustments.refused | features)
        if error.status in (400, 422):
            limit = errors.refused_parameter(error.body, request.body.keys() & _LIMIT_NAMES)
            can_rename = request.api == "chat" and adjustments.limit_name is None
            if limit and can_rename and errors.is_unknown_field(error.body):
                return replace(adjustments, limit_name=next(iter(_LIMIT_NAMES - {limit})))
            sent = question.prompt.extras.keys() - set(request.left_out) - adjustments.refused
            if refused := {name for name in sent if errors.mentions(error.body, name)}:
                return replace(adjustments, refused=adjustments.refused | refused)
        if (
            not other_apis
            or provider_at(self.url)
            or (question.model, request.api) in self._answered
        ):
            return None
        has_no_route = error.status in _NO_ROUTE_STATUSES and errors.is_missing_route(error.body)
        # A gateway may have the reference's API for some of its models alone.
        is_refusal = error.status in _REFUSAL_STATUSES or "choices" in fields(error.body)
        return without_api if has_no_route or (is_refusal and "chat" in other_apis) else None

    async def _post(self, request: ApiRequest, model: str) -> Reply:
        timeout_s, codec = self._settings.timeout_s, CODECS[request.api]
        try:
            async with asyncio.timeout(timeout_s):
                answer = await self._exchange(request, model)
        except (TimeoutError, httpx2.TimeoutException):
            raise _unclear_failure(f"no answer within {timeout_s:g} s", is_billed=True) from None
        except httpx2.HTTPError as error:
            was_sent = isinstance(
                error, httpx2.ReadError | httpx2.RemoteProtocolError | httpx2.DecodingError
            )
            raise _unclear_failure(f"the connection to {self.host} failed", was_sent) from None
        if not answer.is_success:
            body = answer.text if (parsed := parse_json(answer.text)) is None else parsed
            raise self._status_failure(request, answer.status_code, answer.headers, body)

        try:
            response = fields(orjson.loads(answer.content))
        except orjson.JSONDecodeError:
            raise _unclear_failure("the answer is not JSON", is_billed=True) from None
        reply, cause = codec.parse_response(response), errors.embedded_error(response)
        if not codec.is_response(response) or reply.message is None:
            reason = f"the answer holds no message: {self._message(cause)}"
            raise _unclear_failure(reason, reply.usage is not None or not cause, response)
        if cause or reply.finish_reason == UNFINISHED:
            raise _unclear_failure(f"the answer broke off: {self._message(cause)}", is_billed=True)
        if names := request.tool_names:
            parts = (
                replace(part, name=names.get(part.name, part.name))
                if isinstance(part, ToolRequest)
                else part
                for part in reply.message.parts
            )
            reply = replace(reply, message=replace(reply.message, parts=tuple(parts)))
        if reply.usage is None or reply.usage.stated_usd is None:
            reply = replace(
                reply, usage=with_stated_usd(reply.usage, usd_in_headers(answer.headers))
            )
        # Bedrock's answer names no model, but its path does.
        return replace(reply, model=model) if request.api == "bedrock" else reply

    async def _exchange(self, request: ApiRequest, model: str) -> httpx2.Response:
        """Send the request, and follow redirects within the endpoint's own host."""
        path = CODECS[request.api].path(model, self._address.path.rstrip("/"))
        url = self._address._replace(path=path, query=self._query).geturl()
        content = valid_text(json_text(request.body)).encode()
        headers = {**_PLAIN_HEADERS, **request.headers, **self._headers[request.api]}
        if self._signer:
            try:
                headers |= await asyncio.to_thread(self._signer.sign, url, content)
            except Exception as error:  # noqa: BLE001 (botocore has many kinds)
                reason = f"the AWS credentials could not be renewed: {self._message(str(error))}"
                raise _CallFailed(ProviderFailure("account", reason)) from None
        elif request.api in ("chat", "responses") and not headers.keys() & set(KEY_HEADERS):
            headers["authorization"] = "Bearer none"  # Some local servers want any key at all.
        answer = await self._client.post(url, content=content, headers=headers)
        for _ in range(_MAX_REDIRECTS):
            if (redirected := answer.next_request) is None:
                break
            if origin(str(redirected.url)) not in self._origins:
                reason = (
                    f"{self.host} redirects to another address, at {redirected.url.host}, which is "
                    "not followed; if you trust it, give it as base_url"
                )
                raise _CallFailed(ProviderFailure("account", reason))
            answer = await self._client.send(redirected)
        return answer

    def _status_failure(
        self, request: ApiRequest, status: int, headers: Mapping[str, str], error: object
    ) -> _CallFailed:
        reason = f"HTTP {status}: {self._message(error)}"
        droppable = _DROPPABLE & request.body.keys() - self._settings.parameters.keys()
        if status in (400, 422) and (name := errors.refused_parameter(error, droppable)):
            reason += f' To ask without it, add "{name}" to drop_parameters.'
        has_key = self._signer or self._headers[request.api].keys() & set(KEY_HEADERS)
        if status in (401, 403) and not has_key:
            reason += " (no key was sent: name its variable in api_key_env)"
        wait_s = max(retry_after_s(headers, time.time()), errors.retry_delay_s(error))
        # Once the key has worked, a 403 may as well be a gateway's refusal of this one request.
        is_forbidden = status == 403 and not self._answered
        if status in (401, 402) or is_forbidden or errors.is_about_the_account(error):
            failure = ProviderFailure("account", reason)
        elif status == 429 and not errors.is_too_large(error):
            failure = ProviderFailure("rate_limit", reason, wait_s)
        elif status in _UNCLEAR_STATUSES or status >= 500:
            failure = ProviderFailure("unclear", reason, wait_s)
        else:
            failure = ProviderFailure("request", reason)
        return _CallFailed(failure, status=status, body=error)

    def _message(self, error: object) -> str:
        message = hide_secrets(errors.error_text(error) or "no reason given", self._secrets)
        return " ".join(valid_text(message).split())[:300]


@cache
def _certificates(*variables: str | None) -> ssl.SSLContext:
    """Return the trusted certificates, which httpx2 chooses by these variables' values.

    Loading them holds up every call in flight, and would count in their latency.
    """
    try:
        return httpx2.create_ssl_context()
    except OSError as error:
        raise InputError(
            f"the trusted certificates cannot be read ({error}); check SSL_CERT_FILE"
        ) from None


def _unclear_failure(reason: str, is_billed: bool = False, body: object = None) -> _CallFailed:
    return _CallFailed(ProviderFailure("unclear", reason), is_billed=is_billed, body=body)
