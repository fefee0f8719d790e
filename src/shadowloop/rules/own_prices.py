"""The user's own prices, ahead of those that ship with genai-prices."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from shadowloop.records.budgets import ASSUMED_PRICE
from shadowloop.records.demo_settings import DEMO_PRICES
from shadowloop.records.messages import Usage
from shadowloop.records.prices import Price
from shadowloop.rules.prices import first_known_cost_usd, token_cost_usd


@dataclass(frozen=True)
class PriceList:
    """`own` is keyed by model name or glob. The first that matches counts."""

    own: Mapping[str, Price]

    def cost_usd(
        self,
        usage: Usage | None,
        *models: str | None,
        time_ns: int,
        provider: str | None = None,
        of_image: bool = False,
    ) -> float | None:
        """`models` are the names that one call goes by, the most exact first."""
        if usage is None or usage.input_tokens is None:
            return None
        names = [model for model in models if model]
        # The demo's models come first, so that a glob of the user's does not price them.
        for glob, price in {**DEMO_PRICES, **self.own}.items():
            if any(fnmatchcase(name, glob) for name in names):
                return _own_cost(usage, price)
        return first_known_cost_usd(usage, names, time_ns, provider, of_image)

    def knows(self, model: str, provider: str | None = None) -> bool:
        """Return whether the model has a price today."""
        usd = self.cost_usd(Usage(1, 1), model, time_ns=time.time_ns(), provider=provider)
        return usd is not None


def assumed_cost_usd(usage: Usage) -> float:
    """Return what this usage counts against a budget where the model has no known price."""
    return _own_cost(usage, ASSUMED_PRICE)


def _own_cost(usage: Usage, price: Price) -> float:
    return token_cost_usd(
        usage,
        fresh=price.input,
        output=price.output,
        cache_read=price.input if price.cache_read is None else price.cache_read,
        cache_write=price.input if price.cache_write is None else price.cache_write,
    )
