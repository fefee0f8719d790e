"""A candidate's or a judge's daily budget, in UTC days."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from shadowloop.records.outcomes import utc_day
from shadowloop.shadow.purse import Need, Purse
from shadowloop.store.chores import AFTER_ERROR_S, surviving


class Charge(Protocol):
    @property
    def started_ns(self) -> int: ...

    @property
    def charged_usd(self) -> float: ...


C = TypeVar("C", bound=Charge)


class Budget:
    """Each call reserves its likely cost first, so calls in flight cannot all pass the limit.

    With a `purse`, it reserves only from what it has claimed there.
    """

    def __init__(self, usd_per_day: float | None) -> None:
        self.purse: Purse | None = None
        self._limit = usd_per_day
        self._own: dict[int, float] = defaultdict(float)
        self._others: dict[int, float] = {}
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._turn = asyncio.Lock()
        self._claimed: dict[int, float] = {}
        self._gone: dict[int, float] = {}
        self._renewing: asyncio.Task[None] | None = None

    def others_spent(self, day: int, usd: float) -> None:
        self._others = {day: usd}

    @property
    def left_usd(self) -> float:
        """What is known to be left today, with nothing taken off for calls in flight."""
        if self._limit is None:
            return math.inf
        day = utc_day(time.time_ns())
        return self._limit - self._own[day] - max(self._others.get(day, 0), self._gone.get(day, 0))

    async def spend(self, likely_usd: float, call: Callable[[], Awaitable[C]]) -> C | None:
        """None where too little is left. A call that is cut short is charged its likely cost."""
        if not await self._reserve(likely_usd):
            return None
        charged_usd, started_ns = likely_usd, time.time_ns()
        try:
            charge = await call()
            charged_usd, started_ns = charge.charged_usd, charge.started_ns
        finally:
            self._reserved.remove(likely_usd)
            self._own[utc_day(started_ns)] += charged_usd
            self._settled.set()
            self._keep_renewing()
        return charge

    async def close(self) -> None:
        """Give back what was claimed and not spent."""
        if self._renewing and not self._renewing.done():
            async with self._turn:
                self._renewing.cancel()
                with surviving("giving back the unspent budget"):
                    await self._claim(None)

    async def _reserve(self, usd: float) -> bool:
        """Waits while it is only the reservations of other calls that stand in the way."""
        while self._limit is not None:
            self._settled.clear()
            pause_s = AFTER_ERROR_S
            async with self._turn:
                with surviving("claiming from the budget"):
                    if (answer := await self._decide(usd)) is not None:
                        return answer
                    pause_s = self.purse.renew_s / 4 if self.purse else AFTER_ERROR_S
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._settled.wait()
        self._reserved.append(usd)
        return True

    async def _decide(self, usd: float) -> bool | None:
        """None is for later."""
        day = utc_day(time.time_ns())

        def is_claimed() -> bool:
            return self._used(day) + usd <= self._claimed.get(day, -1)

        if self.purse and usd + sum(self._reserved) <= self.left_usd and not is_claimed():
            await self._claim(usd)
        if usd > self.left_usd:
            return False
        if usd + sum(self._reserved) > self.left_usd or (self.purse and not is_claimed()):
            return None
        self._reserved.append(usd)
        return True

    def _used(self, day: int) -> float:
        return self._own[day] + sum(self._reserved)

    async def _claim(self, more_usd: float | None) -> None:
        assert self.purse and self._limit is not None
        day = utc_day(time.time_ns())
        used = self._used(day)
        wanted = None if more_usd is None else used + more_usd
        need = Need(self._limit, self._others.get(day, 0), self._own[day], used, wanted)
        self._claimed = {}  # if the answer is lost, the note may hold either claim
        grant = await asyncio.to_thread(self.purse.claim, day, need)
        self._claimed, self._gone = {day: grant.usd}, {day: grant.gone_usd}
        if grant.usd > need.spent_usd:
            self._keep_renewing()

    def _keep_renewing(self) -> None:
        if self.purse and self._limit is not None and (not self._renewing or self._renewing.done()):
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
