"""A limit on spending: a candidate's or a judge's for each UTC day, or a whole replay's."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from shadowloop.records.budgets import usd_text
from shadowloop.records.outcomes import utc_day
from shadowloop.shadow.purse import ROUNDING_USD, Need, Purse
from shadowloop.store.chores import AFTER_ERROR_S, surviving

log = logging.getLogger(__name__)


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
        self.purse: Purse | None = None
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
                with surviving("giving back the unspent budget"):
                    await self._claim(None)

    async def refresh(self) -> None:
        """Learn what other processes have spent."""
        async with self._turn:
            with surviving("reading the budget"):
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
                with surviving("claiming from the budget"):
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
        need = Need(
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
                with surviving("renewing a claim on the budget"):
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
