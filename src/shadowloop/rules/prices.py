"""The cost of a model call: by the user's own prices, as a gateway stated it, or by list prices."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache

from shadowloop.records.messages import MODALITIES, Usage
from shadowloop.records.prices import ASSUMED_PRICE, DEMO_PRICES, Price
from shadowloop.rules.list_prices import QUARTER_HOUR_NS, Rates, find_listing, is_bedrock_id


@dataclass(frozen=True)
class PriceList:
    """The user's own prices, with stated costs and the prices of genai-prices as the fallback."""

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
        if usage is None:
            return None
        if usage.input_tokens is None or usage.stated_usd == 0:
            return usage.stated_usd
        if usage.stated_usd is not None and not usage.is_complete:
            return usage.stated_usd
        if (price := self._own_price(models)) is not None:
            usd: float | None = _cost_at_price(usage, price)
        elif usage.stated_usd is not None:
            return usage.stated_usd
        else:
            names = _pricing_order(models)
            costs = (cost_usd(usage, name, time_ns, provider, of_image) for name in names)
            usd = next((cost for cost in costs if cost is not None), None)
        for side in usage.side_calls:
            side_usd = self.cost_usd(
                side.as_usage(usage),
                *([side.model] if side.model else models),
                time_ns=time_ns,
                provider=provider,
            )
            usd = None if usd is None or side_usd is None else usd + side_usd
        return usd

    def estimated_usd(
        self, usage: Usage, *models: str | None, time_ns: int, provider: str | None = None
    ) -> float | None:
        """Return what a call counts against a limit: its cost, or else the standard tier's."""
        if (usd := self.cost_usd(usage, *models, time_ns=time_ns, provider=provider)) is not None:
            return usd
        plain = replace(usage, service_tier=None, speed=None, inference_geo=None, side_calls=())
        return self.cost_usd(plain, *models, time_ns=time_ns, provider=provider)

    def knows(self, model: str, provider: str | None = None) -> bool:
        """Return whether the model has a price today."""
        usd = self.cost_usd(Usage(1, 1), model, time_ns=time.time_ns(), provider=provider)
        return usd is not None

    def _own_price(self, models: Sequence[str | None]) -> Price | None:
        # The demo's models come first, so that a glob of the user's does not price them.
        for model in models:
            if model in DEMO_PRICES:
                return DEMO_PRICES[model]
        for glob, price in self.own.items():
            if any(model and fnmatchcase(model, glob) for model in models):
                return price
        return None


def cost_usd(
    usage: Usage | None,
    model: str | None,
    time_ns: int,
    provider: str | None = None,
    of_image: bool = False,
) -> float | None:
    """Return a call's cost at list prices, or None if the usage, the price or the tier is unknown.

    `provider` is an id or an API address. The sum is computed here because `calc_price` takes
    longer than all the rest of a step's assembly.
    """
    if usage is None or usage.input_tokens is None or not model:
        return None
    listing = find_listing(
        model,
        provider,
        time_ns // QUARTER_HOUR_NS,
        usage.service_tier,
        usage.speed,
        usage.inference_geo,
    )
    if listing is None or not listing.rates:
        return None
    rates = next(each for each in listing.rates if usage.input_tokens > each.above_tokens)
    details = usage.details or {}
    if of_image:
        if not rates.output and "output_image_tokens" not in rates.surcharges:
            return None
        details = {"output_image_tokens": usage.output_tokens or 0, **details}
    if "web_searches" in details and listing.model.startswith(("gemini-1", "gemini-2")):
        details = {**details, "web_searches": 1}  # These bill a prompt, whatever it searched.
    if rates.surcharges and not rates.input and not details.keys() & rates.surcharges.keys():
        return None  # The model is sold by something that was not reported, such as seconds.
    return _sum_usd(usage, details, rates)


def load_prices() -> None:
    """Load the prices now, so that the first look-up does not distort a measurement of time."""
    find_listing("", None, 0)


def assumed_cost_usd(usage: Usage) -> float:
    """Return what this usage counts against a budget where the model has no known price."""
    return _cost_at_price(usage, ASSUMED_PRICE)


@lru_cache(maxsize=1024)
def _pricing_order(models: tuple[str | None, ...]) -> list[str]:
    """Return the names with Bedrock's first, since only those say which region's price applies."""
    return sorted(filter(None, models), key=lambda name: not is_bedrock_id(name))


def _sum_usd(usage: Usage, details: Mapping[str, int], rates: Rates) -> float:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    fresh = max((usage.input_tokens or 0) - read - written, 0)
    usd = (
        fresh * rates.input
        + read * rates.cache_read
        + written * rates.cache_write
        + (usage.output_tokens or 0) * rates.output
        + rates.request
    )
    if not rates.surcharges or not (details or usage.reasoning_tokens):
        return usd
    counts = {"output_reasoning_tokens": usage.reasoning_tokens or 0, **details}
    for modality in MODALITIES if read else ():
        # OpenAI does not say what was cached. What does not fit among the fresh tokens was.
        overflow = details.get(f"input_{modality}_tokens", 0) - fresh - written
        counts.setdefault(f"cache_{modality}_read_tokens", max(overflow, 0))
    usd += sum(counts.get(unit, 0) * surcharge for unit, surcharge in rates.surcharges.items())
    return max(usd, 0.0)


def _cost_at_price(usage: Usage, price: Price) -> float:
    write = price.input if price.cache_write is None else price.cache_write
    rates = Rates(
        price.input,
        price.output,
        price.input if price.cache_read is None else price.cache_read,
        write,
        {}
        if price.cache_write_1h is None
        else {"cache_write_1h_tokens": price.cache_write_1h - write},
    )
    return _sum_usd(usage, usage.details or {}, rates) / 1e6
