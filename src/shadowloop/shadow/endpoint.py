"""An OpenAI-compatible endpoint."""

import asyncio
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import orjson

from shadowloop.records.config_table import OPENAI_URL
from shadowloop.records.endpoints import EndpointKeys
from shadowloop.records.errors import InputError
from shadowloop.records.formats import chat, responses
from shadowloop.records.formats.parameters import ALLOWED
from shadowloop.records.formats.retry_after import retry_after_s
from shadowloop.records.formats.values import fields
from shadowloop.records.messages import UNFINISHED, Reply
from shadowloop.shadow.api_errors import (
    error_text,
    error_within,
    is_about_the_account,
    is_too_large,
    refused_parameter,
    retry_delay_s,
)
from shadowloop.shadow.retries import Trouble

_UNCLEAR_STATUSES = (403, 408, 409)
_DROPPABLE = ALLOWED | {"store", "reasoning", "max_output_tokens"}


@dataclass(frozen=True, slots=True)
class Attempt:
    """One call, which has either a `reply` or an `error`."""

    started_ns: int
    ended_ns: int
    reply: Reply | None
    error: str | None
    status: int | None = None
    """The HTTP status of an error that had one."""
    is_billed: bool = False
    """Whether the call may be billed although it gave no reply."""


class _Failure(Exception):
    def __init__(
        self, trouble: Trouble, *, status: int | None = None, is_billed: bool = False
    ) -> None:
        self.trouble, self.status, self.is_billed = trouble, status, is_billed


def _unclear(reason: str, *, is_billed: bool = False) -> _Failure:
    return _Failure(Trouble("unclear", reason), is_billed=is_billed)


def minimal_request(body: dict[str, Any]) -> dict[str, Any]:
    """Return a request that any working server of this body's model and API can answer."""
    kept = {name: body[name] for name in ("model", "store") if name in body}
    return kept | {
        "input" if "input" in body else "messages": [{"role": "user", "content": "Say OK."}]
    }


def api_key(keys: EndpointKeys) -> str | None:
    """`OPENAI_API_KEY` goes to OpenAI alone, unless the table names it."""
    variable = keys.api_key_env
    if not variable:
        if not keys.model or keys.base_url != OPENAI_URL:
            return None
        _refuse_another_providers_key()
        variable = "OPENAI_API_KEY"
    key = os.environ.get(variable, "").strip()
    if not key:
        raise InputError(
            f"the environment variable {variable} is not set; set it, "
            "or name another in api_key_env"
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"the environment variable {variable} does not hold an API key")
    return key


def _refuse_another_providers_key() -> None:
    """OpenAI's clients follow this variable, so whoever set it expects nothing to go to OpenAI."""
    if os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/") not in ("", OPENAI_URL):
        raise InputError(
            "OPENAI_BASE_URL names another endpoint than OpenAI's, and is not followed; give that "
            'as base_url, with api_key_env, or give api_key_env = "OPENAI_API_KEY" to ask OpenAI'
        )


class Endpoint:
    """Makes single calls. The client never retries, so a step's time is that of one attempt."""

    def __init__(self, keys: EndpointKeys) -> None:
        import openai  # a quarter of the time that `serve` takes to start

        self._keys = keys
        self._key = api_key(keys)
        self._has_answered = False
        self.host = urlsplit(keys.base_url).netloc.rpartition("@")[2]
        self._client = openai.AsyncOpenAI(
            base_url=keys.base_url, api_key=self._key or "none", max_retries=0, timeout=None
        )
        if keys.base_url != OPENAI_URL:
            self._client.organization = self._client.project = None

    async def close(self) -> None:
        await self._client.close()

    async def send(self, body: dict[str, Any]) -> tuple[Attempt, Trouble | None]:
        started_ns = time.time_ns()
        try:
            reply = await self._post(body)
        except _Failure as failure:
            details = failure.trouble.reason, failure.status, failure.is_billed
            return Attempt(started_ns, time.time_ns(), None, *details), failure.trouble
        self._has_answered = True
        return Attempt(started_ns, time.time_ns(), reply, None), None

    async def _post(self, body: dict[str, Any]) -> Reply:
        import openai

        timeout_s = self._keys.timeout_s
        is_chat = self._keys.api == "chat"
        path = "/chat/completions" if is_chat else "/responses"
        try:
            async with asyncio.timeout(timeout_s):
                content = await self._client.post(path, body=body, cast_to=bytes)
        except (TimeoutError, openai.APITimeoutError):
            raise _unclear(f"no answer within {timeout_s:g} s", is_billed=True) from None
        except openai.APIStatusError as error:
            raise self._refusal(
                body, error.status_code, error.response.headers, error.body
            ) from None
        except openai.APIError:
            raise _unclear(f"the connection to {self.host} failed") from None

        try:
            response = fields(orjson.loads(content))
        except orjson.JSONDecodeError:
            raise _unclear("the answer is not JSON") from None
        reply = chat.read_reply(response) if is_chat else responses.read_response(response)
        is_answer = ("choices" if is_chat else "output") in response
        cause = error_within(response)
        if not is_answer or reply.message is None:
            raise _unclear(f"the answer holds no message: {self._message(cause)}")
        if cause or reply.finish_reason == UNFINISHED:
            raise _unclear(f"the answer broke off: {self._message(cause)}", is_billed=True)
        return reply

    def _refusal(
        self, body: Mapping[str, Any], status: int, headers: Mapping[str, str], error: object
    ) -> _Failure:
        reason = f"HTTP {status}: {self._message(error)}"
        droppable = _DROPPABLE & body.keys() - self._keys.parameters.keys()
        if status in (400, 422) and (name := refused_parameter(error, droppable)):
            reason += f' To ask without it, add "{name}" to drop_parameters.'
        if status in (401, 403) and not self._key:
            reason += " (no key was sent: name its variable in api_key_env)"
        wait_s = max(retry_after_s(headers, time.time()), retry_delay_s(error))
        # Once the key has worked, a 403 may as well be a gateway's refusal of this one request.
        is_forbidden = status == 403 and not self._has_answered
        if status in (401, 402) or is_forbidden or is_about_the_account(error):
            trouble = Trouble("account", reason)
        elif status == 429 and not is_too_large(error):
            trouble = Trouble("rate_limit", reason, wait_s)
        elif status in _UNCLEAR_STATUSES or status >= 500:
            trouble = Trouble("unclear", reason, wait_s)
        else:
            trouble = Trouble("request", reason)
        return _Failure(trouble, status=status)

    def _message(self, error: object) -> str:
        message = error_text(error) or "no reason given"
        if self._key:
            message = message.replace(self._key, "[key]")
        return " ".join(message.encode(errors="replace").decode().split())[:300]
