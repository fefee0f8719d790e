import numpy as np
import pytest

from benchmarks.drift_simulation import Pool, Stream
from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import schedule
from shadowloop.server.drift.schedule import DAY_S, ConversationTimeline
from tests.support.drifting import sample_of

HOUR_S = 3600
SHORT_OR_LONG = Pool(sample_of(steps=[2, 9]), np.array([0]), np.array([1]))


def stream(is_long, days=20, runs_a_day=5000):
    at_s = np.arange(0, days * DAY_S, DAY_S / runs_a_day) + 1
    everyone = np.ones(len(at_s), bool)
    timeline = ConversationTimeline(
        at_s, np.random.default_rng(0).random(len(at_s)), everyone, everyone
    )
    return Stream(SHORT_OR_LONG, timeline, is_long(at_s).astype(np.intp))


def test_a_change_is_noticed_long_before_it_fills_the_window_and_becomes_the_baseline():
    changed = stream(lambda at_s: at_s > 9 * DAY_S)
    assert changed.moved(9 * DAY_S) == []
    [shift] = changed.moved(9 * DAY_S + 900)
    assert shift.sentence == "The median number of steps rose from 2 to 9."
    assert changed.moved(11 * DAY_S)
    assert changed.moved(14 * DAY_S) == []


def test_drift_resolves_when_traffic_returns_though_the_long_windows_still_hold_it():
    changed = stream(lambda at_s: (at_s > 9 * DAY_S) & (at_s < 9.5 * DAY_S))
    assert changed.moved(9.5 * DAY_S)
    assert not any(changed.moved(9.5 * DAY_S + hours * HOUR_S) for hours in (0.5, 2, 9, 20))


def test_an_incident_in_the_trailing_baseline_does_not_make_normal_traffic_drift():
    past = stream(lambda at_s: (at_s > 8 * DAY_S) & (at_s < 10 * DAY_S))
    assert not any(past.moved(day * DAY_S) for day in (10.5, 11, 12, 14, 16, 18))


def test_a_daily_cycle_is_no_drift_but_its_night_by_day_is():
    cycle = stream(lambda at_s: (at_s % DAY_S < 4 * HOUR_S) | (at_s > 9.5 * DAY_S))
    assert not any(cycle.moved(now_s) for now_s in np.arange(8.5 * DAY_S, 9.5 * DAY_S, 1200))
    assert cycle.moved(9.5 * DAY_S + 900)


def test_reading_often_adds_no_tests_and_a_day_spends_its_share_of_false_alarms():
    timeline, settings = stream(np.zeros_like).timeline, DriftSettings(days_per_false_alarm=50)
    spent = {
        (test.recent_period.since, test.recent_period.until): test.alpha
        for now_s in np.arange(9 * DAY_S, 10 * DAY_S, 97)
        for test in schedule.tests_by_clock(timeline, settings, now_s)
    }
    assert len(spent) == 288 + 96 + 24 + 12
    assert sum(spent.values()) == pytest.approx(1 / 50)


def test_tests_by_order_share_one_chance_however_long_they_go_on():
    traffic = stream(np.zeros_like, days=1)
    due = [schedule.tests_by_order(traffic.first(count), DriftSettings()) for count in range(2000)]
    assert [bool(tests) for tests in due] == [False] * 60 + [True] * 1940
    assert sum(test.alpha for tests in due for test in tests) < 0.05


def test_a_test_takes_a_bounded_number_of_conversations():
    timeline = stream(np.zeros_like, days=9, runs_a_day=100_000).timeline
    longest = schedule.tests_by_clock(timeline, DriftSettings(), 9 * DAY_S)[-1]
    assert (len(longest.baseline), len(longest.recent)) == (4000, 4000)
    assert longest.recent_period.conversations == pytest.approx(100_000, abs=1)
