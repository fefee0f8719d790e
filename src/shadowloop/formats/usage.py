"""What a call is billed by: reading it from a response, and its attributes on a span."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from shadowloop.formats.values import count, fields, items, json_text, parse_json, text, valid_text
from shadowloop.records import attributes as names
from shadowloop.records.messages import MODALITIES, Message, SideUsage, Usage

_MAX_CALL_USD = 1e6
_XAI_TICKS_PER_USD = 10**10
# The providers' words for a tier, a speed or a region that changes no price.
_STANDARD = frozenset(
    {"", "auto", "default", "standard", "on_demand", "unspecified", "global", "not_available"}
)
_TIER_PREFIX = re.compile("^(on_demand|traffic_type|service_tier)_")
_MODALITY_FIELDS = [(f"{modality}_tokens", modality) for modality in MODALITIES]
_SEARCH_UNITS = {"web_search": "web_searches", "file_search": "storage_searches"}
_DEFAULT_IMAGE_MODEL = "gpt-image-1"


def parse_usage(raw: object, response: object = None) -> Usage | None:
    """Return the usage in OpenAI's or Anthropic's `usage` field, or None if it reports none.

    `response` is the response around it, which names the service tier and what tools used.

    The input count always includes cached tokens. OpenAI reports it that way, while Anthropic
    reports cached tokens separately.
    """
    usage, around = fields(raw), fields(response or {})
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    stated_usd = parse_stated_usd(usage)
    if input_tokens is None and output_tokens is None and stated_usd is None:
        return None

    prompt = fields(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    extra_read = count(usage.get("cache_read_input_tokens")) or 0
    extra_written = count(usage.get("cache_creation_input_tokens")) or 0
    # Gateways that put Anthropic behind OpenAI's names have already added the cache in.
    if input_tokens is not None and "prompt_tokens" not in usage:
        input_tokens += extra_read + extra_written
    read = count(
        prompt.get("cached_tokens")
        or prompt.get("cache_read_input_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
    )
    written = count(prompt.get("cache_write_tokens") or prompt.get("cache_creation_tokens"))

    output = fields(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    reasoning = count(output.get("reasoning_tokens", output.get("thinking_tokens")))
    if output_tokens is not None and "citation_tokens" in usage:
        # Perplexity bills these on top of the output.
        reasoning = count(usage.get("reasoning_tokens"))
        output_tokens += (reasoning or 0) + (count(usage["citation_tokens"]) or 0)
    if input_tokens is not None and output_tokens is not None and not extra_read + extra_written:
        # Gemini and xAI bill reasoning as output, but count it in the total alone.
        uncounted = (count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if uncounted > 0 and reasoning in (None, uncounted):
            output_tokens, reasoning = output_tokens + uncounted, uncounted
    return Usage(
        input_tokens,
        output_tokens,
        read or extra_read,
        written or extra_written,
        reasoning,
        _details(usage, prompt, output, around),
        parse_tier(usage.get("service_tier") or around.get("service_tier")),
        parse_tier(usage.get("speed")),
        parse_tier(usage.get("inference_geo")),
        stated_usd,
        tuple(_side_calls(usage, around))
        if usage.get("iterations") or around.get("tool_usage")
        else (),
    )


def with_searches(usage: Usage | None, reply: Message | None) -> Usage | None:
    """Return a usage that also counts the searches that the provider ran for this reply.

    A count that the provider gave stands. Opening a page is no search, and a failed one is free.
    """
    if usage is None or reply is None or not reply.results:
        return usage
    # An MCP server's tool may have the same name, but the provider does not bill for it.
    answered = {
        result.id
        for result in reply.results
        if not result.failed and not (result.id or "").startswith("mcp")
    }
    searches = Counter(
        _SEARCH_UNITS[call.name]
        for call in reply.requests
        if call.name in _SEARCH_UNITS
        and call.id in answered
        and fields(fields(parse_json(call.arguments)).get("action")).get("type", "search")
        == "search"
    )
    return replace(usage, details={**searches, **(usage.details or {})}) if searches else usage


def with_stated_usd(usage: Usage | None, usd: float | None) -> Usage | None:
    """Return a usage with this stated cost, or unchanged if there is none."""
    return usage if usd is None else replace(usage or Usage(), stated_usd=usd)


def parse_stated_usd(usage: Mapping[str, Any]) -> float | None:
    """Return the cost that a gateway or a provider added to a response's `usage`, if any."""
    if (cost := usage.get("cost")) is not None:
        usd = parse_usd(fields(cost).get("total_cost", cost))
        upstream = parse_usd(fields(usage.get("cost_details")).get("upstream_inference_cost"))
        # With the user's own key, OpenRouter bills a small fee, and the provider the rest.
        is_own_key = usage.get("is_byok")
        if usd is None or upstream is None:
            return None if is_own_key else usd
        return usd + upstream if (usd < upstream / 2 if is_own_key is None else is_own_key) else usd
    if (ticks := count(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks / _XAI_TICKS_PER_USD
    if gateway := usage.get("logfire_ai_gateway") or usage.get("pydantic_ai_gateway"):
        return parse_usd(fields(gateway).get("cost", fields(gateway).get("cost_estimate")))
    return None


def usd_in_headers(headers: Mapping[str, Any]) -> float | None:
    """Return the cost that a gateway states in a response's headers, if any."""
    if (billed := text(headers.get("logfire-ai-gateway-cost"))) and billed.endswith("USD"):
        return parse_usd(billed.removesuffix("USD"))
    # LiteLLM also states 0 for a model whose price it does not know.
    usd = parse_usd(headers.get("x-litellm-response-cost"))
    return usd if usd or headers.get("x-litellm-cache-key") else None


def _details(
    usage: Mapping[str, Any],
    prompt: Mapping[str, Any],
    output: Mapping[str, Any],
    response: Mapping[str, Any],
) -> dict[str, int] | None:
    """Return the counts that have rates of their own. Most calls have none, which is kept quick."""
    counts = {
        "output_citation_tokens": usage.get("citation_tokens"),
        "web_searches": prompt.get("web_search_requests") or usage.get("num_search_queries"),
    }
    if by_ttl := usage.get("cache_creation") or prompt.get("cache_creation_token_details"):
        counts["cache_write_1h_tokens"] = fields(by_ttl).get("ephemeral_1h_input_tokens")
    if hosted := usage.get("server_tool_use") or usage.get("server_tool_use_details"):
        counts["web_searches"] = fields(hosted).get("web_search_requests")
    if tools := response.get("tool_usage"):
        counts["web_searches"] = fields(fields(tools).get("web_search")).get("num_requests")
    for name, modality in _MODALITY_FIELDS:
        if tokens := prompt.get(name):
            counts[f"input_{name}"] = tokens
            cached = fields(prompt.get("cached_tokens_details"))
            counts[f"cache_{modality}_read_tokens"] = cached.get(name)
        if tokens := output.get(name):
            counts[f"output_{name}"] = tokens
    return parse_details(counts) if any(counts.values()) else None


def _side_calls(usage: Mapping[str, Any], response: Mapping[str, Any]) -> Iterator[SideUsage]:
    """Yield the tokens that are billed with a call, but that its own counts leave out."""
    # LiteLLM, which speaks OpenAI's terms, has already added the iterations up.
    for iteration in map(
        fields, () if "prompt_tokens" in usage else items(usage.get("iterations"))
    ):
        if iteration.get("type") in ("compaction", "advisor_message"):
            yield _side_call(text(iteration.get("model")), {**iteration, "iterations": None})
    image = fields(fields(response.get("tool_usage")).get("image_gen"))
    if count(image.get("output_tokens")):
        tools = map(fields, items(response.get("tools")))
        tool = next((tool for tool in tools if tool.get("type") == "image_generation"), {})
        cached = fields(image.get("cached_tokens_details"))
        yield _side_call(
            text(tool.get("model")) or _DEFAULT_IMAGE_MODEL,
            {
                **image,
                "input_tokens_details": {
                    **fields(image.get("input_tokens_details")),
                    "cached_tokens_details": {"image_tokens": cached.get("cached_image_tokens")},
                },
                "output_tokens_details": image.get("output_tokens_details")
                or {"image_tokens": image["output_tokens"]},
            },
        )


def _side_call(model: str | None, raw: object) -> SideUsage:
    usage = parse_usage(raw) or Usage()
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        **(usage.details or {}),
    }
    return SideUsage(model, parse_details(counts) or {})


def parse_details(counts: Mapping[str, object]) -> dict[str, int] | None:
    """Return the value for `Usage.details`: the counts that are above zero, or None if none is."""
    return {unit: number for unit, raw in counts.items() if raw and (number := count(raw))} or None


def parse_tier(raw: object) -> str | None:
    """Return the name of a service tier, a speed or a region, or None for the standard one."""
    if not isinstance(raw, str) or raw in _STANDARD:
        return None
    tier = _TIER_PREFIX.sub("", valid_text(raw).lower())
    return None if tier in _STANDARD else tier


def parse_usd(raw: object) -> float | None:
    """Return a call's cost, or None if the value is not a plausible one."""
    if raw is None:
        return None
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
        names.SIDE_CALLS: valid_text(json_text([*map(asdict, usage.side_calls)]))
        if usage.side_calls
        else None,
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
    details, side_calls = values.get(names.USAGE_DETAILS), values.get(names.SIDE_CALLS)
    return Usage(
        input_tokens,
        output_tokens,
        read,
        written,
        count(values.get(names.REASONING_TOKENS)),
        parse_details(fields(parse_json(details))) if details else None,
        parse_tier(values.get(names.SERVICE_TIER)),
        parse_tier(values.get(names.SPEED)),
        parse_tier(values.get(names.INFERENCE_GEO)),
        stated_usd,
        tuple(map(_read_side_call, items(parse_json(side_calls)))) if side_calls else (),
    )


def _read_side_call(raw: object) -> SideUsage:
    call = fields(raw)
    return SideUsage(text(call.get("model")), parse_details(fields(call.get("counts"))) or {})
