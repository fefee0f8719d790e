import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.stats import betting
from shadowloop.server.stats.betting import BettingTest

LOWEST = st.sampled_from([0.0, -1.0])
HUNDREDTHS = st.integers(0, 100).map(lambda number: number / 100)
LIMITS = st.integers(1, 99).map(lambda number: number / 100)


@st.composite
def tallies(draw):
    lowest = draw(LOWEST)
    seen = draw(
        st.lists(st.tuples(HUNDREDTHS, LIMITS, st.integers(1, 300)), min_size=1, max_size=5)
    )
    places, weights, counts = map(np.array, zip(*seen, strict=True))
    amounts = (lowest + places * (1 - lowest)) * weights
    return BettingTest.of(np.repeat(amounts, counts), np.repeat(weights, counts), lowest)


def coin(heads, tosses):
    return BettingTest.of((np.arange(tosses) < heads) * 1.0, np.ones(tosses), 0.0)


@given(st.lists(st.tuples(st.integers(-100, 100), st.integers(1, 100)), min_size=1))
def test_a_betting_test_keeps_the_rate_of_what_it_was_made_of(seen):
    amounts = [part * weight / 10_000 for part, weight in seen]
    weights = [weight / 100 for _, weight in seen]
    observations = BettingTest.of(np.array(amounts), np.array(weights), -1.0)

    assert observations.counts.sum() == len(seen)
    assert observations.rate == pytest.approx(sum(amounts) / sum(weights), abs=1e-9)


@given(tallies())
def test_no_stake_gains_on_average_by_betting_against_the_true_rate(observations):
    """This is what makes every reading valid, however many there are."""
    if not observations.lowest + 1e-3 < observations.rate < 1 - 1e-3:
        return
    singles = [
        BettingTest(np.array([amount]), np.array([weight]), np.ones(1), observations.lowest)
        for amount, weight in zip(observations.amounts, observations.weights, strict=True)
    ]
    mirrored_rate = 1 + observations.lowest - observations.rate
    for each_alone, rate in (
        (singles, observations.rate),
        ([*map(BettingTest.mirrored, singles)], mirrored_rate),
    ):
        wealth = np.exp([betting.log_wealth(alone, rate) for alone in each_alone])
        assert np.average(wealth, axis=0, weights=observations.counts) == pytest.approx(1)


@given(tallies(), LIMITS)
def test_the_bounds_hold_the_rate_and_agree_with_the_tests(observations, limit):
    low, high = betting.lower_bound(observations, 0.05), betting.upper_bound(observations, 0.05)

    assert observations.lowest <= low <= observations.rate + 1e-9 <= high + 2e-9
    assert high <= 1
    if min(abs(limit - low), abs(limit - high)) > 1e-5:
        assert betting.is_below(observations, limit, 0.05) == (high < limit)
        assert betting.is_above(observations, limit, 0.05) == (low > limit)


@pytest.mark.parametrize(("is_shown", "rate"), [(betting.is_below, 0.05), (betting.is_above, 0.2)])
def test_the_exact_chance_of_ever_being_wrong_is_under_alpha(is_shown, rate):
    undecided = np.ones(1)  # by the number of heads
    for tosses in range(1, 251):
        undecided = np.convolve(undecided, [1 - rate, rate])
        for heads in np.flatnonzero(undecided > 1e-7):
            if is_shown(coin(heads, tosses), rate, 0.05):
                undecided[heads] = 0

    assert 0.005 < 1 - undecided.sum() < 0.05


def test_the_growth_that_is_foretold_is_the_least_that_decides():
    growth = betting.growth_until(lambda times: betting.is_below(coin(1, 50), 0.05, 0.05, times))
    times = int(np.ceil(growth))

    assert betting.is_below(coin(times, 50 * times), 0.05, 0.05)
    assert not betting.is_below(coin(times - 1, 50 * (times - 1)), 0.05, 0.05)
    assert (
        betting.growth_until(lambda times: betting.is_below(coin(3, 50), 0.05, 0.05, times)) is None
    )
