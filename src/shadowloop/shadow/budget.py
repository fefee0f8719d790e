"""A candidate's or a judge's daily budget, in UTC days."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from shadowloop.records.outcomes import utc_day


class Charge(Protocol):
    @property
    def started_ns(self) -> int: ...

    @property
    def charged_usd(self) -> float: ...


C = TypeVar("C", bound=Charge)


class Budget:
    """Each call reserves its likely cost first, so calls in flight cannot all pass the limit."""

    def __init__(self, usd_per_day: float | None) -> None:
        self._limit = usd_per_day
        self._own: dict[int, float] = defaultdict(float)
        self._others: dict[int, float] = {}
        self._reserved: list[float] = []
        self._settled = asyncio.Event()

    def others_spent(self, day: int, usd: float) -> None:
        self._others = {day: usd}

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
        return charge

    async def _reserve(self, usd: float) -> bool:
        """Waits while it is only the reservations of other calls that stand in the way."""
        while self._limit is not None:
            day = utc_day(time.time_ns())
            left = self._limit - self._own[day] - self._others.get(day, 0.0)
            if usd > left:
                return False
            if usd + sum(self._reserved) <= left:
                break
            self._settled.clear()
            await self._settled.wait()
        self._reserved.append(usd)
        return True
