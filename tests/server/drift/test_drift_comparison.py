import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift.comparison import compare
from shadowloop.server.drift.samples import MetricSeries
from shadowloop.server.stats.likelihood import log_likelihood_ratio, p_value_bound
from tests.support.drifting import sample_of


def evidence(hits_before, size_before, hits_after, size_after, margin):
    counts = np.broadcast_arrays(hits_before, size_before, hits_after, size_after)
    return log_likelihood_ratio(*(np.ravel(table).astype(float) for table in counts), margin)


def moved(sample, split, alpha=1e-6, **settings):
    rows = np.split(np.arange(len(sample.amounts)), [split])
    shifts = compare(sample, *rows, DriftSettings(**settings), alpha).shifts().values()
    return [shift.sentence for shift in shifts if shift.drifted]


def binomial(size, share):
    return np.array(
        [math.comb(size, k) * share**k * (1 - share) ** (size - k) for k in range(size + 1)]
    )


@given(st.integers(5, 80), st.integers(5, 80), st.floats(0, 1), st.sampled_from([0, 0.02, 0.2]))
def test_a_rise_of_just_the_margin_is_found_no_more_often_than_is_claimed(m, n, part, margin):
    share = part * (1 - margin)
    exact = np.outer(binomial(m, share), binomial(n, min(1, share + margin))).ravel()
    claimed = p_value_bound(evidence(np.arange(m + 1)[:, None], m, np.arange(n + 1), n, margin))
    for alpha in (0.05, 1e-3, 1e-6):
        assert exact[claimed <= alpha].sum() <= alpha


@given(st.integers(5, 300), st.integers(5, 300), st.floats(0, 1), st.floats(0, 1))
def test_a_cut_taken_from_the_data_is_no_bolder_than_fishers_exact_test(m, n, before, after):
    a, b = round(before * m), round(after * n)
    tables = sum(math.comb(n, k) * math.comb(m, a + b - k) for k in range(b, min(n, a + b) + 1))
    claimed = p_value_bound(evidence(a, m, b, n, 0))[0]
    assert claimed > 0.05 or claimed >= tables / math.comb(m + n, a + b)


def test_evidence_is_the_log_likelihood_ratio():
    assert evidence(0, 10, 10, 10, 0)[0] == pytest.approx(20 * math.log(2))
    assert evidence(0, 10, 10, 10, 0.5)[0] == pytest.approx(-20 * math.log(0.75))
    assert evidence(10, 100, 15, 100, 0.05)[0] == 0


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (6, []),
        (7, ["The median number of steps rose from 5 to 7."]),
        (4, ["The median number of steps fell from 5 to 4."]),
    ],
)
def test_the_minimum_effect_holds_however_sure_the_change(after, expected):
    assert moved(sample_of(steps=[5] * 4000 + [after] * 4000), 4000) == expected


def test_a_small_baseline_is_told_from_a_large_tie():
    assert moved(sample_of(steps=[1] * 30 + [2] * 4000), 30) == [
        "The median number of steps rose from 1 to 2."
    ]


def test_a_tail_is_named_where_the_median_stays():
    sample = sample_of(steps=[3] * 1000 + [3] * 800 + [50] * 200)
    assert moved(sample, 1000) == [
        "The share of conversations whose number of steps is above 3 rose from 0.0% to 20.0%."
    ]


def test_a_few_huge_values_are_no_drift():
    costs = np.random.default_rng(0).pareto(0.7, 1000)
    costs[-3:] = 1e12
    assert moved(sample_of(cost_usd=costs), 500, alpha=0.05) == []


def test_an_unknown_amount_is_not_zero():
    assert moved(sample_of(cost_usd=[1.0] * 600 + [np.nan] * 400), 500) == []


def test_one_label_value_is_named_among_thousands_unless_it_is_ignored():
    tenants = [f"t{number}" for number in np.random.default_rng(0).integers(0, 3000, 4000)]
    tenants[-100:] = ["acme"] * 100
    sample = sample_of(
        indicators=[[MetricSeries("labels", "tenant", tenant)] for tenant in tenants]
    )
    assert moved(sample, 3500) == [
        'The share of conversations labelled tenant = "acme" rose from 0.0% to 20.0%.'
    ]
    assert moved(sample, 3500, ignore=("labels.ten*",)) == []


def test_a_small_baseline_is_not_taken_as_exact():
    indicators = [[]] * 30 + [[MetricSeries("tools", "refund", "1")]] * 400 + [[]] * 3600
    assert moved(sample_of(indicators=indicators), 30, alpha=0.05) == []


def test_many_metrics_share_one_chance_of_a_false_alarm():
    random = np.random.default_rng(0)
    has = random.random((600, 300)) < 0.5
    sample = sample_of(
        indicators=[[MetricSeries("tools", str(t), "1") for t in row.nonzero()[0]] for row in has]
    )
    settings = DriftSettings(min_share_change=0)
    draws = random.integers(0, 600, (100, 2, 200))
    assert sum(compare(sample, *draw, settings, 0.05).has_drift for draw in draws) <= 5
