"""Single calls to an OpenAI-compatible endpoint, and the meaning of its errors."""

import asyncio
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson

from shadowloop.formats import chat, responses
from shadowloop.formats.chat import ALLOWED_PARAMETERS
from shadowloop.formats.values import fields, items, retry_after_s, text
from shadowloop.records.messages import UNFINISHED, Reply
from shadowloop.records.tables import origin
from shadowloop.server.candidates.credentials import (
    credential_headers,
    hide_credentials,
    without_password,
)
from shadowloop.server.candidates.retries import ProviderFailure
from shadowloop.server.config.candidates import EndpointSettings

_MAX_ERROR_DEPTH = 6
_ACCOUNT_ERROR = re.compile(
    r"API key (?:not valid|expired)|valid API key|credit balance is too low"
)
_DURATION = re.compile(r"(?:(\d{1,3})h)?(?:(\d{1,3})m(?!s))?(?:(\d{1,9}(?:\.\d+)?) ?(ms|s))?")
_RETRY_ADVICE = re.compile(r"(?:retry|try again) (?:in|after) (?=\d)", re.IGNORECASE)

_UNCLEAR_STATUSES = (403, 408, 409)
_PLAIN_HEADERS = {"accept": "application/json", "user-agent": "shadowloop"}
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


class _CallFailed(Exception):
    """A call gave no usable reply."""

    def __init__(
        self, failure: ProviderFailure, *, status: int | None = None, is_billed: bool = False
    ) -> None:
        self.failure, self.status, self.is_billed = failure, status, is_billed


class _Redirected(Exception):
    """The endpoint pointed to another host, which is named in the message."""


class ModelEndpoint:
    """A client that makes single calls to one endpoint.

    It never retries, so a step's time is that of one attempt.
    """

    def __init__(self, settings: EndpointSettings) -> None:
        import openai  # Imported late, since it takes a quarter of the start-up time of `serve`.

        self._settings = settings
        self._credentials = credential_headers(settings)
        self._has_answered = False
        url = without_password(settings.base_url)
        self.host = urlsplit(url).netloc
        self._origins = {origin(url)}
        if urlsplit(url).scheme == "http" and urlsplit(url).port in (None, 80):
            self._origins.add(("https", urlsplit(url).hostname, 443))
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key="none",
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(event_hooks={"request": [self._authorize]}),
        )

    async def _authorize(self, request: Any) -> None:
        """Replace the headers of a request that is about to be sent, also after a redirect.

        The client fills them from the environment wherever it is pointed, and each of its releases
        reads more variables. So none of its headers is kept.
        """
        if origin(str(request.url)) not in self._origins:
            raise _Redirected(request.url.host)
        length = request.headers.get("content-length")
        request.headers.clear()
        request.headers.update({"host": request.url.netloc.decode(), **_PLAIN_HEADERS})
        if length is not None:
            request.headers.update({"content-length": length, "content-type": "application/json"})
        request.headers.update({"authorization": "Bearer none", **self._credentials})

    async def close(self) -> None:
        await self._client.close()

    async def send(self, body: dict[str, Any]) -> tuple[EndpointAttempt, ProviderFailure | None]:
        """Make one call, and return it with the reason why it failed, if it did."""
        started_ns = time.time_ns()
        try:
            reply = await self._post(body)
        except _CallFailed as error:
            details = error.failure.reason, error.status, error.is_billed
            return EndpointAttempt(started_ns, time.time_ns(), None, *details), error.failure
        self._has_answered = True
        return EndpointAttempt(started_ns, time.time_ns(), reply, None), None

    async def _post(self, body: dict[str, Any]) -> Reply:
        import openai

        timeout_s = self._settings.timeout_s
        is_chat = self._settings.api == "chat"
        path = "/chat/completions" if is_chat else "/responses"
        try:
            async with asyncio.timeout(timeout_s):
                content = await self._client.post(path, body=body, cast_to=bytes)
        except (TimeoutError, openai.APITimeoutError):
            raise _unclear_failure(f"no answer within {timeout_s:g} s", is_billed=True) from None
        except openai.APIStatusError as error:
            raise self._status_failure(
                body, error.status_code, error.response.headers, error.body
            ) from None
        except (openai.APIError, _Redirected) as error:
            raise self._connection_failure(error.__cause__ or error) from None

        try:
            response = fields(orjson.loads(content))
        except orjson.JSONDecodeError:
            raise _unclear_failure("the answer is not JSON", is_billed=True) from None
        reply = chat.parse_reply(response) if is_chat else responses.parse_response(response)
        is_answer = ("choices" if is_chat else "output") in response
        cause = _embedded_error(response)
        if not is_answer or reply.message is None:
            reason = f"the answer holds no message: {self._message(cause)}"
            raise _unclear_failure(reason, is_billed=reply.usage is not None or not cause)
        if cause or reply.finish_reason == UNFINISHED:
            raise _unclear_failure(f"the answer broke off: {self._message(cause)}", is_billed=True)
        return reply

    def _connection_failure(self, cause: BaseException) -> _CallFailed:
        if isinstance(cause, _Redirected):
            reason = (
                f"{self.host} redirects to another address, at {cause}, which is not followed; "
                "if you trust it, give it as base_url"
            )
            return _CallFailed(ProviderFailure("account", reason))
        # By name, because the client's HTTP library differs between its releases.
        was_sent = type(cause).__name__ in ("ReadError", "RemoteProtocolError", "DecodingError")
        return _unclear_failure(f"the connection to {self.host} failed", is_billed=was_sent)

    def _status_failure(
        self, body: Mapping[str, Any], status: int, headers: Mapping[str, str], error: object
    ) -> _CallFailed:
        reason = f"HTTP {status}: {self._message(error)}"
        droppable = _DROPPABLE & body.keys() - self._settings.parameters.keys()
        if status in (400, 422) and (name := refused_parameter(error, droppable)):
            reason += f' To ask without it, add "{name}" to drop_parameters.'
        if status in (401, 403) and "authorization" not in self._credentials:
            reason += " (no key was sent: name its variable in api_key_env)"
        wait_s = max(retry_after_s(headers, time.time()), retry_delay_s(error))
        # Once the key has worked, a 403 may as well be a gateway's refusal of this one request.
        is_forbidden = status == 403 and not self._has_answered
        if status in (401, 402) or is_forbidden or is_about_the_account(error):
            failure = ProviderFailure("account", reason)
        elif status == 429 and not is_too_large(error):
            failure = ProviderFailure("rate_limit", reason, wait_s)
        elif status in _UNCLEAR_STATUSES or status >= 500:
            failure = ProviderFailure("unclear", reason, wait_s)
        else:
            failure = ProviderFailure("request", reason)
        return _CallFailed(failure, status=status)

    def _message(self, error: object) -> str:
        message = error_text(error) or "no reason given"
        message = hide_credentials(message, self._settings.base_url, self._credentials)
        return " ".join(message.encode(errors="replace").decode().split())[:300]


def minimal_request(body: dict[str, Any]) -> dict[str, Any]:
    """Return a request that any working server of this body's model and API can answer."""
    kept = {name: body[name] for name in ("model", "store") if name in body}
    return kept | {
        "input" if "input" in body else "messages": [{"role": "user", "content": "Say OK."}]
    }


def error_text(error: object) -> str:
    """Return the message in an error's body, or "" if it has none.

    Gemini wraps the error in a list. Mistral and vLLM give pydantic's validation errors, whose
    `input` is left out.
    """
    location = ""
    for _ in range(_MAX_ERROR_DEPTH):
        if isinstance(error, str):
            return f"{error} ('{location}')" if location else error
        error_fields = fields(error)
        location = next(map(str, reversed(items(error_fields.get("loc")))), location)
        inner = [error_fields.get(key) for key in ("message", "msg", "error", "detail")]
        error = next(filter(None, [*inner, *items(error)]), None)
    return ""


def refused_parameter(error: object, sent: Collection[str]) -> str | None:
    """Return the parameter among `sent` that the error is about, if there is one."""
    named = (text(fields(error).get("param")) or "").partition(".")[0]
    quoted = re.findall(r"""['"`](\w+)[.'"`]""", error_text(error))
    return next((name for name in (named, *quoted) if name in sent), None)


def is_about_the_account(error: object) -> bool:
    """Return whether it tells of a wrong key or no credit, which can come as a 400 or a 429."""
    if "insufficient_quota" in (fields(error).get("type"), fields(error).get("code")):
        return True
    return _ACCOUNT_ERROR.search(error_text(error)) is not None


def is_too_large(error: object) -> bool:
    """Return whether a 429 is for one request that is larger than a whole minute's allowance."""
    return error_text(error).startswith("Request too large")


def retry_delay_s(error: object) -> float:
    """Return the wait that the body asks for, in Gemini's `retryDelay` or in words, or else 0."""
    outer = fields(next(iter(items(error)), error))
    details = items((fields(outer.get("error")) or outer).get("details"))
    durations = [text(fields(detail).get("retryDelay")) for detail in details]
    durations += _RETRY_ADVICE.split(error_text(error))[1:]
    found = _DURATION.match(next(filter(None, durations), ""))
    hours, minutes, rest, unit = found.groups("0") if found else "0000"
    return 3600 * int(hours) + 60 * int(minutes) + float(rest) / (1000 if unit == "ms" else 1)


def _embedded_error(response: Mapping[str, Any]) -> object:
    """Return the error in a 200 response, which a gateway sends before its provider fails."""
    choice = fields(next(iter(items(response.get("choices"))), None))
    return response.get("error") or choice.get("error")


def _unclear_failure(reason: str, *, is_billed: bool = False) -> _CallFailed:
    return _CallFailed(ProviderFailure("unclear", reason), is_billed=is_billed)
