from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.analytics.loops.slices import (
    DAY_S,
    TaskLength,
    estimate_reliability,
    project,
)
from shadowloop.server.report.loops import per_step


def simulated(random, reliability, crashing):
    """200 tasks whose steps go wrong independently. Some end in an error at their first fault."""
    planned = random.integers(1, 30, 200)
    fault = random.geometric(1 - reliability, 200)
    crashed = (fault <= planned) & (random.random(200) < crashing)
    kinds = np.where(crashed, "crashed", np.where(fault > planned, "succeeded", "failed"))
    counts = Counter(zip(np.where(crashed, fault, planned), kinds, strict=True))
    return [
        TaskLength(steps, *(counts[steps, kind] for kind in TaskLength._fields[1:]))
        for steps in range(1, 30)
    ]


@pytest.mark.parametrize(("reliability", "crashing"), [(0.9, 0), (0.99, 0), (0.95, 0.5), (0.95, 1)])
def test_the_interval_holds_the_true_reliability_19_times_in_20(reliability, crashing):
    random = np.random.default_rng(5)
    fits = [estimate_reliability(simulated(random, reliability, crashing)) for _ in range(200)]
    assert 0.91 <= np.mean([fit.low <= reliability <= fit.high for fit in fits]) <= 0.99


def test_tasks_of_one_length_give_the_root_of_their_success_rate():
    assert estimate_reliability([TaskLength(10, 60, 40, 0)]).per_step == pytest.approx(0.6**0.1)


def test_failures_that_ignore_length_are_said_not_to_follow_the_curve():
    assert not estimate_reliability(
        [TaskLength(2, 50, 50, 0), TaskLength(20, 50, 50, 0)]
    ).beats_flat_rate
    assert estimate_reliability(
        [TaskLength(2, 90, 10, 0), TaskLength(20, 35, 65, 0)]
    ).beats_flat_rate


@given(
    st.lists(st.builds(TaskLength, st.integers(1, 5000), *[st.integers(0, 10**6)] * 3), min_size=1)
)
def test_the_estimate_lies_in_its_interval_whatever_the_counts(lengths):
    fit = estimate_reliability([run_lengths for run_lengths in lengths if sum(run_lengths[1:])])
    assert fit is None or 0 <= fit.low <= fit.per_step <= fit.high <= 1


def test_no_failure_leaves_room_below_and_is_not_rounded_away():
    fit = estimate_reliability([TaskLength(10, 1000, 0, 0)])
    assert per_step(vars(fit)) == "100% (99.981% to 100%)"  # exp(-1.92 / 10,000 steps)


def test_equal_failures_get_the_exact_poisson_interval():
    ahead = project(10 * 3.0, 10 * 3.0**2, 2 * DAY_S)
    assert (ahead.daily_usd, ahead.yearly_usd) == (15, 15 * 365)
    tabled = (4.795 * 1.5, 18.39 * 1.5)  # for a count of 10
    assert (ahead.daily_low_usd, ahead.daily_high_usd) == pytest.approx(tabled, rel=0.005)
