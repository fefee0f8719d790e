"""An OpenAI-compatible endpoint."""

import asyncio
import os
import random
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
    is_out_of_credit,
    refused_parameter,
)

_RETRIED_STATUSES = (408, 409, 429)
_DROPPABLE = ALLOWED | {"store", "reasoning", "max_output_tokens"}
_FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 60.0


@dataclass(frozen=True, slots=True)
class Attempt:
    """The last attempt at a question. `unanswered` counts those that may be billed all the same."""

    started_ns: int
    ended_ns: int
    reply: Reply | None
    error: str | None
    unanswered: int


class _Failure(Exception):
    def __init__(
        self, reason: str, *, retry: bool, wait_s: float = 0.0, billed: bool = False
    ) -> None:
        super().__init__(reason)
        self.retry, self.wait_s, self.billed = retry, wait_s, billed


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
    """Retries are made here, not by the client, so that a step's time is that of one attempt."""

    def __init__(self, keys: EndpointKeys) -> None:
        import openai  # a quarter of the time that `serve` takes to start

        self._keys = keys
        self._key = api_key(keys)
        self._client = openai.AsyncOpenAI(
            base_url=keys.base_url, api_key=self._key or "none", max_retries=0, timeout=None
        )
        if keys.base_url != OPENAI_URL:
            self._client.organization = self._client.project = None

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, body: dict[str, Any]) -> Attempt:
        unanswered = 0
        retries_left, wait_s = self._keys.retries, _FIRST_WAIT_S
        while True:
            started_ns = time.time_ns()
            try:
                reply = await self._post(body)
            except _Failure as failure:
                unanswered += failure.billed
                if not (failure.retry and retries_left):
                    return Attempt(started_ns, time.time_ns(), None, str(failure), unanswered)
                backoff_s = wait_s * random.uniform(0.75, 1.25)
                await asyncio.sleep(min(max(failure.wait_s, backoff_s), _LONGEST_WAIT_S))
                retries_left, wait_s = retries_left - 1, wait_s * 2
            else:
                return Attempt(started_ns, time.time_ns(), reply, None, unanswered)

    async def _post(self, body: dict[str, Any]) -> Reply:
        import openai

        timeout_s = self._keys.timeout_s
        is_chat = self._keys.api == "chat"
        path = "/chat/completions" if is_chat else "/responses"
        try:
            async with asyncio.timeout(timeout_s):
                content = await self._client.post(path, body=body, cast_to=bytes)
        except (TimeoutError, openai.APITimeoutError):
            raise _Failure(f"no answer within {timeout_s:g} s", retry=True, billed=True) from None
        except openai.APIStatusError as error:
            raise self._refusal(
                body, error.status_code, error.response.headers, error.body
            ) from None
        except openai.APIError:
            host = urlsplit(self._keys.base_url).netloc.rpartition("@")[2]
            raise _Failure(f"the connection to {host} failed", retry=True) from None

        try:
            response = fields(orjson.loads(content))
        except orjson.JSONDecodeError:
            raise _Failure("the answer is not JSON", retry=True) from None
        reply = chat.read_reply(response) if is_chat else responses.read_response(response)
        is_answer = ("choices" if is_chat else "output") in response
        cause = error_within(response)
        if not is_answer or reply.message is None:
            raise _Failure(f"the answer holds no message: {self._message(cause)}", retry=True)
        if cause or reply.finish_reason == UNFINISHED:
            raise _Failure(f"the answer broke off: {self._message(cause)}", retry=True, billed=True)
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
        is_lasting = is_out_of_credit(error) or headers.get("x-should-retry") == "false"
        retry = (status in _RETRIED_STATUSES or status >= 500) and not is_lasting
        return _Failure(reason, retry=retry, wait_s=retry_after_s(headers, time.time()))

    def _message(self, error: object) -> str:
        message = error_text(error) or "no reason given"
        if self._key:
            message = message.replace(self._key, "[key]")
        return " ".join(message.encode(errors="replace").decode().split())[:300]
