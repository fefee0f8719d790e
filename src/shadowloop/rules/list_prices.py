"""The providers' list prices: which rates of genai-prices apply to a model, a tier and a prompt."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, time
from functools import lru_cache
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.data_units import unit_data
from genai_prices.types import ModelInfo, ModelPrice, StartDateConstraint, TieredPrices

# Prices are cached for this long, because some change by date and some by time of day.
QUARTER_HOUR_NS = 900 * 10**9

_Rates = dict[str, float]

_UNITS = {unit["price_key"]: name for name, unit in unit_data.items()}
_MAIN_UNITS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")

# What the providers' price lists say where genai-prices has no rate: the factor on every token,
# by provider, by the start of the model's id, and by the tier, the speed or the region.
_FACTORS: dict[str, list[tuple[str | tuple[str, ...], dict[str, float]]]] = {
    "anthropic": [
        (("claude-opus-4-6", "claude-opus-4-7"), {"fast": 6}),
        ("", {"batch": 0.5, "us": 1.1}),
    ],
    "aws": [("", {"batch": 0.5, "flex": 0.5, "priority": 1.75})],
    "azure": [("", {"batch": 0.5, "flex": 0.5})],
    "google": [("gemini", {"flex": 0.5, "priority": 1.8}), ("", {"batch": 0.5})],
    "groq": [("", {"batch": 0.5, "flex": 1})],
    "openai": [("", {"batch": 0.5, "flex": 0.5})],
}

# Gateways and frameworks put these before a model's name, to say who serves it.
_HOSTS = {
    **dict.fromkeys(("bedrock", "bedrock_converse", "amazon-bedrock"), "aws"),
    **dict.fromkeys(("vertex_ai", "vertex", "google-vertex", "gemini", "google-gla"), "google"),
    **dict.fromkeys(("azure", "azure_ai"), "azure"),
    **{name: name for name in ("openrouter", "groq", "cerebras", "perplexity", "mistral")},
    "xai": "x-ai",
}
_BEDROCK_ID = re.compile(
    r"(?:^|/)(?P<region>[a-z-]+\.)?(?P<model>(?:ai21|amazon|anthropic|cohere|deepseek|google|meta"
    r"|minimax|mistral|moonshotai|nvidia|openai|qwen|twelvelabs|writer|xai|zai)\.[^/]+)$"
)
_GOOGLE_ID = re.compile(
    r"(?:^models/|publishers/[^/]+/models/)([^/]+)$|([^/]+@(?:\d+|default|latest))$"
)
# Open models carry their maker's name wherever they run, so only these say whose price applies.
_MAKERS_ID = re.compile(
    r"(?:^|/)(?:openai[/:](?!gpt-oss)(?=gpt-|o\d)|anthropic[/:]|google[/:](?=gemini))([^/]+)$"
)


class Rates(NamedTuple):
    """The dollars for one of each unit, in a call with more than `above_tokens` of input."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    surcharges: Mapping[str, float] = {}
    """What each other unit costs beyond the rate of the counts that include it."""
    request: float = 0.0
    above_tokens: int = -1


class Listing(NamedTuple):
    """A model's entry in a provider's price list."""

    provider: str
    model: str
    rates: tuple[Rates, ...]
    """The rates, those for the longest prompts first. There are none for an unknown tier."""


def is_bedrock_id(model: str) -> bool:
    """Return whether a name is Bedrock's id of a model, alone or at the end of an ARN or a path."""
    return _BEDROCK_ID.search(model) is not None


@lru_cache(maxsize=4096)
def find_listing(
    model: str,
    provider: str | None,
    quarter_hour: int,
    service_tier: str | None = None,
    speed: str | None = None,
    inference_geo: str | None = None,
) -> Listing | None:
    """Return the provider's own listing of a model, or else that of the model's maker.

    `provider` is an id or an API address.
    """
    found = _find_model(model, provider)
    if found is None:
        return None
    provider_id, info = found
    when = datetime.fromtimestamp(quarter_hour * QUARTER_HOUR_NS / 1e9, UTC)
    conditions = {
        "processing" if service_tier == "batch" else "service_tier": service_tier,
        "speed": speed,
        "inference_geo": inference_geo,
    }
    contexts = [{name: value} for name, value in conditions.items() if value]
    # Azure's tiers change a price as OpenAI's do.
    tiered = (provider_id == "azure" and contexts and _find_model(model, "openai")) or found
    prices = [info.get_prices(when), *(tiered[1].get_prices(when, each) for each in contexts)]
    starts = {
        tier.start
        for price in prices
        for rate in vars(price).values()
        for tier in getattr(rate, "tiers", ())
    }
    brackets = []
    for above_tokens in sorted({-1, *starts}, reverse=True):
        rates = _unit_rates(prices[0], above_tokens + 1)
        for context in contexts:
            factors = _factors(*tiered, context, when, above_tokens + 1)
            if factors is None:
                return Listing(provider_id, info.id, ())
            rates = _scaled(rates, factors)
        brackets.append(_with_surcharges(rates, above_tokens))
    return Listing(provider_id, info.id, tuple(brackets))


def _find_model(model: str, provider: str | None) -> tuple[str, ModelInfo] | None:
    for name, hint in _spellings(model.lower(), provider):
        address = hint if "://" in (hint or "") else None
        try:
            found, info = get_snapshot().find_provider_model(
                name, None, None if address else hint, address
            )
        except LookupError:
            continue
        return found.id, info
    return None


def _spellings(model: str, provider: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the names and providers under which a model may be listed, the most exact first."""
    if bedrock := _BEDROCK_ID.search(model):
        yield (bedrock["region"] or "") + bedrock["model"], "aws"
        yield bedrock["model"], "aws"
        yield f"us.{bedrock['model']}", "aws"
    if provider:
        yield model, provider
    prefix, *rest = re.split("[/:]", model, maxsplit=1)
    if rest and (host := _HOSTS.get(prefix)):
        yield rest[0], host
        yield from _spellings(rest[0], host)
    if google := _GOOGLE_ID.search(model):
        yield google[1] or google[2], "google"
        yield (google[1] or google[2]).partition("@")[0], "google"
    if maker := _MAKERS_ID.search(model):
        yield maker[1], None
    yield model, None


def _unit_rates(price: ModelPrice, input_tokens: int) -> _Rates:
    """Return the dollars for one of each unit that has a price, in a call with this much input."""
    rates = {}
    for key, rate in vars(price).items():
        if isinstance(rate, TieredPrices):
            passed = [tier.price for tier in rate.tiers if input_tokens > tier.start]
            rate = passed[-1] if passed else rate.base
        if rate is not None and (unit := _UNITS.get(key)):
            rates[unit] = float(rate) / unit_data[unit]["per"]
    return rates


def _factors(
    provider: str, info: ModelInfo, context: dict[str, str], when: datetime, input_tokens: int
) -> _Rates | None:
    """Return by how much a tier, a speed or a region changes each rate, or None if unknown."""
    [condition] = context.values()
    variants = [variant for variant in info.price_variants or () if variant.when == context]
    if variants:
        # genai-prices lists a tier from the day on which it was checked. It was sold before.
        first_day = min(
            variant.constraint.start_date
            if isinstance(variant.constraint, StartDateConstraint)
            else when.date()
            for variant in variants
        )
        when = max(when, datetime.combine(first_day, time(), UTC))
        standard = _unit_rates(info.get_prices(when), input_tokens)
        changed = _unit_rates(info.get_prices(when, context), input_tokens)
        return {unit: changed[unit] / rate for unit, rate in standard.items() if rate}
    if provider == "google" and condition == "flex" and info.id.startswith("gemini"):
        # Google sells both at the same rates, which for some models spare the cache.
        return _factors(provider, info, {"processing": "batch"}, when, input_tokens)
    for models, factors in _FACTORS.get(provider, ()):
        if info.id.startswith(models) and condition in factors:
            return {unit: factors[condition] for unit in unit_data if unit.endswith("_tokens")}
    return None


def _scaled(rates: _Rates, factors: _Rates) -> _Rates:
    return {unit: rate * factors.get(unit, 1.0) for unit, rate in rates.items()}


def _with_surcharges(rates: _Rates, above_tokens: int) -> Rates:
    """Return rates that multiply the counts as reported, in which one count includes another."""
    surcharges: _Rates = {}
    for unit in sorted(rates, key=lambda unit: len(unit_data[unit]["dimensions"])):
        dimensions = unit_data[unit]["dimensions"].items()
        surcharges[unit] = rates[unit] - sum(
            usd
            for wider, usd in surcharges.items()
            if unit_data[wider]["dimensions"].items() < dimensions
        )
    fresh = rates.get("input_tokens", 0.0)
    return Rates(
        fresh,
        rates.get("output_tokens", 0.0),
        rates.get("cache_read_tokens", fresh),
        rates.get("cache_write_tokens", fresh),
        {unit: usd for unit, usd in surcharges.items() if unit not in (*_MAIN_UNITS, "requests")},
        rates.get("requests", 0.0),
        above_tokens,
    )
