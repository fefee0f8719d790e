import json
from dataclasses import asdict

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.scores.query import list_replays, read_scores
from tests.support.chats import says
from tests.support.suites import as_recorded, model_candidate, play, refund_case

CASES = [refund_case(f"A{number}") for number in range(7)]
THRESHOLD = "[agents.support.replay.scores.thresholds]\naccuracy = 0.9\n"


def test_a_replay_tells_a_good_candidate_from_a_lazy_one(workspace, models):
    candidates = model_candidate(models, "good") + model_candidate(models, "lazy")
    workspace.configure(candidates + THRESHOLD)
    recorded = as_recorded(*CASES)
    models.answer = lambda body: recorded(body) if body["model"] == "good" else says("Sorry.")
    replay_id, _ = play(workspace, *CASES, trials=2)

    board = read_scores(workspace.warehouse)

    good, lazy = board.candidates
    assert list_replays(workspace.warehouse) == [board.replay]
    assert (board.replay.replay_id, board.replay.planned, board.passed) == (replay_id, 28, False)
    assert (good.candidate, good.verdict, good.failing) == ("good", "pass", ())
    assert lazy.reasons == ("accuracy is 0.0%, but must be at least 90.0%",)
    assert [point.value for point in good.pass_k] == [1, 1]
    assert [(point.label, point.value) for point in lazy.by_turn] == [("1", 1), ("2", 0)]
    assert good.scores["cost_usd"].value == pytest.approx(0.04)
    assert {
        difference.score: difference.better for difference in board.differences
    } == dict.fromkeys(("total", "accuracy", "consistency"), "good")
    failed = workspace.rows(
        "SELECT run_id FROM runs WHERE version = 'lazy' AND case_id = 'case-A0' ORDER BY trial"
    )
    assert lazy.failing[0].criteria == ("writes",)
    assert lazy.failing[0].run_ids == tuple(run_id for (run_id,) in failed)
    json.dumps(asdict(board), default=str, allow_nan=False)


def test_a_replay_cut_short_by_its_budget_does_not_pass(workspace, models):
    workspace.configure(model_candidate(models) + THRESHOLD)
    models.answer = as_recorded(*CASES)
    _, count_by_case = play(workspace, *CASES, budget_usd=0.1, concurrency=1)

    board = read_scores(workspace.warehouse)

    (mini,) = board.candidates
    assert 0 < count_by_case.finished < 7
    assert (mini.trials, mini.unfinished) == (count_by_case.finished, 7 - count_by_case.finished)
    assert (mini.checks[0].passed, mini.verdict, board.passed) == (True, "unfinished", False)


def test_a_store_with_no_replay_says_so(workspace):
    assert list_replays(workspace.warehouse) == []
    with pytest.raises(InputError, match='no replay "abc"'):
        read_scores(workspace.warehouse, "abc")
