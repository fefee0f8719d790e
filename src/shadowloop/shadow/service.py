"""A candidate that is an HTTP service, with `shadow_app` at its address."""

import asyncio
import contextlib

import httpx
from pydantic import ValidationError

from shadowloop.records.candidates import Candidate
from shadowloop.records.errors import InputError
from shadowloop.sdk.shadowing.jobs import PROTOCOL, Hello, Job, Played
from shadowloop.shadow.credentials import api_key, hide_credentials
from shadowloop.shadow.hosts import GRACE_S, START_S

# A service may first have to start a worker, and it gives up on a turn before we do.
_SPARE_S = START_S + 2 * GRACE_S
_CONNECT_S = 10.0


class Service:
    def __init__(self, candidate: Candidate) -> None:
        self._url = f"{candidate.url}/"
        token = api_key(candidate)
        self._credentials = headers = {"authorization": f"Bearer {token}"} if token else {}
        unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        timeout = httpx.Timeout(None, connect=_CONNECT_S)
        self._client = httpx.AsyncClient(headers=headers, timeout=timeout, limits=unlimited)

    async def prepare(self) -> None:
        """Raise `InputError` if the service refuses turns. One that is down fails each of them."""
        with contextlib.suppress(TimeoutError, httpx.HTTPError, ValidationError):
            async with asyncio.timeout(_SPARE_S):
                if refusal := await self._refusal():
                    raise InputError(refusal)

    async def play(self, job: Job) -> Played:
        try:
            async with asyncio.timeout(job.timeout_s + _SPARE_S):
                return await self._ask(job)
        except TimeoutError:
            reason = f"no answer within {job.timeout_s:g} s"
            return Played(result="failed", reason=reason, is_stuck=True)
        except httpx.HTTPStatusError as error:
            said = hide_credentials(error.response.text, self._url, self._credentials)
            reason = f"HTTP {error.response.status_code}: {' '.join(said.split())}"
        except httpx.HTTPError:
            reason = "the connection to the service failed"
        except ValidationError:
            reason = "the address does not answer as sl.shadow_app does"
        return Played(result="failed", reason=reason[:300])

    async def close(self) -> None:
        await self._client.aclose()

    async def _refusal(self) -> str | None:
        greeting = (await self._client.get(self._url)).raise_for_status()
        hello = Hello.model_validate_json(greeting.content)
        if hello.shadowloop != PROTOCOL:
            return "the service needs this release of shadowloop"
        return hello.error

    async def _ask(self, job: Job) -> Played:
        """A turn is posted only to what says that it is a shadow, never to a live handler."""
        if refusal := await self._refusal():
            return Played(result="skipped", reason=refusal)
        headers = {"Content-Type": "application/json"}
        answer = await self._client.post(self._url, content=job.model_dump_json(), headers=headers)
        return Played.model_validate_json(answer.raise_for_status().content)
