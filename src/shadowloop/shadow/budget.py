"""A candidate's or a judge's daily budget, in UTC days."""

import asyncio
import time
from collections import defaultdict

from shadowloop.records.candidates import Candidate
from shadowloop.records.errors import InputError
from shadowloop.records.judges import Judge
from shadowloop.records.messages import Usage
from shadowloop.records.outcomes import utc_day
from shadowloop.rules.own_prices import PriceList


def check_priced(candidate: Candidate | Judge, prices: PriceList) -> None:
    cost = prices.cost_usd(
        Usage(1, 1), candidate.model, time_ns=time.time_ns(), provider=candidate.base_url
    )
    if candidate.budget_usd_per_day is not None and cost is None:
        raise InputError(
            f'there is no price for "{candidate.model}", so its budget cannot be kept; give '
            f'input and output under [prices."{candidate.model}"], or remove budget_usd_per_day'
        )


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

    async def reserve(self, usd: float) -> bool:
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

    def settle(self, reserved_usd: float, charged_usd: float, time_ns: int) -> None:
        self._reserved.remove(reserved_usd)
        self._own[utc_day(time_ns)] += charged_usd
        self._settled.set()
