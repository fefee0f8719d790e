"""The cost of a model call, by the user's own prices or those of genai-prices."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache

import genai_prices
from genai_prices.types import ModelPrice, TieredPrices

from shadowloop.records.messages import Usage
from shadowloop.records.prices import ASSUMED_PRICE, DEMO_PRICES, Price

# Prices are cached for this long, because some change by date and some by time of day.
_QUARTER_HOUR_NS = 900 * 10**9


@dataclass(frozen=True)
class PriceList:
    """The user's own prices, with those of genai-prices as the fallback."""

    own: Mapping[str, Price]
    """The user's prices by model name or glob. The first that matches applies."""

    def cost_usd(
        self,
        usage: Usage | None,
        *models: str | None,
        time_ns: int,
        provider: str | None = None,
        of_image: bool = False,
    ) -> float | None:
        """Return a call's cost, or None if the usage or the price is unknown.

        `models` are the names by which the call's model is known, the most exact first.
        """
        if usage is not None and usage.stated_usd is not None:
            return usage.stated_usd
        if usage is None or usage.input_tokens is None:
            return None
        names = [model for model in models if model]
        # The demo's models come first, so that a glob of the user's does not price them.
        for glob, price in {**DEMO_PRICES, **self.own}.items():
            if any(fnmatchcase(name, glob) for name in names):
                return _cost_at_price(usage, price)
        costs = (cost_usd(usage, name, time_ns, provider, of_image) for name in names)
        return next((cost for cost in costs if cost is not None), None)

    def knows(self, model: str, provider: str | None = None) -> bool:
        """Return whether the model has a price today."""
        usd = self.cost_usd(Usage(1, 1), model, time_ns=time.time_ns(), provider=provider)
        return usd is not None


def cost_usd(
    usage: Usage | None,
    model: str | None,
    time_ns: int,
    provider: str | None = None,
    of_image: bool = False,
) -> float | None:
    """Return a call's cost at the prices of genai-prices, or None if the usage or price is unknown.

    `provider` is an id or an API address. The sum is computed here because `calc_price` takes
    longer than all the rest of a step's assembly.
    """
    if usage is None or usage.input_tokens is None or not model:
        return None
    price = _find_price(model, provider, time_ns // _QUARTER_HOUR_NS)
    if price is None:
        return None

    def rate(name: str, otherwise: float = 0.0) -> float:
        return _rate(vars(price).get(name), usage.input_tokens or 0, otherwise)

    input_rate, output_rate = rate("input_mtok"), rate("output_mtok")
    if of_image and not (output_rate := rate("output_image_mtok", output_rate)):
        return None
    tokens_usd = _token_cost_usd(
        usage,
        fresh=input_rate,
        output=output_rate,
        cache_read=rate("cache_read_mtok", input_rate),
        cache_write=rate("cache_write_mtok", input_rate),
    )
    return tokens_usd + rate("requests_kcount") / 1e3


def load_prices() -> None:
    """Load the prices now, so that the first look-up does not distort a measurement of time."""
    _find_price("", None, 0)


def assumed_cost_usd(usage: Usage) -> float:
    """Return what this usage counts against a budget where the model has no known price."""
    return _cost_at_price(usage, ASSUMED_PRICE)


def _token_cost_usd(
    usage: Usage, *, fresh: float, output: float, cache_read: float, cache_write: float
) -> float:
    """Return the cost of the tokens, with each rate in dollars per million tokens."""
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max((usage.input_tokens or 0) - read - written, 0) * fresh
        + read * cache_read
        + written * cache_write
        + (usage.output_tokens or 0) * output
    ) / 1e6


def _rate(price: object, input_tokens: int, otherwise: float) -> float:
    if isinstance(price, TieredPrices):
        passed = [tier.price for tier in price.tiers if input_tokens > tier.start]
        return float(passed[-1] if passed else price.base)
    return otherwise if price is None else float(price)  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def _find_price(model: str, provider: str | None, quarter_hour: int) -> ModelPrice | None:
    """Return the provider's own price for a model, or else that of the model's maker."""
    when = datetime.fromtimestamp(quarter_hour * _QUARTER_HOUR_NS / 1e9, UTC)
    hint = "provider_api_url" if "://" in (provider or "") else "provider_id"
    for hints in ({hint: provider}, {}):
        try:
            found = genai_prices.calc_price(
                genai_prices.Usage(),
                model,
                genai_request_timestamp=when,
                **hints,  # type: ignore[arg-type]
            )
        except LookupError:
            continue
        return found.model_price
    return None


def _cost_at_price(usage: Usage, price: Price) -> float:
    return _token_cost_usd(
        usage,
        fresh=price.input,
        output=price.output,
        cache_read=price.input if price.cache_read is None else price.cache_read,
        cache_write=price.input if price.cache_write is None else price.cache_write,
    )
