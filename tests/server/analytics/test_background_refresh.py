import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.analytics.cache import BackgroundRefresh, TimeAllowance


def pauses_after(allowance, durations_s, every_s=15):
    now_s, pauses_s = 0.0, []
    for duration_s in durations_s:
        pauses_s.append(allowance.spend(now_s, now_s + duration_s))
        now_s += duration_s + max(pauses_s[-1], every_s)
    return pauses_s


@pytest.mark.parametrize("cost_s", [0.5, 3, 5])
def test_work_takes_its_share_of_the_time_however_often_it_is_asked_for(cost_s):
    allowance, now_s, spent_s = TimeAllowance(0.05), 0.0, 0.0
    while now_s < 20_000:
        if allowance.permits(now_s):
            allowance.spend(now_s, now_s + cost_s)
            now_s, spent_s = now_s + cost_s, spent_s + cost_s
        now_s += 1

    assert spent_s == pytest.approx(1000, abs=50)


@given(st.integers(0, 30), st.lists(st.floats(1, 3600), max_size=3))
def test_a_spike_of_load_causes_no_pause(quick_turns, spike_s):
    durations_s = [0.1] * quick_turns + spike_s + [0.1]

    assert set(pauses_after(TimeAllowance(0.05), durations_s)) == {0}


@given(st.lists(st.floats(0, 3600), max_size=40))
def test_no_pause_is_over_the_limit_and_a_quick_turn_ends_them(durations_s):
    *pauses_s, last_s = pauses_after(TimeAllowance(0.05, 60), [*durations_s, 0.1])

    assert max(pauses_s, default=0) <= 60.001
    assert last_s <= 0.1 / 0.05


@pytest.mark.parametrize(("outlasts_failure", "shown"), [(False, None), (True, 6)])
def test_a_failed_reading_is_counted_and_leaves_no_outdated_value(outlasts_failure, shown):
    amounts = iter([1, 0])
    reading = BackgroundRefresh(
        lambda: 6 / next(amounts), lambda: None, 0.05, outlasts_failure=outlasts_failure
    )
    for _ in range(2):
        reading.renew()
        reading.wait()
    reading.close()

    assert (reading.value, reading.failures) == (shown, 1)
