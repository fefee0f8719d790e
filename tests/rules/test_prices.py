from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from shadowloop.records.messages import Usage
from shadowloop.records.prices import Price
from shadowloop.rules.prices import PriceList, cost_usd

WHEN = datetime(2026, 1, 15, tzinfo=UTC)
WHEN_NS = int(WHEN.timestamp()) * 10**9
LATER = datetime(2026, 11, 25, tzinfo=UTC)
LATER_NS = int(LATER.timestamp()) * 10**9
TOKENS = st.integers(0, 300_000)


def test_cached_tokens_cost_the_cached_price():
    # gpt-4o: $2.50 a million in, $1.25 from the cache, $10 out.
    expected = (1_258 * 2.5 + 128_955 * 1.25 + 100 * 10) / 1e6
    assert cost_usd(Usage(130_213, 100, 128_955), "gpt-4o", WHEN_NS) == pytest.approx(expected)


def test_no_usage_or_an_unknown_model_is_unknown_and_not_free():
    assert cost_usd(None, "gpt-4o", WHEN_NS) is None
    assert cost_usd(Usage(10, 10), "our-own-model", WHEN_NS, "http://localhost:8080/v1") is None


def _has_token_rates(model):
    return vars(model.get_prices(LATER)).get("input_mtok")


LISTED = [
    (provider.id, model.id, variant)
    for provider in providers
    if provider.id in ("anthropic", "google", "openai", "perplexity")
    for model in filter(_has_token_rates, provider.models)
    if model.is_match(model.id) and provider.find_model(model.id) is model
    for variant in [{}, *(each.when for each in model.price_variants or ())]
    if "search_type" not in variant and "default" not in variant.values()
]
KINDS = ("text", "audio", "image", "video")
BY_KIND = st.fixed_dictionaries(dict.fromkeys(KINDS, st.sampled_from([0, 7, 1_000, 100_000])))


@settings(max_examples=150)
@given(
    st.sampled_from(LISTED), BY_KIND, BY_KIND, BY_KIND, TOKENS, TOKENS, TOKENS, st.integers(0, 1)
)
def test_the_sum_agrees_with_the_library(listed, fresh, read, out, short, hour, thoughts, searches):
    provider, model, context = listed
    details = {"cache_write_1h_tokens": hour, "web_searches": searches, "storage_searches": 2}
    for kind in KINDS[1:]:
        details[f"input_{kind}_tokens"] = fresh[kind] + read[kind]
        details[f"cache_{kind}_read_tokens"] = read[kind]
        details[f"output_{kind}_tokens"] = out[kind]
    counts = {
        "input_tokens": sum(fresh.values()) + sum(read.values()) + short + hour,
        "output_tokens": sum(out.values()) + thoughts,
        "cache_read_tokens": sum(read.values()),
        "cache_write_tokens": short + hour,
    }
    theirs = genai_prices.Usage(**counts, **details, output_reasoning_tokens=thoughts)
    try:
        expected = genai_prices.calc_price(
            theirs,
            model,
            provider_id=provider,
            genai_request_timestamp=LATER,
            price_context=context,
        )
    except ValueError:  # It wants an overlap that no provider reports, such as written audio.
        reject()
    usage = Usage(
        **counts,
        reasoning_tokens=thoughts,
        details=details,
        service_tier=context.get("service_tier", context.get("processing")),
        speed=context.get("speed"),
    )
    assert cost_usd(usage, model, LATER_NS, provider) == pytest.approx(float(expected.total_price))


@pytest.mark.parametrize(
    ("model", "provider", "terms", "factor"),
    [
        ("gpt-5.1", None, {"service_tier": "flex"}, 0.5),
        ("gpt-4.1", None, {"service_tier": "priority"}, 1.75),
        ("gpt-4.1", "azure", {"service_tier": "priority"}, 1.75),
        ("claude-sonnet-4-5", None, {"service_tier": "batch"}, 0.5),
        ("claude-sonnet-4-6", None, {"service_tier": "batch", "inference_geo": "us"}, 0.55),
        ("claude-opus-4-6", None, {"speed": "fast"}, 6),
        ("gemini-2.5-flash", None, {"service_tier": "flex"}, 0.5),
        ("gemini-2.5-flash", None, {"service_tier": "priority"}, 1.8),
        ("us.amazon.nova-pro-v1:0", None, {"service_tier": "priority"}, 1.75),
    ],
)
def test_a_tier_changes_the_price_as_the_provider_says(model, provider, terms, factor):
    standard = cost_usd(Usage(1_000, 100), model, WHEN_NS, provider)
    changed = cost_usd(Usage(1_000, 100, **terms), model, WHEN_NS, provider)
    assert changed == pytest.approx(standard * factor)


def test_a_tier_of_unknown_price_has_no_cost_but_counts_against_limits():
    usage, prices = Usage(1_000, 100, service_tier="scale"), PriceList({})
    assert prices.cost_usd(usage, "gpt-4o", time_ns=WHEN_NS) is None
    assert prices.estimated_usd(usage, "gpt-4o", time_ns=WHEN_NS) == pytest.approx(0.0035)


SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.mark.parametrize(
    ("models", "usd_per_million"),
    [
        ([f"global.{SONNET}"], 3),
        ([f"eu.{SONNET}"], 3.3),
        ([f"ca.{SONNET}"], 3.3),
        ([f"bedrock/converse/us.{SONNET}"], 3.3),
        ([f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/global.{SONNET}"], 3),
        ([f"arn:aws:bedrock:us-east-1::foundation-model/{SONNET}"], 3.3),
        (["claude-sonnet-4-5-20250929", f"us.{SONNET}"], 3.3),
        (["vertex_ai/claude-sonnet-4-5@20250929"], 3),
        (["projects/p/locations/global/publishers/google/models/gemini-2.5-flash"], 0.3),
        (["models/gemini-2.5-flash"], 0.3),
        (["anthropic/claude-sonnet-4.5"], 3),
        (["azure/gpt-4o"], 2.5),
        (["openai/gpt-4o"], 2.5),
        (["arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2"], None),
        (["ollama/gpt-oss:20b"], None),
        (["openai/gpt-oss-20b"], None),
        (["google/gemma-3-27b-it"], None),
    ],
)
def test_a_model_is_found_however_a_gateway_spells_it(models, usd_per_million):
    gateway = "http://localhost:4000/v1"
    usd = PriceList({}).cost_usd(Usage(1_000, 0), *models, time_ns=WHEN_NS, provider=gateway)
    assert usd == (usd_per_million and pytest.approx(usd_per_million / 1_000))


def test_own_prices_come_before_a_stated_cost_unless_nothing_was_billed():
    prices = PriceList({"ours": Price(input=1, output=2, cache_write_1h=4)})

    def cost(model, **terms):
        return prices.cost_usd(Usage(1_000, 100, **terms), model, time_ns=WHEN_NS)

    assert cost("gpt-4o", stated_usd=0.5) == 0.5
    assert cost("ours", stated_usd=0.5) == pytest.approx(0.0012)
    assert cost("ours", stated_usd=0.0) == 0
    for_an_hour = {"cache_write_tokens": 900, "details": {"cache_write_1h_tokens": 900}}
    assert cost("ours", **for_an_hour) == pytest.approx(0.0039)


@pytest.mark.parametrize(
    ("model", "usd"), [("gemini-2.5-flash", 0.035), ("gemini-3-flash-preview", 0.042)]
)
def test_gemini_bills_grounding_by_prompt_and_from_version_3_by_query(model, usd):
    assert cost_usd(Usage(0, 0, details={"web_searches": 3}), model, WHEN_NS) == pytest.approx(usd)
