"""Drift on traffic that is drawn from public runs."""

import numpy as np
import pytest

from benchmarks import drift_simulation as simulation


@pytest.fixture(scope="module")
def real_runs(data, tmp_path_factory):
    return simulation.load_runs(data, tmp_path_factory.mktemp("drift"))


@pytest.mark.parametrize(("runs_a_day", "days"), [(1000, 5), (100_000, 1)])
def test_unchanged_real_traffic_raises_no_alarm(real_runs, runs_a_day, days):
    pool = simulation.pool_of(real_runs, "telecom", "fine-tune")
    traffic = simulation.stream_of(pool, runs_a_day, days, np.random.default_rng(0))
    alarms, made = simulation.false_alarms(traffic, days)
    assert alarms == 0
    assert made > 400


@pytest.mark.parametrize("switch", simulation.SWITCHES)
def test_a_real_change_of_model_is_noticed_and_its_rollback_too(real_runs, switch):
    pool = simulation.pool_of(real_runs, *switch)
    noticed, _, resolved = simulation.switch(pool, 1000, np.random.default_rng(0))
    assert 0 < noticed < 500
    assert 0 < resolved < 1000
