"""Playing a turn within a budget, and the runner for a candidate that is an HTTP service."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import httpx
from pydantic import ValidationError

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage
from shadowloop.records.prices import assumed_price_note
from shadowloop.rules.prices import PriceList, assumed_cost_usd
from shadowloop.sandbox.workers import GRACE_S, START_S
from shadowloop.sdk.candidate.protocol import PROTOCOL, Handshake, TurnRequest, TurnResult
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.credentials import api_key, hide_credentials
from shadowloop.server.config.candidates import Candidate

# A service may first have to start a worker, and it gives up on a turn before we do.
_SPARE_S = START_S + 2 * GRACE_S
_CONNECT_S = 10.0


class HttpRunner:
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

    async def play(self, job: TurnRequest) -> TurnResult:
        try:
            async with asyncio.timeout(job.timeout_s + _SPARE_S):
                return await self._ask(job)
        except TimeoutError:
            reason = f"no answer within {job.timeout_s:g} s"
            return TurnResult(result="failed", reason=reason, is_stuck=True)
        except httpx.HTTPStatusError as error:
            said = hide_credentials(error.response.text, self._url, self._credentials)
            reason = f"HTTP {error.response.status_code}: {' '.join(said.split())}"
        except httpx.HTTPError:
            reason = "the connection to the service failed"
        except ValidationError:
            reason = "the address does not answer as sl.shadow_app does"
        return TurnResult(result="failed", reason=reason[:300])

    async def close(self) -> None:
        await self._client.aclose()

    async def _refusal(self) -> str | None:
        greeting = (await self._client.get(self._url)).raise_for_status()
        hello = Handshake.model_validate_json(greeting.content)
        if hello.shadowloop != PROTOCOL:
            return "the service needs this release of shadowloop"
        return hello.error

    async def _ask(self, job: TurnRequest) -> TurnResult:
        """A turn is posted only to what says that it is a shadow, never to a live handler."""
        if refusal := await self._refusal():
            return TurnResult(result="skipped", reason=refusal)
        headers = {"Content-Type": "application/json"}
        answer = await self._client.post(self._url, content=job.model_dump_json(), headers=headers)
        return TurnResult.model_validate_json(answer.raise_for_status().content)


_UNSEEN_CALL = Usage(2_000, 300)  # what a turn is taken to have used, if nothing else is known
_UNSEEN_NOTE = (
    "A turn that answers with no recorded model call counts at an assumed cost; wrap the "
    "candidate's model in sl.model to count the real one"
)


async def play_within(
    budget: Budget,
    candidate: Candidate,
    play: Callable[[TurnRequest], Awaitable[TurnResult]],
    job: TurnRequest,
    *,
    likely_usd: float,
    most_usd: float,
) -> TurnResult:
    """Return the played turn, which is `over_budget` if it could not be begun or finished.

    The turn is told how much was reserved for it, and begins no model call that would pass that.
    """
    played = await _reserve_and_play(budget, candidate, play, job, likely_usd, most_usd)
    has_free_model = any(not (each.input or each.output) for each in job.prices.values())
    if played is None and has_free_model and budget.may_have_free_turns:
        # Only the turn knows which model it asks. With nothing reserved, a free one can go on.
        played = await _reserve_and_play(budget, candidate, play, job, 0, 0)
        if played is None or played.charged_usd or played.result == "over_budget":
            budget.may_have_free_turns = False
    played = played or TurnResult(result="over_budget")
    prices = PriceList(job.prices)
    for step in played.play.steps:
        if step.model and step.cost_usd is None and not prices.knows(step.model):
            budget.assume(assumed_price_note(step.model))
    if played.result == "over_budget":
        budget.refuse()
    return played


async def _reserve_and_play(
    budget: Budget,
    candidate: Candidate,
    play: Callable[[TurnRequest], Awaitable[TurnResult]],
    job: TurnRequest,
    likely_usd: float,
    most_usd: float,
) -> TurnResult | None:
    async with budget.reserve(likely_usd, most_usd) as reservation:
        if reservation is None:
            return None
        if reservation.usd < job.max_cost_usd:
            job = job.model_copy(update={"budget_usd": reservation.usd})
        played = await play(job)
        if _may_hide_calls(candidate, played):
            usd = max(played.charged_usd, likely_usd or assumed_cost_usd(_UNSEEN_CALL))
            played = played.model_copy(update={"charged_usd": usd, "is_estimate": True})
            if not played.is_stuck:
                budget.assume(_UNSEEN_NOTE)
        reservation.charged_usd = played.charged_usd
    return played


def _may_hide_calls(candidate: Candidate, played: TurnResult) -> bool:
    """Return whether a turn that could reach a model answered, or was lost, with none in sight."""
    has_network = bool(candidate.url or candidate.allow or candidate.unconfined)
    may_have_asked = played.is_stuck or played.result == "answered"
    return has_network and may_have_asked and not played.play.steps
