"""Spending limits for model calls, which all processes of a store share.

A call reserves money from a `Budget` before it starts. Where several processes spend from one
budget, each first claims a part of it in a state file, through `SharedBudget`. A claim is durable
before the call that it pays for, so a crash can waste money but cannot hide spending.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.base import derive_id
from shadowloop.records.errors import DamageError
from shadowloop.records.prices import usd_text
from shadowloop.server.facts.outcomes import utc_day
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store
from shadowloop.server.storage.tasks import AFTER_ERROR_S, log_errors

log = logging.getLogger(__name__)


_MAX_HEADROOM_OF_LIMIT = 0.01
_MAX_HEADROOM_OF_REMAINDER = 0.1
_MAX_MISSED_RENEWALS = 5  # After so many, a worker is taken to have crashed.
_LOCK_WAIT_S = 30.0
EPSILON_USD = 1e-9


@dataclass(frozen=True)
class BudgetClaim:
    """One worker's part of a day's budget. Its field names are stored in `budgets/`."""

    usd: float
    """What the worker holds, including `spent_usd`. It may release the rest while it lives."""
    spent_usd: float
    renewed_s: float
    underestimate_usd: float = 0.0
    """The most by which one of its calls passed its likely cost."""


class ClaimRequest(NamedTuple):
    """What one worker has used of a shared budget, and how much it wants to hold."""

    limit_usd: float
    charged_to_others_usd: float
    """What the tables say that other workers spent. It counts if the state file was lost."""
    spent_usd: float
    committed_usd: float
    """What this worker has spent or has in flight. It always keeps this."""
    requested_usd: float | None
    """The total that it wants to hold, or None to release what is unused."""
    underestimate_usd: float = 0.0


class ClaimResult(NamedTuple):
    """What a worker may hold, and what it has learnt about the other workers."""

    usd: float
    unrecoverable_usd: float
    """What the others have spent, or will never release."""
    underestimate_usd: float


_Claims = dict[str, BudgetClaim]
_FORMAT = TypeAdapter(dict[int, _Claims])


class SharedBudget:
    """One worker's access to the claims that all workers have on a daily budget.

    Args:
        worker: The id of this worker's claim.
        key: The strings that identify the budget.
    """

    def __init__(self, store: Store, worker: str, *key: str) -> None:
        self.renew_s = max(2.0, 5 * store.poll_s)
        self._store = store
        self._worker = worker
        self._id = derive_id(*key)

    def claim(self, day: int, request: ClaimRequest) -> ClaimResult:
        """Replace this worker's claim for the day. Raises `OSError` if the store fails."""
        name, lock = f"budgets/{self._id}.json", self._store.lock(f"budget-{self._id}")
        with lock.acquire(timeout=_LOCK_WAIT_S):
            # Yesterday is kept, for a process whose clock is behind.
            days = {kept: claims for kept, claims in self._read(name).items() if kept >= day - 1}
            claims, now_s = days.setdefault(day, {}), time.time()
            claims.pop(self._worker, None)
            # A renewal time in the future would make a crashed worker look alive.
            for worker, claim in claims.items():
                claims[worker] = replace(claim, renewed_s=min(claim.renewed_s, now_s))
            alive_since_s = now_s - _MAX_MISSED_RENEWALS * self.renew_s
            result = ClaimResult(
                _claim_usd(request, claims),
                max(request.charged_to_others_usd, _unrecoverable_usd(claims, alive_since_s)),
                max((claim.underestimate_usd for claim in claims.values()), default=0.0),
            )
            if result.usd:
                claims[self._worker] = BudgetClaim(
                    result.usd, request.spent_usd, now_s, request.underestimate_usd
                )
            write_state(self._store.backend, name, _FORMAT.dump_json(days), lock)
        return result

    def _read(self, name: str) -> dict[int, _Claims]:
        try:
            return read_state(self._store.backend, name, _FORMAT.validate_json) or {}
        except DamageError:
            log.warning("%s is damaged, so the budget goes by the stored charges", name)
            return {}


@dataclass
class Reservation:
    """The part of a budget that is set aside for one call."""

    usd: float
    charged_usd: float
    """The caller sets what the call cost. One that is cut short is charged a high estimate."""


class Budget:
    """A daily spending limit, from which each call first reserves the most that it should cost.

    If `shared` is set, calls reserve only from what has been claimed there.

    Args:
        limit_usd: The limit for each UTC day.
        setting: Where the user raises the limit.
    """

    def __init__(self, limit_usd: float, setting: str) -> None:
        self.limit_usd = limit_usd
        self.shared: SharedBudget | None = None
        self.may_have_free_turns = True
        """False once a turn that was tried with no money turned out to need some."""
        self._setting = setting
        self._spent: dict[int, float] = defaultdict(float)
        self._spent_by_others: dict[int, float] = {}
        self._underestimate: dict[int, float] = defaultdict(float)
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._claim_lock = asyncio.Lock()
        self._claimed: dict[int, float] = {}
        self._unrecoverable: dict[int, float] = {}
        self._renewing: asyncio.Task[None] | None = None
        self._assumptions: dict[str, None] = {}
        self._refused_day: int | None = None

    def set_spent_by_others(self, day: int, usd: float) -> None:
        """Record what the stored charges say that other workers spent on this day."""
        self._spent_by_others = {day: usd}

    @property
    def spent_usd(self) -> float:
        """What all processes are known to have spent today, without the calls in flight."""
        day = self._day()
        return self._spent[day] + max(
            self._spent_by_others.get(day, 0), self._unrecoverable.get(day, 0)
        )

    @property
    def left_usd(self) -> float:
        """What is left of today's limit, without counting the calls in flight."""
        return max(self.limit_usd - self.spent_usd, 0)

    @property
    def has_refused(self) -> bool:
        """Whether a call was refused today."""
        return self._refused_day == self._day()

    def __str__(self) -> str:
        """Say what is spent, how to raise the limit, and what was assumed."""
        summary = (
            f"{usd_text(self.spent_usd)} of {self._limit_text()}; to raise it, {self._setting}"
        )
        return ". ".join([summary, *self._assumptions])

    def assume(self, assumption: str) -> None:
        """Keep a sentence on an assumption behind the charges, and warn the first time."""
        if assumption not in self._assumptions:
            self._assumptions[assumption] = None
            log.warning("%s", assumption)

    def refuse(self) -> None:
        """Record that work was left undone for lack of budget, and warn once a day."""
        if not self.has_refused:
            self._refused_day = self._day()
            self._warn()

    @asynccontextmanager
    async def reserve(self, likely_usd: float, max_usd: float) -> AsyncIterator[Reservation | None]:
        """Set aside `max_usd`, or else all that is left. Give None if that is too little.

        It is too little if it does not cover `likely_usd` and the most by which a call has passed
        its likely cost today. A call that is free is never refused.
        """
        usd = await self._reserve(likely_usd, max_usd)
        if usd is None:
            yield None
            return
        day = self._day()
        reservation = Reservation(usd, min(likely_usd + self._underestimate[day], usd))
        try:
            yield reservation
        finally:
            self._reserved.remove(usd)
            self._spent[day] += reservation.charged_usd
            excess_usd = reservation.charged_usd - likely_usd
            self._underestimate[day] = max(self._underestimate[day], excess_usd)
            self._settled.set()
            self._keep_renewing()

    async def release(self) -> None:
        """Release what was claimed and not spent."""
        if self._renewing and not self._renewing.done():
            async with self._claim_lock:
                self._renewing.cancel()
                self._renewing = None
                with log_errors("giving back the unspent budget"):
                    await self._claim(None)

    async def refresh(self) -> None:
        """Learn what other processes have spent."""
        async with self._claim_lock:
            with log_errors("reading the budget"):
                await self._claim(None)

    def _day(self) -> int:
        return utc_day(time.time_ns())

    def _limit_text(self) -> str:
        return f"the budget of ${self.limit_usd:g} a day is spent today (UTC)"

    def _warn(self) -> None:
        log.warning("calls are left out for lack of budget: %s", self)

    async def _reserve(self, likely_usd: float, max_usd: float) -> float | None:
        """Return what was reserved. It waits while only other reservations stand in the way."""
        if not (likely_usd or max_usd):
            self._reserved.append(0)
            return 0
        while True:
            self._settled.clear()
            pause_s = AFTER_ERROR_S
            async with self._claim_lock:
                with log_errors("claiming from the budget"):
                    usd = self._amount_usd(likely_usd, max_usd)
                    if usd is not None and self._fits(usd) and not self._is_claimed(usd):
                        await self._claim(usd)
                        usd = self._amount_usd(likely_usd, max_usd)
                    if usd is None:
                        return None
                    if self._fits(usd):
                        if not self._is_claimed(usd):  # The first claim showed that less is left.
                            await self._claim(usd)
                        if self._is_claimed(usd):
                            self._reserved.append(usd)
                            return usd
                    pause_s = self.shared.renew_s / 4 if self.shared else AFTER_ERROR_S
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._settled.wait()

    def _amount_usd(self, likely_usd: float, max_usd: float) -> float | None:
        """Return how much a call is to reserve, or None if too little is left for it."""
        needed_usd = likely_usd + self._underestimate[self._day()]
        if needed_usd > self.left_usd + EPSILON_USD:
            return None
        return min(max(needed_usd, max_usd), self.left_usd)

    def _fits(self, usd: float) -> bool:
        """Return whether this much is left beside the calls in flight."""
        return usd + sum(self._reserved) <= self.left_usd + EPSILON_USD

    def _is_claimed(self, usd: float) -> bool:
        """Return whether this worker's claim covers this much more, or it needs no claim."""
        day = self._day()
        return not (self.shared and usd) or self._committed_usd(day) + usd <= self._claimed.get(
            day, -1
        )

    def _committed_usd(self, day: int) -> float:
        return self._spent[day] + sum(self._reserved)

    async def _claim(self, more_usd: float | None) -> None:
        """Claim what is committed plus `more_usd`. With None, release all that is not committed."""
        assert self.shared
        day = self._day()
        committed_usd = self._committed_usd(day)
        request = ClaimRequest(
            limit_usd=self.limit_usd,
            charged_to_others_usd=self._spent_by_others.get(day, 0),
            spent_usd=self._spent[day],
            committed_usd=committed_usd,
            requested_usd=None if more_usd is None else committed_usd + more_usd,
            underestimate_usd=self._underestimate[day],
        )
        self._claimed = {}  # If the write's result is lost, the file may hold either claim.
        result = await asyncio.to_thread(self.shared.claim, day, request)
        self._claimed, self._unrecoverable = {day: result.usd}, {day: result.unrecoverable_usd}
        self._underestimate[day] = max(self._underestimate[day], result.underestimate_usd)
        if result.usd > request.spent_usd:
            self._keep_renewing()

    def _keep_renewing(self) -> None:
        if self.shared and (not self._renewing or self._renewing.done()):
            self._renewing = asyncio.create_task(self._renew(self.shared.renew_s))

    async def _renew(self, every_s: float) -> None:
        """Renew the claim, which also publishes what is spent, until no call is in flight."""
        while True:
            await asyncio.sleep(every_s)
            async with self._claim_lock:
                with log_errors("renewing a claim on the budget"):
                    is_idle = not self._reserved
                    await self._claim(None)
                    if is_idle:
                        return


class ReplayBudget(Budget):
    """The budget of one replay, which does not start again at midnight."""

    def __init__(self, limit_usd: float) -> None:
        super().__init__(limit_usd, "give --budget-usd")

    def resume(self, spent_usd: float, max_turn_usd: float) -> None:
        """Count what earlier commands spent on the replay's trials."""
        self._spent[0], self._underestimate[0] = spent_usd, max_turn_usd

    def share_usd(self, concurrency: int) -> float | None:
        """Return what one of this many turns can reserve so that none of them has to wait.

        Return None if that is less than a turn has cost.
        """
        usd = (self.left_usd - sum(self._reserved)) / max(concurrency - len(self._reserved), 1)
        return usd if usd >= max(self._underestimate[0], EPSILON_USD) else None

    def _day(self) -> int:
        return 0

    def _limit_text(self) -> str:
        return f"the budget of ${self.limit_usd:g} is spent"

    def _warn(self) -> None:
        """The command says so itself when it ends."""


def _claim_usd(request: ClaimRequest, others: _Claims) -> float:
    """Return how much of today's budget this worker may hold."""
    if request.requested_usd is None:
        return request.committed_usd

    claimed_usd = max(request.charged_to_others_usd, sum(claim.usd for claim in others.values()))
    remaining_usd = request.limit_usd - claimed_usd - request.requested_usd
    if remaining_usd <= -EPSILON_USD:
        return request.committed_usd

    # Claim a little extra, so that the next call need not take the shared lock.
    headroom_usd = min(
        _MAX_HEADROOM_OF_LIMIT * request.limit_usd,
        _MAX_HEADROOM_OF_REMAINDER * max(remaining_usd, 0),
    )
    return request.requested_usd + headroom_usd


def _unrecoverable_usd(others: _Claims, alive_since_s: float) -> float:
    """Return what other workers have spent. The whole claim of a crashed one counts as spent."""
    return sum(
        claim.spent_usd if claim.renewed_s >= alive_since_s else claim.usd
        for claim in others.values()
    )
