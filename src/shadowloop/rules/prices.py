"""What a model call costs, by the user's own prices or those of genai-prices."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache

import genai_prices
from genai_prices.types import ModelPrice, TieredPrices

from shadowloop.records.messages import Usage
from shadowloop.records.prices import ASSUMED_PRICE, DEMO_PRICES, Price

_QUARTER_HOUR_NS = 900 * 10**9  # some prices change by date, and some by time of day


def cost_usd(
    usage: Usage | None,
    model: str | None,
    time_ns: int,
    provider: str | None = None,
    of_image: bool = False,
) -> float | None:
    """None where the usage or the price is unknown. `provider` is an id or an API address.

    The sum is done here because `calc_price` takes longer than the rest of a step's assembly.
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
    tokens_usd = token_cost_usd(
        usage,
        fresh=input_rate,
        output=output_rate,
        cache_read=rate("cache_read_mtok", input_rate),
        cache_write=rate("cache_write_mtok", input_rate),
    )
    return tokens_usd + rate("requests_kcount") / 1e3


def load_prices() -> None:
    """The first look-up does that otherwise, in the time of whatever is being measured."""
    _find_price("", None, 0)


def first_known_cost_usd(
    usage: Usage | None,
    models: Iterable[str | None],
    time_ns: int,
    provider: str | None,
    of_image: bool = False,
) -> float | None:
    """`models` are the names that one call goes by, the most exact first."""
    costs = (cost_usd(usage, model, time_ns, provider, of_image) for model in models)
    return next((cost for cost in costs if cost is not None), None)


def token_cost_usd(
    usage: Usage, *, fresh: float, output: float, cache_read: float, cache_write: float
) -> float:
    """Each rate is in dollars for a million tokens."""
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
    """Ask for the provider's own price, then for that of the model's maker."""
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
