"""Every feature agrees on which runs form a trial."""

import pytest

from shadowloop.server.analytics.comparing.pairing import load_pairing
from shadowloop.server.facts.suites import Manifest
from shadowloop.server.replay.suite.traffic import read_traffic
from tests.support.removal import turn_spans

FIRST_TURN = "SELECT run_id FROM runs WHERE conversation_id = '{}' ORDER BY started_at LIMIT 1"


def two_turns(chat, number, second_version, success):
    """Only the first turn has the trial's number, and only the second its outcome."""
    shared = {"shadowloop.case": "refunds", "at_s": 100 * number}
    return [
        *turn_spans(chat, 0, **shared, **{"shadowloop.trial": number}),
        *turn_spans(chat, 1, **shared, version=second_version, **{"shadowloop.success": success}),
    ]


@pytest.fixture(params=["v1", "v2"], ids=["one version", "another version at the second turn"])
def trials(request, workspace):
    workspace.add_spans(
        *two_turns("a", 0, request.param, success=True),
        *two_turns("b", 1, request.param, success=False),
    )
    return workspace


def test_a_suite_draws_whole_trials(trials):
    [case] = read_traffic(trials.warehouse, Manifest(agent="support"), (), 10).pool

    found = [(trial.version, len(trial.run_ids), trial.success) for trial in case.trials]
    assert found == [("v1", 2, True), ("v1", 2, False)]


def test_the_compare_page_shows_whole_trials(trials):
    run_ids = [trials.value(FIRST_TURN.format(chat)) for chat in "ab"]

    pairing = load_pairing(trials.warehouse, *run_ids)

    assert [len(pairing.reference.members), len(pairing.candidate.members)] == [2, 2]


def test_the_report_counts_whole_trials(trials):
    [agent] = trials.report()["agents"]

    pass_k = [(row["version"], row["k"], row["pass_k"]) for row in agent["pass_k"]]
    assert pass_k == [("v1", 1, 0.5), ("v1", 2, 0.0)]
    assert [(pair["candidate"], pair["pairs"]) for pair in agent["divergence"]] == [("v1", 1)]
    assert [(row["step"], row["steps"]) for row in agent["context_by_step"]] == [(1, 2), (2, 2)]
    assert agent["loops"]["overall"]["tasks"] == 2
