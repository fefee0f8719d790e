"""Daily budgets, which all processes of a store share."""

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

# One budget among processes: each claims a little of it, in a note, before it spends.
#
# A claim is durable before the call that it pays for, so a crash can waste money but not hide it.


log = logging.getLogger(__name__)

_SPARE_OF_LIMIT, _SPARE_OF_REST = 0.01, 0.1  # the most that is claimed ahead of need
_SILENT_RENEWALS = 5
_LOCK_WAIT_S = 30.0
ROUNDING_USD = 1e-9


@dataclass(frozen=True)
class BudgetClaim:
    """`usd` includes `spent_usd`. The rest may be given back, unless its process has died."""

    usd: float
    spent_usd: float
    renewed_s: float
    underestimate_usd: float = 0.0
    """The most by which one of its calls passed its likely cost."""


class ReservationRequest(NamedTuple):
    """`known_usd` is what the tables say that others spent, which counts if the note was lost."""

    limit_usd: float
    known_usd: float
    spent_usd: float
    least_usd: float
    wanted_usd: float | None
    underestimate_usd: float = 0.0


class ReservationResult(NamedTuple):
    """`gone_usd` is what others have spent, or will never give back."""

    usd: float
    gone_usd: float
    underestimate_usd: float


_Claims = dict[str, BudgetClaim]
_FORMAT = TypeAdapter(dict[int, _Claims])


def granted(need: ReservationRequest, others: _Claims, alive_since_s: float) -> ReservationResult:
    """What is wanted and some to spare, or else only the least, which is spent or in flight."""
    claimed = max(need.known_usd, sum(each.usd for each in others.values()))
    gone = sum(
        each.spent_usd if each.renewed_s >= alive_since_s else each.usd for each in others.values()
    )
    usd = need.least_usd
    if need.wanted_usd is not None:
        rest = need.limit_usd - claimed - need.wanted_usd
        if rest > -ROUNDING_USD:
            spare = min(_SPARE_OF_LIMIT * need.limit_usd, _SPARE_OF_REST * max(rest, 0))
            usd = need.wanted_usd + spare
    underestimate_usd = max((each.underestimate_usd for each in others.values()), default=0.0)
    return ReservationResult(usd, max(need.known_usd, gone), underestimate_usd)


class SharedBudget:
    """`whose` names the budget, and `worker` this process's claim on it."""

    def __init__(self, store: Store, worker: str, *whose: str) -> None:
        self.renew_s = max(2.0, 5 * store.poll_s)
        self._store = store
        self._worker = worker
        self._id = derive_id(*whose)

    def claim(self, day: int, need: ReservationRequest) -> ReservationResult:
        """Takes the place of this worker's claim for the day. Raises `OSError`."""
        name, lock = f"budgets/{self._id}.json", self._store.lock(f"budget-{self._id}")
        with lock.acquire(timeout=_LOCK_WAIT_S):
            # Yesterday is kept, for a process whose clock is behind.
            days = {each: claims for each, claims in self._read(name).items() if each >= day - 1}
            claims, now_s = days.setdefault(day, {}), time.time()
            claims.pop(self._worker, None)
            for worker, each in claims.items():  # or a clock set back would keep the dead alive
                claims[worker] = replace(each, renewed_s=min(each.renewed_s, now_s))
            grant = granted(need, claims, now_s - _SILENT_RENEWALS * self.renew_s)
            if grant.usd:
                claims[self._worker] = BudgetClaim(
                    grant.usd, need.spent_usd, now_s, need.underestimate_usd
                )
            write_state(self._store.backend, name, _FORMAT.dump_json(days), lock)
        return grant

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
    """Each call first reserves the most that it should cost, so calls together keep the limit.

    With a `purse`, it reserves only from what it has claimed there.

    Args:
        limit_usd: The limit for each UTC day.
        setting: Where the user raises the limit.
    """

    def __init__(self, limit_usd: float, setting: str) -> None:
        self.limit_usd = limit_usd
        self.purse: SharedBudget | None = None
        self.may_have_free_turns = True
        """False once a turn that was tried with no money turned out to need some."""
        self._setting = setting
        self._own: dict[int, float] = defaultdict(float)
        self._others: dict[int, float] = {}
        self._underestimate: dict[int, float] = defaultdict(float)
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._turn = asyncio.Lock()
        self._claimed: dict[int, float] = {}
        self._gone: dict[int, float] = {}
        self._renewing: asyncio.Task[None] | None = None
        self._assumptions: dict[str, None] = {}
        self._refused_day: int | None = None

    def others_spent(self, day: int, usd: float) -> None:
        self._others = {day: usd}

    @property
    def spent_usd(self) -> float:
        """What all processes are known to have spent today, without the calls in flight."""
        day = self._day()
        return self._own[day] + max(self._others.get(day, 0), self._gone.get(day, 0))

    @property
    def left_usd(self) -> float:
        return max(self.limit_usd - self.spent_usd, 0)

    @property
    def has_refused(self) -> bool:
        """Whether a call was refused today."""
        return self._refused_day == self._day()

    def __str__(self) -> str:
        """Say what is spent, how to raise the limit, and what was assumed."""
        said = f"{usd_text(self.spent_usd)} of {self._limit_text()}; to raise it, {self._setting}"
        return ". ".join([said, *self._assumptions])

    def assume(self, note: str) -> None:
        """Keep a sentence on an assumption behind the charges, and warn the first time."""
        if note not in self._assumptions:
            self._assumptions[note] = None
            log.warning("%s", note)

    def refuse(self) -> None:
        """Note that work was left undone for lack of budget, and warn once a day."""
        if not self.has_refused:
            self._refused_day = self._day()
            self._warn()

    @asynccontextmanager
    async def reserve(
        self, likely_usd: float, most_usd: float
    ) -> AsyncIterator[Reservation | None]:
        """Set aside `most_usd`, or else all that is left. Give None if that is too little.

        It is too little if it does not cover `likely_usd` and the most by which a call has passed
        its likely cost today. A call that is free is never refused.
        """
        usd = await self._reserve(likely_usd, most_usd)
        if usd is None:
            yield None
            return
        day = self._day()
        reservation = Reservation(usd, min(likely_usd + self._underestimate[day], usd))
        try:
            yield reservation
        finally:
            self._reserved.remove(usd)
            self._own[day] += reservation.charged_usd
            excess_usd = reservation.charged_usd - likely_usd
            self._underestimate[day] = max(self._underestimate[day], excess_usd)
            self._settled.set()
            self._keep_renewing()

    async def release(self) -> None:
        """Give back what was claimed and not spent."""
        if self._renewing and not self._renewing.done():
            async with self._turn:
                self._renewing.cancel()
                self._renewing = None
                with log_errors("giving back the unspent budget"):
                    await self._claim(None)

    async def refresh(self) -> None:
        """Learn what other processes have spent."""
        async with self._turn:
            with log_errors("reading the budget"):
                await self._claim(None)

    def _day(self) -> int:
        return utc_day(time.time_ns())

    def _limit_text(self) -> str:
        return f"the budget of ${self.limit_usd:g} a day is spent today (UTC)"

    def _warn(self) -> None:
        log.warning("calls are left out for lack of budget: %s", self)

    async def _reserve(self, likely_usd: float, most_usd: float) -> float | None:
        """Return what was reserved. It waits while only other reservations stand in the way."""
        if not (likely_usd or most_usd):
            self._reserved.append(0)
            return 0
        while True:
            self._settled.clear()
            pause_s = AFTER_ERROR_S
            async with self._turn:
                with log_errors("claiming from the budget"):
                    usd = self._amount_usd(likely_usd, most_usd)
                    if usd is not None and self._fits(usd) and not self._is_claimed(usd):
                        await self._claim(usd)
                        usd = self._amount_usd(likely_usd, most_usd)
                    if usd is None:
                        return None
                    if self._fits(usd):
                        if not self._is_claimed(usd):  # The first claim showed that less is left.
                            await self._claim(usd)
                        if self._is_claimed(usd):
                            self._reserved.append(usd)
                            return usd
                    pause_s = self.purse.renew_s / 4 if self.purse else AFTER_ERROR_S
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._settled.wait()

    def _amount_usd(self, likely_usd: float, most_usd: float) -> float | None:
        """Return how much a call is to reserve, or None if too little is left for it."""
        needed_usd = likely_usd + self._underestimate[self._day()]
        if needed_usd > self.left_usd + ROUNDING_USD:
            return None
        return min(max(needed_usd, most_usd), self.left_usd)

    def _fits(self, usd: float) -> bool:
        return usd + sum(self._reserved) <= self.left_usd + ROUNDING_USD

    def _is_claimed(self, usd: float) -> bool:
        day = self._day()
        return not (self.purse and usd) or self._used(day) + usd <= self._claimed.get(day, -1)

    def _used(self, day: int) -> float:
        return self._own[day] + sum(self._reserved)

    async def _claim(self, more_usd: float | None) -> None:
        assert self.purse
        day = self._day()
        used = self._used(day)
        need = ReservationRequest(
            limit_usd=self.limit_usd,
            known_usd=self._others.get(day, 0),
            spent_usd=self._own[day],
            least_usd=used,
            wanted_usd=None if more_usd is None else used + more_usd,
            underestimate_usd=self._underestimate[day],
        )
        self._claimed = {}  # if the answer is lost, the note may hold either claim
        grant = await asyncio.to_thread(self.purse.claim, day, need)
        self._claimed, self._gone = {day: grant.usd}, {day: grant.gone_usd}
        self._underestimate[day] = max(self._underestimate[day], grant.underestimate_usd)
        if grant.usd > need.spent_usd:
            self._keep_renewing()

    def _keep_renewing(self) -> None:
        if self.purse and (not self._renewing or self._renewing.done()):
            self._renewing = asyncio.create_task(self._renew(self.purse.renew_s))

    async def _renew(self, every_s: float) -> None:
        """Tells the others what is spent, until all that is claimed has been."""
        while True:
            await asyncio.sleep(every_s)
            async with self._turn:
                with log_errors("renewing a claim on the budget"):
                    is_idle = not self._reserved
                    await self._claim(None)
                    if is_idle:
                        return


class ReplayBudget(Budget):
    """The budget of one replay, which does not start again at midnight."""

    def __init__(self, limit_usd: float) -> None:
        super().__init__(limit_usd, "give --budget-usd")

    def resume(self, spent_usd: float, dearest_turn_usd: float) -> None:
        """Count what earlier commands spent on the replay's trials."""
        self._own[0], self._underestimate[0] = spent_usd, dearest_turn_usd

    def share_usd(self, at_once: int) -> float | None:
        """Return what one of this many turns can reserve so that none of them has to wait.

        Return None if that is less than a turn has cost.
        """
        usd = (self.left_usd - sum(self._reserved)) / max(at_once - len(self._reserved), 1)
        return usd if usd >= max(self._underestimate[0], ROUNDING_USD) else None

    def _day(self) -> int:
        return 0

    def _limit_text(self) -> str:
        return f"the budget of ${self.limit_usd:g} is spent"

    def _warn(self) -> None:
        """The command says so itself when it ends."""
