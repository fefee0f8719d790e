from datetime import UTC, datetime

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.messages import Usage
from shadowloop.rules.prices import cost_usd

WHEN = datetime(2026, 1, 15, tzinfo=UTC)
WHEN_NS = int(WHEN.timestamp()) * 10**9
TOKENS = st.integers(0, 300_000)


def test_cached_tokens_cost_the_cached_price():
    # gpt-4o: $2.50 a million in, $1.25 from the cache, $10 out.
    expected = (1_258 * 2.5 + 128_955 * 1.25 + 100 * 10) / 1e6
    assert cost_usd(Usage(130_213, 100, 128_955), "gpt-4o", WHEN_NS) == pytest.approx(expected)


def test_no_usage_or_an_unknown_model_is_unknown_and_not_free():
    assert cost_usd(None, "gpt-4o", WHEN_NS) is None
    assert cost_usd(Usage(10, 10), "our-own-model", WHEN_NS, "http://localhost:8080/v1") is None


@given(
    st.sampled_from(["gpt-5-mini", "claude-sonnet-4-5", "gemini-2.5-pro"]),
    TOKENS,
    TOKENS,
    TOKENS,
    TOKENS,
)
def test_the_sum_agrees_with_the_library(model, fresh, read, written, output):
    total = fresh + read + written
    theirs = genai_prices.Usage(
        input_tokens=total, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    expected = genai_prices.calc_price(theirs, model, genai_request_timestamp=WHEN).total_price
    assert cost_usd(Usage(total, output, read, written), model, WHEN_NS) == pytest.approx(
        float(expected)
    )
