import json

from tests.support.chats import says
from tests.support.suites import as_recorded, model_candidate, play, refund_case

TRIALS = "SELECT candidate, trial, passed, completed, failures FROM replay_trials ORDER BY ALL"


def test_each_candidate_plays_each_case_k_times_and_is_graded(workspace, models):
    case = refund_case()
    workspace.configure(model_candidate(models, "good") + model_candidate(models, "lazy"))
    recorded = as_recorded(case)
    models.answer = lambda body: recorded(body) if body["model"] == "good" else says("Sorry.")

    _, tally = play(workspace, case, trials=2)

    missed = {
        "criterion": "writes",
        "detail": 'missed refund {"amount":25,"order_id":"A17"}',
        "turn": 2,
    }
    assert [(*row[:4], json.loads(row[4])) for row in workspace.rows(TRIALS)] == [
        ("good", 0, True, True, []),
        ("good", 1, True, True, []),
        ("lazy", 0, False, False, [missed]),
        ("lazy", 1, False, False, [missed]),
    ]
    assert (tally.finished, tally.planned, tally.stopped) == (4, 4, None)
    assert (
        workspace.rows(
            "SELECT source, steps, tool_calls, success, round(cost_usd, 6) FROM runs WHERE version = 'good'"
        )
        == [("replay", 4, 2, True, 0.04)] * 2
    )
    assert workspace.value("SELECT count(*) FROM comparisons") == 0
