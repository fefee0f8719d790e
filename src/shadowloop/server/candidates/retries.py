"""Retrying calls to one model, and telling a provider's outage from a failure of one request."""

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
MAX_OUTAGE_S = 300.0
"""How long a request waits for a provider to come back."""
_WAIT_SHARE_IF_NEVER_UP = 0.2  # An address that has never answered is probably wrong.
_MAX_BACKOFF_S = 15.0
_MAX_RETRY_WAIT_S = 60.0
_MAX_PAUSE_S = 3600.0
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
    """The result of one request, after all its retries."""

    result: Result | None
    """The last call's, or None if the provider was unavailable or the budget refused a call."""
    attempts: list[Result]
    """The results of all calls that may be billed, probes included."""
    unavailable: str | None = None
    """Where `result` is None, a reason that starts with `UNAVAILABLE`, or None for the budget."""


class _Outage(NamedTuple):
    began_s: float
    resume_s: float
    failure: ProviderFailure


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
            result, failure = await self._call(request, results)
            if failure and failure.cause == "budget":
                return RetryResult(None, results)
            is_last = len(results) > self._retries
            if failure is None or failure.cause in ("request", "account") or is_last:
                return RetryResult(result, results)
            await asyncio.sleep(_retry_wait_s(len(results), failure))

    async def wait_out(self, request: Request) -> RetryResult[Result]:
        """Try until there is an answer, the request proves to be at fault, or the wait is over."""
        results: list[Result] = []
        failures = confirmations = 0
        paused_since_s = math.inf
        while (lasting_failure := await self._wait_for_provider()) is None:
            began_s = time.monotonic()
            result, failure = await self._call(request, results)
            if failure and failure.cause == "budget":
                return RetryResult(None, results)
            if failure is None:
                self._answered, self._answered_s = request, began_s
                if failures:
                    self._flaky_s = began_s
            if failure is None or failure.cause == "request":
                return RetryResult(result, results)

            if failure.cause == "unclear":
                failures += 1
                if failures <= self._retries:
                    await asyncio.sleep(_retry_wait_s(failures, failure))
                    continue
                if await self._is_up(request, results):
                    # Where errors come and go, a request can fail a few times by bad luck.
                    is_flaky = time.monotonic() - self._flaky_s < MAX_OUTAGE_S
                    confirmations += 1
                    if confirmations > (_CONFIRMATIONS_IF_FLAKY if is_flaky else 1):
                        return RetryResult(result, results)
                    continue
            confirmations, paused_since_s = 0, min(paused_since_s, time.monotonic())
            self._pause(failure)
            # The request has a clock of its own, since others may get through while it does not.
            paused_s = time.monotonic() - paused_since_s
            if self._is_lasting() or paused_s > MAX_OUTAGE_S:
                return RetryResult(None, results, _unavailable(failure))
            await asyncio.sleep(_backoff_s(paused_s))
        return RetryResult(None, results, _unavailable(lasting_failure))

    async def _call(
        self, request: Request, results: list[Result]
    ) -> tuple[Result, ProviderFailure | None]:
        began_s = time.monotonic()
        result, failure = await self._send(request)
        results.append(result)
        if failure is None or failure.cause == "request":
            self._up_s = max(self._up_s, began_s)
            if self._outage and began_s >= self._outage.began_s:
                self._outage = None
        return result, failure

    async def _is_up(self, request: Request, results: list[Result]) -> bool:
        """Return whether a call that starts from now on gets an answer."""
        failed_s = time.monotonic()
        await asyncio.sleep(FIRST_WAIT_S)
        if self._up_s < failed_s:
            if self._answered is not None and failed_s - self._answered_s < MAX_OUTAGE_S:
                await self._call(self._answered, results)
            elif self._probe:
                await self._call(self._probe(request), results)
        return self._up_s >= failed_s

    def _pause(self, failure: ProviderFailure) -> None:
        """Begin or extend an outage, during which no request is sent."""
        now_s, outage = time.monotonic(), self._outage
        if outage is None or now_s - outage.resume_s > MAX_OUTAGE_S:
            outage = _Outage(now_s, now_s, failure)
        is_account = failure.cause == "account"
        backoff_s = _MAX_BACKOFF_S if is_account else _backoff_s(now_s - outage.began_s)
        resume_s = now_s + min(max(failure.wait_s, backoff_s), _MAX_PAUSE_S)
        self._outage = _Outage(outage.began_s, max(resume_s, outage.resume_s), failure)
        if not self._is_lasting() and now_s - self._logged_s > MAX_OUTAGE_S:
            self._logged_s = now_s
            log.warning("%s is paused until its provider answers: %s", self._name, failure.reason)

    def _is_lasting(self) -> bool:
        """Return whether the outage is one that is not worth waiting for."""
        if self._outage is None:
            return False
        began_s, resume_s, failure = self._outage
        was_never_up = failure.cause == "unclear" and self._up_s == -math.inf
        max_outage_s = MAX_OUTAGE_S * (_WAIT_SHARE_IF_NEVER_UP if was_never_up else 1)
        return failure.cause == "account" or resume_s - began_s > max_outage_s

    async def _wait_for_provider(self) -> ProviderFailure | None:
        """Return None when a call may be made, or else the failure that is not worth a wait."""
        while self._outage and (wait_s := self._outage.resume_s - time.monotonic()) > 0:
            if self._is_lasting():
                return self._outage.failure
            await asyncio.sleep(wait_s)
        return None


def _unavailable(failure: ProviderFailure) -> str:
    scope = " to this key" if failure.cause == "account" else ""
    return f"{UNAVAILABLE}{scope}: {failure.reason}"


def _retry_wait_s(failures: int, failure: ProviderFailure) -> float:
    backoff_s = FIRST_WAIT_S * 2.0 ** (failures - 1) * random.uniform(0.75, 1.25)
    return min(max(failure.wait_s, backoff_s), _MAX_RETRY_WAIT_S)


def _backoff_s(waited_s: float) -> float:
    """Return a wait as long as all before it, so that the waits double."""
    return min(max(waited_s, FIRST_WAIT_S), _MAX_BACKOFF_S) * random.uniform(0.75, 1.25)
