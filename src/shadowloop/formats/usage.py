"""What a call is billed by: reading it from a response, and its attributes on a span."""

from collections.abc import Mapping
from typing import Any

from shadowloop.formats.values import count, fields, json_text, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Usage

_MAX_CALL_USD = 1e6
_STANDARD_TIERS = frozenset({"", "auto", "default", "standard", "on_demand", "unspecified"})


def parse_usage(raw: object, response: object = None) -> Usage | None:
    """Return the usage in OpenAI's or Anthropic's `usage` field, or None if it reports none.

    `response` is the response around it, which names the service tier.

    The input count always includes cached tokens. OpenAI reports it that way, while Anthropic
    reports cached tokens separately.
    """
    usage = fields(raw)
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    if input_tokens is None and output_tokens is None:
        return None

    details = fields(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    extra_read = count(usage.get("cache_read_input_tokens")) or 0
    extra_written = count(usage.get("cache_creation_input_tokens")) or 0
    # Gateways that put Anthropic behind OpenAI's names have already added the cache in.
    if input_tokens is not None and "prompt_tokens" not in usage:
        input_tokens += extra_read + extra_written
    read = count(details.get("cached_tokens")) or extra_read
    written = count(details.get("cache_write_tokens")) or extra_written

    output = fields(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    reasoning = count(output.get("reasoning_tokens", output.get("thinking_tokens")))
    if input_tokens is not None and output_tokens is not None and not extra_read + extra_written:
        # Gemini and xAI bill reasoning as output, but count it in the total alone.
        uncounted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if uncounted > 0 and reasoning in (None, uncounted):
            output_tokens, reasoning = output_tokens + uncounted, uncounted
    return Usage(
        input_tokens,
        output_tokens,
        read,
        written,
        reasoning,
        service_tier=parse_tier(usage.get("service_tier") or fields(response).get("service_tier")),
        stated_usd=parse_usd(usage.get("cost")),
    )


def parse_details(counts: Mapping[str, object]) -> dict[str, int] | None:
    """Return the value for `Usage.details`: the counts that are above zero, or None if none is."""
    return {unit: number for unit, raw in counts.items() if (number := count(raw))} or None


def parse_tier(raw: object) -> str | None:
    """Return the name of a service tier or a speed, or None for the standard one."""
    tier = (text(raw) or "").lower()
    return None if tier in _STANDARD_TIERS else tier


def parse_usd(raw: object) -> float | None:
    """Return a call's cost, or None if the value is not a plausible one."""
    value = parse_json(raw)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return float(value) if 0 <= value <= _MAX_CALL_USD else None


def usage_attributes(usage: Usage | None) -> dict[str, Any]:
    """Return the span attributes that record a call's usage. `read_usage` is the reverse."""
    if usage is None:
        return {}
    values = {
        names.INPUT_TOKENS: usage.input_tokens,
        names.OUTPUT_TOKENS: usage.output_tokens,
        names.REASONING_TOKENS: usage.reasoning_tokens,
        names.CACHE_READ_TOKENS: usage.cache_read_tokens or None,
        names.CACHE_WRITE_TOKENS: usage.cache_write_tokens or None,
        names.USAGE_DETAILS: json_text(usage.details) if usage.details else None,
        names.SERVICE_TIER: usage.service_tier,
        names.SPEED: usage.speed,
        names.INFERENCE_GEO: usage.inference_geo,
        names.STATED_COST: usage.stated_usd,
    }
    return {name: value for name, value in values.items() if value is not None}


def read_usage(values: Mapping[str, Any]) -> Usage | None:
    """Return the usage in a span's attributes, or None if they hold none."""

    def tokens(name: str, older_name: str) -> int | None:
        return count(values.get(name, values.get(f"gen_ai.usage.{older_name}")))

    input_tokens = tokens(names.INPUT_TOKENS, "prompt_tokens")
    output_tokens = tokens(names.OUTPUT_TOKENS, "completion_tokens")
    stated_usd = parse_usd(values.get(names.STATED_COST))
    if input_tokens is None and output_tokens is None and stated_usd is None:
        return None
    read = tokens(names.CACHE_READ_TOKENS, "cache_read_input_tokens") or 0
    written = tokens(names.CACHE_WRITE_TOKENS, "cache_creation.input_tokens") or 0
    # The conventions count the cache inside the input. Some senders pass on Anthropic's count.
    if input_tokens is not None and read + written > input_tokens:
        input_tokens += read + written
    return Usage(
        input_tokens,
        output_tokens,
        read,
        written,
        count(values.get(names.REASONING_TOKENS)),
        parse_details(fields(parse_json(values.get(names.USAGE_DETAILS)))),
        parse_tier(values.get(names.SERVICE_TIER)),
        parse_tier(values.get(names.SPEED)),
        text(values.get(names.INFERENCE_GEO)),
        stated_usd,
    )
