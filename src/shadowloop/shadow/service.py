"""A candidate that is an HTTP service, with `shadow_app` at its address."""

import asyncio

import httpx
from pydantic import ValidationError

from shadowloop.records.candidates import Candidate
from shadowloop.sdk.shadowing.jobs import PROTOCOL, Hello, Job, Played
from shadowloop.shadow.credentials import api_key, hide_credentials

_GRACE_S = 10.0


class Service:
    def __init__(self, candidate: Candidate) -> None:
        self._url = f"{candidate.url}/"
        token = api_key(candidate)
        self._credentials = headers = {"authorization": f"Bearer {token}"} if token else {}
        unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=20)
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=unlimited)

    async def prepare(self) -> None:
        """A service may come and go, so each turn finds out for itself."""

    async def play(self, job: Job) -> Played:
        try:
            async with asyncio.timeout(job.timeout_s + _GRACE_S):
                return await self._ask(job)
        except TimeoutError:
            reason = f"no answer within {job.timeout_s:g} s"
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

    async def _ask(self, job: Job) -> Played:
        """A turn is posted only to what says that it is a shadow, never to a live handler."""
        greeting = (await self._client.get(self._url)).raise_for_status()
        if Hello.model_validate_json(greeting.content).shadowloop != PROTOCOL:
            return Played(result="skipped", reason="the service needs this release of shadowloop")
        headers = {"Content-Type": "application/json"}
        answer = await self._client.post(self._url, content=job.model_dump_json(), headers=headers)
        return Played.model_validate_json(answer.raise_for_status().content)
