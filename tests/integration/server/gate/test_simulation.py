from dataclasses import replace

import numpy as np
import pytest

from benchmarks import gate_simulation as simulation
from shadowloop.server.gate.decision import verdict_of
from shadowloop.server.stats import betting

ROLLOUTS = 12
MAX_WRONG = 2  # At 5%, more than this comes up in one scenario of fifty.


@pytest.fixture(autouse=True)
def _fewer_looks(monkeypatch):
    monkeypatch.setattr(simulation, "BETWEEN_LOOKS", 1.5)


def wrong(play, scenario):
    return sum(play(scenario, seed)[0] != "hold" for seed in range(ROLLOUTS))


@pytest.mark.parametrize("scenario", simulation.AT_LIMITS, ids=lambda scenario: scenario.name)
def test_a_gate_that_is_read_again_and_again_is_seldom_wrong_at_a_limit(scenario):
    assert wrong(simulation.rollout, replace(scenario, conversations=300)) <= MAX_WRONG


@pytest.mark.parametrize(
    "scenario", simulation.REVIEWED_AT_THE_LIMIT, ids=lambda scenario: scenario.name
)
def test_neither_a_biased_judge_nor_a_choosy_reviewer_makes_it_wrong(scenario):
    smaller = replace(scenario, conversations=600, reviews=200)

    assert wrong(simulation.reviewed_rollout, smaller) <= MAX_WRONG


def test_the_simulation_catches_a_test_that_is_too_eager(monkeypatch):
    for name in ("_LOG_PRIOR", "_LOG_PRIOR_MIRRORED"):
        monkeypatch.setattr(betting, name, getattr(betting, name) + np.log(25))

    assert (
        wrong(simulation.rollout, replace(simulation.AT_LIMITS[0], conversations=300)) > MAX_WRONG
    )


def test_an_identical_candidate_is_promoted_by_180_conversations_with_one_draw_each():
    table, model_calls = simulation.play(simulation.AWAY_FROM_LIMITS[0], seed=0)
    verdicts = [verdict_of(simulation.assess(table.slice(0, count))) for count in (148, 180)]

    assert verdicts == ["hold", "promote"]  # 0.98 ** 148 is still above alpha.
    assert set(model_calls) == {2}


def test_a_reworded_candidate_is_promoted_within_100_reviews(monkeypatch):
    monkeypatch.setattr(simulation, "BETWEEN_LOOKS", 1.1)
    harmless = replace(simulation.REVIEWED_AWAY_FROM_IT[0], conversations=200)
    verdict, reviews = simulation.reviewed_rollout(harmless, seed=0)

    assert verdict == "promote"
    assert 59 <= reviews <= 100  # 0.95 ** 58 is still above alpha.


def test_at_the_airlines_noise_verdicts_come_soon(data, monkeypatch):
    monkeypatch.setattr(simulation, "BETWEEN_LOOKS", 1.15)
    equal, drops, _ = (
        replace(scenario, conversations=900) for scenario in simulation.airline_scenarios(data)
    )
    for scenario, right, most in ((equal, "promote", 300), (drops, "reject", 60)):
        verdicts, counts, _ = zip(*(simulation.rollout(scenario, n) for n in range(9)), strict=True)
        assert set(verdicts) <= {right, "hold"}
        assert np.median(counts) <= most
