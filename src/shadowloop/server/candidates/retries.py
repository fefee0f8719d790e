"""Retry calls to one model, and tell a provider's outage from a failure of one request."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from shadowloop.server.facts.outcomes import UNAVAILABLE

log = logging.getLogger(__name__)

FIRST_WAIT_S = 0.5
PATIENCE_S = 300.0
_SHARE_OF_PATIENCE_IF_UNHEARD = 0.2  # An address that has never answered is probably wrong.
_LONGEST_BACKOFF_S = 15.0
_LONGEST_RETRY_WAIT_S = 60.0
_LONGEST_PAUSE_S = 3600.0
_CONFIRMATIONS_IF_FLAKY = 4

Request = TypeVar("Request")
Result = TypeVar("Result")


class ProviderFailure(NamedTuple):
    """Why a call gave no answer."""

    cause: Literal["request", "unclear", "rate_limit", "account", "budget"]
    """An "unclear" error, such as a 500 or a timeout, may be the request's or the provider's."""
    reason: str
    wait_s: float = 0.0
    """How long the provider asks its client to wait."""


OVER_BUDGET = ProviderFailure("budget", "too little is left of the budget")


@dataclass(frozen=True)
class RetryResult(Generic[Result]):
    """What came of one request."""

    result: Result | None
    """The last call's, or None if the provider was unavailable or the budget refused a call."""
    every_result: list[Result]
    """Those of all calls that may be billed, probes included."""
    unavailable: str | None = None
    """Where `result` is None, a reason that starts with `UNAVAILABLE`, or None for the budget."""


class _Outage(NamedTuple):
    began_s: float
    resume_s: float
    trouble: ProviderFailure


class Retrier(Generic[Request, Result]):
    """Sends requests to one model. While its provider is down or limiting, all of them pause.

    An unclear error counts against a request only if it repeats between two signs that the
    provider is up. A sign is an answer to another request. With no other traffic, the last
    request that was answered is sent again as a probe.

    Args:
        name: The model or candidate, for the log.
        send: Makes one call.
        retries: How often an unclear error is retried before its cause is looked into.
        probe: Makes a minimal request from a given one, for when none was answered lately.
    """

    def __init__(
        self,
        name: str,
        send: Callable[[Request], Awaitable[tuple[Result, ProviderFailure | None]]],
        retries: int,
        probe: Callable[[Request], Request] | None = None,
    ) -> None:
        self._name = name
        self._send = send
        self._retries = retries
        self._probe = probe
        self._outage: _Outage | None = None
        self._answered: Request | None = None
        self._answered_s = self._up_s = self._flaky_s = self._logged_s = -math.inf

    async def retry(self, request: Request) -> RetryResult[Result]:
        """Try at most `retries` more times, whatever the cause. No outage is waited out."""
        results: list[Result] = []
        while True:
            result, trouble = await self._call(request, results)
            if trouble and trouble.cause == "budget":
                return RetryResult(None, results)
            is_last = len(results) > self._retries
            if trouble is None or trouble.cause in ("request", "account") or is_last:
                return RetryResult(result, results)
            await asyncio.sleep(_retry_wait_s(len(results), trouble))

    async def wait_out(self, request: Request) -> RetryResult[Result]:
        """Try until there is an answer, the request is shown to be at fault, or patience ends."""
        results: list[Result] = []
        failures = confirmations = 0
        paused_since_s = math.inf
        while (lasting := await self._wait_for_provider()) is None:
            began_s = time.monotonic()
            result, trouble = await self._call(request, results)
            if trouble and trouble.cause == "budget":
                return RetryResult(None, results)
            if trouble is None:
                self._answered, self._answered_s = request, began_s
                if failures:
                    self._flaky_s = began_s
            if trouble is None or trouble.cause == "request":
                return RetryResult(result, results)

            if trouble.cause == "unclear":
                failures += 1
                if failures <= self._retries:
                    await asyncio.sleep(_retry_wait_s(failures, trouble))
                    continue
                if await self._is_up(request, results):
                    # Where errors come and go, a request can fail a few times by bad luck.
                    is_flaky = time.monotonic() - self._flaky_s < PATIENCE_S
                    confirmations += 1
                    if confirmations > (_CONFIRMATIONS_IF_FLAKY if is_flaky else 1):
                        return RetryResult(result, results)
                    continue
            confirmations, paused_since_s = 0, min(paused_since_s, time.monotonic())
            self._pause(trouble)
            # The request has a clock of its own, since others may get through while it does not.
            paused_s = time.monotonic() - paused_since_s
            if self._is_lasting() or paused_s > PATIENCE_S:
                return RetryResult(None, results, _unavailable(trouble))
            await asyncio.sleep(_backoff_s(paused_s))
        return RetryResult(None, results, _unavailable(lasting))

    async def _call(
        self, request: Request, results: list[Result]
    ) -> tuple[Result, ProviderFailure | None]:
        began_s = time.monotonic()
        result, trouble = await self._send(request)
        results.append(result)
        if trouble is None or trouble.cause == "request":
            self._up_s = max(self._up_s, began_s)
            if self._outage and began_s >= self._outage.began_s:
                self._outage = None
        return result, trouble

    async def _is_up(self, request: Request, results: list[Result]) -> bool:
        """Return whether a call that starts from now on gets an answer."""
        failed_s = time.monotonic()
        await asyncio.sleep(FIRST_WAIT_S)
        if self._up_s < failed_s:
            if self._answered is not None and failed_s - self._answered_s < PATIENCE_S:
                await self._call(self._answered, results)
            elif self._probe:
                await self._call(self._probe(request), results)
        return self._up_s >= failed_s

    def _pause(self, trouble: ProviderFailure) -> None:
        now_s, outage = time.monotonic(), self._outage
        if outage is None or now_s - outage.resume_s > PATIENCE_S:
            outage = _Outage(now_s, now_s, trouble)
        is_account = trouble.cause == "account"
        backoff_s = _LONGEST_BACKOFF_S if is_account else _backoff_s(now_s - outage.began_s)
        resume_s = now_s + min(max(trouble.wait_s, backoff_s), _LONGEST_PAUSE_S)
        self._outage = _Outage(outage.began_s, max(resume_s, outage.resume_s), trouble)
        if not self._is_lasting() and now_s - self._logged_s > PATIENCE_S:
            self._logged_s = now_s
            log.warning("%s is paused until its provider answers: %s", self._name, trouble.reason)

    def _is_lasting(self) -> bool:
        """Return whether the outage is one that is not worth waiting for."""
        if self._outage is None:
            return False
        began_s, resume_s, trouble = self._outage
        is_unheard = trouble.cause == "unclear" and self._up_s == -math.inf
        patience_s = PATIENCE_S * (_SHARE_OF_PATIENCE_IF_UNHEARD if is_unheard else 1)
        return trouble.cause == "account" or resume_s - began_s > patience_s

    async def _wait_for_provider(self) -> ProviderFailure | None:
        """Return None when a call may be made, or else the trouble that is not worth a wait."""
        while self._outage and (wait_s := self._outage.resume_s - time.monotonic()) > 0:
            if self._is_lasting():
                return self._outage.trouble
            await asyncio.sleep(wait_s)
        return None


def _unavailable(trouble: ProviderFailure) -> str:
    whom = " to this key" if trouble.cause == "account" else ""
    return f"{UNAVAILABLE}{whom}: {trouble.reason}"


def _retry_wait_s(failures: int, trouble: ProviderFailure) -> float:
    backoff_s = FIRST_WAIT_S * 2.0 ** (failures - 1) * random.uniform(0.75, 1.25)
    return min(max(trouble.wait_s, backoff_s), _LONGEST_RETRY_WAIT_S)


def _backoff_s(waited_s: float) -> float:
    """Return a wait as long as all before it, so that the waits double."""
    return min(max(waited_s, FIRST_WAIT_S), _LONGEST_BACKOFF_S) * random.uniform(0.75, 1.25)
