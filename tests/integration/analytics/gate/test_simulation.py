from dataclasses import replace

import pytest

from benchmarks.gate_simulation import AT_LIMITS, Scenario, Simulation

ROLLOUTS = 40


def verdicts(simulation, rollouts):
    rulings = (simulation.rollout(seed) for seed in range(rollouts))
    return [each.verdict if each else "hold" for each in rulings]


@pytest.mark.parametrize("scenario", AT_LIMITS, ids=lambda each: each.name)
def test_a_gate_that_is_read_after_every_run_is_seldom_wrong_at_a_limit(scenario, tmp_path):
    seen = verdicts(Simulation(replace(scenario, conversations=300), tmp_path), ROLLOUTS)

    assert seen.count("promote") <= 0.05 * ROLLOUTS
    assert seen.count("reject") <= 0.05 * ROLLOUTS


def test_the_simulation_catches_a_gate_that_counts_open_conversations(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gate_simulation.BETWEEN_CONVERSATIONS_S", 1)
    scenario = Scenario("", rate=0.2, conversations=400)
    (tmp_path / "hasty").mkdir()

    assert verdicts(Simulation(scenario, tmp_path / "hasty", settle_after_s=0), 1) == ["promote"]
    assert "promote" not in verdicts(Simulation(scenario, tmp_path), 10)


@pytest.mark.parametrize("rate", [0.0, 0.6])
def test_the_shortcut_changes_no_ruling(rate, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gate_simulation.BETWEEN_CONVERSATIONS_S", 900)
    simulation = Simulation(Scenario("", rate=rate, conversations=120), tmp_path)
    ruling = simulation.rollout(0)

    assert ruling is not None
    assert ruling == simulation.rollout(0, shortcut=False)


@pytest.mark.parametrize("floor", [None, 0.0], ids=["no control", "a control"])
@pytest.mark.parametrize(("only", "most"), [("divergence", 110), (None, 500)])
def test_a_candidate_that_never_diverges_is_soon_promoted(floor, only, most, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gate_simulation.BETWEEN_CONVERSATIONS_S", 900)
    ruling = Simulation(Scenario("", floor=floor, only=only), tmp_path).rollout(0)

    assert ruling.verdict == "promote"
    assert 59 <= ruling.conversations.evidence <= most  # 0.95 ** 58 is still above alpha
