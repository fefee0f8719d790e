"""What other instrumentations record of a call's bill, besides the conventions' token counts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shadowloop.formats.usage import (
    parse_details,
    parse_usage,
    parse_usd,
    read_usage,
    usage_attributes,
)
from shadowloop.formats.values import count, parse_json
from shadowloop.records import attributes as names
from shadowloop.records.messages import MODALITIES, Usage
from shadowloop.server.normalize.dialects.base import Values
from shadowloop.server.normalize.spans import StoredSpan

_RAW = "gen_ai.usage.raw"
_PYDANTIC = "gen_ai.usage.details."
_TOTALS = (
    *("gen_ai.usage.total_tokens", "llm.usage.total_tokens"),
    *("llm.token_count.total", "ai.usage.totalTokens"),
)

# Other names of our own attributes. The tier that a request asked for need not have served it.
_ALIASES = {
    "openai.response.service_tier": names.SERVICE_TIER,
    "gen_ai.openai.response.service_tier": names.SERVICE_TIER,
    "gen_ai.response.service_tier": names.SERVICE_TIER,
    "gen_ai.usage.cache_creation_input_tokens": names.CACHE_WRITE_TOKENS,
    "gen_ai.usage.cache_write_input_tokens": names.CACHE_WRITE_TOKENS,
    "gen_ai.usage.input_tokens.cached": names.CACHE_READ_TOKENS,
    "gen_ai.usage.reasoning_tokens": names.REASONING_TOKENS,
    f"{_PYDANTIC}cache_read_tokens": names.CACHE_READ_TOKENS,
    f"{_PYDANTIC}cache_write_tokens": names.CACHE_WRITE_TOKENS,
    **dict.fromkeys(
        ("llm.cost.total", "gen_ai.usage.cost", "gen_ai.usage.total_cost"), names.STATED_COST
    ),
    **dict.fromkeys(("gen_ai.cost.total_cost", "litellm.cost.total"), names.STATED_COST),
}
# The attributes that hold a count of `Usage.details`.
_DETAILS = {
    "llm.token_count.prompt_details.audio": "input_audio_tokens",
    "llm.token_count.completion_details.audio": "output_audio_tokens",
    f"{_PYDANTIC}ephemeral_1h_input_tokens": "cache_write_1h_tokens",
    f"{_PYDANTIC}web_search_requests": "web_searches",
    **{
        name: unit
        for kind in MODALITIES
        for unit, standard, pydantic in (
            (f"input_{kind}_tokens", "input_tokens", f"{kind}_prompt_tokens"),
            (f"output_{kind}_tokens", "output_tokens", f"{kind}_candidates_tokens"),
            (f"cache_{kind}_read_tokens", "cache_read.input_tokens", f"{kind}_cache_tokens"),
        )
        for name in (f"gen_ai.usage.{kind}.{standard}", _PYDANTIC + unit, _PYDANTIC + pydantic)
    },
}
_GATEWAYS = ("openrouter", "gateway", "litellm")
# These count cached tokens in the total, and may report them nowhere else.
_CACHE_IN_TOTAL = ("claude", "anthropic", "bedrock", "aws", "amazon")


def translate(span: StoredSpan) -> Values:
    """Return the attributes of a call's usage and cost, from whichever names the span has."""
    values = span.attributes
    found: Values = {
        _ALIASES[name]: values[name]
        for name in sorted(_ALIASES.keys() & values.keys())
        if _ALIASES[name] not in values
    }
    if names.USAGE_DETAILS not in values and (given := _DETAILS.keys() & values.keys()):
        found[names.USAGE_DETAILS] = parse_details(
            {_DETAILS[name]: values[name] for name in sorted(given)}
        )
    if span.scope.startswith("openlit") and names.STATED_COST in found:
        found[names.ESTIMATED_COST] = found.pop(names.STATED_COST)
    if (usd := parse_usd(values.get("operation.cost"))) is not None:
        # Logfire and Pydantic AI pass on a gateway's cost, and otherwise work one out.
        is_billed = _mentions(
            values, (names.PROVIDER, "gen_ai.system", "server.address"), _GATEWAYS
        )
        found[names.STATED_COST if is_billed else names.ESTIMATED_COST] = usd
    if _RAW in values:
        found |= from_reported(parse_usage(parse_json(values[_RAW])))
    total = next((count(values[name]) for name in _TOTALS if name in values), None)
    if total and total != _sum_of_sides(values):
        found |= _up_to_total({**values, **found}, total)
    return found


def from_reported(usage: Usage | None) -> Values:
    """Return the attributes for the provider's own report, to lay over a span's counts.

    A report that lacks a side, as a stream's may, leaves the span's counts as they are.
    """
    if usage is not None and not usage.is_complete:
        usage = replace(usage, input_tokens=None, output_tokens=None)
    return usage_attributes(usage)


def _sum_of_sides(values: Mapping[str, Any]) -> int:
    return sum(count(values.get(name)) or 0 for name in (names.INPUT_TOKENS, names.OUTPUT_TOKENS))


def _up_to_total(values: Mapping[str, Any], total: int) -> Values:
    """Return the counts with the tokens that show only in the total, where it is clear whose."""
    usage = read_usage(values)
    if usage is None or usage.input_tokens is None or usage.output_tokens is None:
        return {}
    uncounted = total - usage.input_tokens - usage.output_tokens
    if uncounted <= 0:
        return {}
    is_reasoning = uncounted == usage.reasoning_tokens
    if not is_reasoning and uncounted == usage.cache_read_tokens + usage.cache_write_tokens:
        return {names.INPUT_TOKENS: usage.input_tokens + uncounted}
    source = (names.PROVIDER, "gen_ai.system", names.REQUEST_MODEL)
    if is_reasoning or not (usage.reasoning_tokens or _mentions(values, source, _CACHE_IN_TOTAL)):
        return {
            names.OUTPUT_TOKENS: usage.output_tokens + uncounted,
            names.REASONING_TOKENS: uncounted,
        }
    return {}


def _mentions(values: Mapping[str, Any], keys: tuple[str, ...], words: tuple[str, ...]) -> bool:
    return any(word in str(values.get(key)).lower() for key in keys for word in words)
