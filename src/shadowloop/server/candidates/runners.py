"""The runners that play a turn to a whole candidate agent, and playing a turn within a budget."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import httpx2
from pydantic import ValidationError

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Usage
from shadowloop.records.prices import assumed_price_note
from shadowloop.records.runs import TurnTrace
from shadowloop.rules.prices import PriceList, assumed_cost_usd
from shadowloop.sandbox.workers import GRACE_S, START_S, SharedSubprocessRunner, SubprocessRunner
from shadowloop.sdk.candidate.protocol import PROTOCOL, Handshake, TurnRequest, TurnResult
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.credentials import api_key, hide_secrets, secrets_of
from shadowloop.server.config.candidates import Candidate

# A service may first have to start a worker, and it gives up on a turn before we do.
_EXTRA_TIMEOUT_S = START_S + 2 * GRACE_S
_CONNECT_S = 10.0

_ASSUMED_USAGE = Usage(2_000, 300)  # A turn counts as this if nothing else is known.
_ASSUMED_USAGE_WARNING = (
    "A turn that answers with no recorded model call counts at an assumed cost; wrap the "
    "candidate's model in sl.model to count the real one"
)


class CandidateRunner(Protocol):
    """Something that can play a candidate's turns. It may be given several at once.

    For example, this runner repeats the user's message:

        class EchoRunner:
            async def prepare(self) -> None: ...
            async def close(self) -> None: ...

            async def play(self, request: TurnRequest, /) -> TurnResult:
                return TurnResult(result="answered", reply=request.message)
    """

    async def prepare(self) -> None:
        """Start what the candidate needs. Raises `InputError` if it cannot run."""

    async def play(self, request: TurnRequest, /) -> TurnResult:
        """Play one turn. A failure of the candidate is returned, not raised."""

    async def close(self) -> None:
        """Stop what was started."""


def agent_runner(candidate: Candidate, *, shared_process: bool = False) -> CandidateRunner:
    """Return the runner for a candidate that has an `entry` or a `url`.

    Raises `InputError` if the candidate cannot be run as configured.

    Args:
        shared_process: Whether an entry plays all its turns in one process, as under load.
    """
    if not candidate.entry:
        return HttpRunner(candidate)
    return SharedSubprocessRunner(candidate) if shared_process else SubprocessRunner(candidate)


class HttpRunner:
    """A runner for a candidate that is an HTTP service, made with `sl.shadow_app`."""

    def __init__(self, candidate: Candidate) -> None:
        self._url = f"{candidate.url}/"
        token = api_key(candidate)
        headers = {"authorization": f"Bearer {token}"} if token else {}
        self._secrets = secrets_of(candidate.model_copy(update={"base_url": self._url}), headers)
        unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        timeout = httpx2.Timeout(None, connect=_CONNECT_S)
        self._client = httpx2.AsyncClient(headers=headers, timeout=timeout, limits=unlimited)

    async def prepare(self) -> None:
        """Raise `InputError` if the service refuses turns. One that is down fails each of them."""
        with contextlib.suppress(TimeoutError, httpx2.HTTPError, ValidationError):
            async with asyncio.timeout(_EXTRA_TIMEOUT_S):
                if refusal := await self._why_refused():
                    raise InputError(refusal)

    async def play(self, request: TurnRequest) -> TurnResult:
        try:
            async with asyncio.timeout(request.timeout_s + _EXTRA_TIMEOUT_S):
                return await self._post(request)
        except TimeoutError:
            reason = f"no answer within {request.timeout_s:g} s"
            return TurnResult(result="failed", reason=reason, is_stuck=True)
        except httpx2.HTTPStatusError as error:
            body = hide_secrets(error.response.text, self._secrets)
            reason = f"HTTP {error.response.status_code}: {' '.join(body.split())}"
        except httpx2.HTTPError:
            reason = "the connection to the service failed"
        except ValidationError:
            reason = "the address does not answer as sl.shadow_app does"
        return TurnResult(result="failed", reason=reason[:300])

    async def close(self) -> None:
        await self._client.aclose()

    async def _why_refused(self) -> str | None:
        response = (await self._client.get(self._url)).raise_for_status()
        handshake = Handshake.model_validate_json(response.content)
        if handshake.shadowloop != PROTOCOL:
            return "the service needs this release of shadowloop"
        return handshake.error

    async def _post(self, request: TurnRequest) -> TurnResult:
        """Post a turn. The handshake comes first, so that a live handler never receives one."""
        if refusal := await self._why_refused():
            return TurnResult(result="skipped", reason=refusal)
        headers = {"Content-Type": "application/json"}
        answer = await self._client.post(
            self._url, content=request.model_dump_json(), headers=headers
        )
        return TurnResult.model_validate_json(answer.raise_for_status().content)


async def play_within_budget(
    budget: Budget,
    candidate: Candidate,
    runner: CandidateRunner,
    request: TurnRequest,
    *,
    likely_usd: float,
    max_usd: float,
) -> TurnResult:
    """Return the played turn, which is `over_budget` if it could not be begun or finished.

    The turn is told how much was reserved for it, and begins no model call that would pass that.
    """
    played = await _reserve_and_play(budget, candidate, runner, request, likely_usd, max_usd)
    has_free_model = any(not (price.input or price.output) for price in request.prices.values())
    if played is None and has_free_model and budget.may_have_free_turns:
        # Only the turn knows which model it asks. With nothing reserved, a free one can go on.
        played = await _reserve_and_play(budget, candidate, runner, request, 0, 0)
        if played is None or played.charged_usd or played.result == "over_budget":
            budget.may_have_free_turns = False
    played = played or TurnResult(result="over_budget")
    prices = PriceList(request.prices)
    for step in played.play.steps:
        if step.model and step.cost_usd is None and not prices.knows(step.model):
            budget.assume(assumed_price_note(step.model))
    if played.result == "over_budget":
        budget.refuse()
    return played


def mask_turn(trace: TurnTrace, mask: Callable[[str], str]) -> TurnTrace:
    """Return the trace of a turn with `mask` applied to all its text."""
    return TurnTrace(
        steps=tuple(replace(step, text=mask(step.text)) for step in trace.steps),
        calls=tuple(
            replace(
                call,
                arguments=call.arguments and mask(call.arguments),
                result=call.result and mask(call.result),
            )
            for call in trace.calls
        ),
        findings=tuple(replace(finding, detail=mask(finding.detail)) for finding in trace.findings),
    )


async def _reserve_and_play(
    budget: Budget,
    candidate: Candidate,
    runner: CandidateRunner,
    request: TurnRequest,
    likely_usd: float,
    max_usd: float,
) -> TurnResult | None:
    async with budget.reserve(likely_usd, max_usd) as reservation:
        if reservation is None:
            return None
        if reservation.usd < request.max_cost_usd:
            request = request.model_copy(update={"budget_usd": reservation.usd})
        played = await runner.play(request)
        if _may_hide_calls(candidate, played):
            usd = max(played.charged_usd, likely_usd or assumed_cost_usd(_ASSUMED_USAGE))
            played = played.model_copy(update={"charged_usd": usd, "is_estimate": True})
            if not played.is_stuck:
                budget.assume(_ASSUMED_USAGE_WARNING)
        reservation.charged_usd = played.charged_usd
    return played


def _may_hide_calls(candidate: Candidate, played: TurnResult) -> bool:
    """Return whether a turn may have called a model, although no call was recorded."""
    has_network = bool(candidate.url or candidate.allow or candidate.unconfined)
    may_have_asked = played.is_stuck or played.result == "answered"
    return has_network and may_have_asked and not played.play.steps
