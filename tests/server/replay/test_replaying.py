import json

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.analytics.browsing.timeline import read_timeline
from shadowloop.server.report.replay_summary import scope
from shadowloop.server.scores.query import read_scores
from tests.support.chats import calls, says, usage
from tests.support.model_server import Raw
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


@pytest.fixture
def case(workspace, models):
    workspace.configure(model_candidate(models))
    case = refund_case()
    models.answer = as_recorded(case)
    return case


def test_a_turn_starts_from_the_recorded_history_whatever_the_candidate_said(
    workspace, models, case
):
    models.answer = lambda body: says("Hm.")

    play(workspace, case)

    first, second = models.requests
    assert [tool["function"]["name"] for tool in first["tools"]] == ["get_order", "refund"]
    assert [(message["role"], message["content"]) for message in second["messages"]] == [
        ("system", "Help the customer."),
        ("user", "My order A17 arrived broken."),
        ("assistant", None),
        ("tool", '{"price": 25}'),
        ("assistant", "Shall I refund $25 for A17?"),
        ("user", "Yes, please."),
    ]


def test_calls_that_the_recording_lacks_are_improvised_and_shown(workspace, models, case):
    models.answer_in_turn(
        calls(("get_order", {"order_id": "a17"})),
        says("Shall I?"),
        calls(("refund", {"order_id": "A17", "amount": 30})),
        says("Thank you."),
    )

    play(workspace, case)

    [trial] = workspace.dicts("FROM replay_trials")
    assert (trial["passed"], trial["improvised_reads"]) == (False, 1)
    timeline = read_timeline(workspace.warehouse, trial["run_id"])
    assert [(failure.detail.split()[0], failure.turn) for failure in timeline.unmet] == [
        ("missed", 2),
        ("extra", 2),
    ]
    assert [call.result.text for step in timeline.steps for call in step.calls] == [
        "Error: nothing was found",
        "ok",
    ]
    assert (timeline.steps[2].user.text, timeline.steps[3].reply.text) == (
        "Yes, please.",
        "Thank you.",
    )
    assert workspace.rows("SELECT turn, correct FROM replay_turns ORDER BY 1") == [
        (1, True),
        (2, False),
    ]


def test_only_new_trials_are_paid_for_and_edited_criteria_regrade_the_old(workspace, models, case):
    play(workspace, case)
    stricter = refund_case(criteria={"max_cost_usd": 0.03})

    replay_id, tally = play(workspace, stricter, trials=2)

    assert (len(models.requests), round(tally.spent_usd, 6)) == (8, 0.08)
    assert (
        workspace.rows(
            f"SELECT failures ->> '$[0].detail' FROM replay_trials WHERE replay_id = '{replay_id}'"
        )
        == [("it cost $0.0400 (limit $0.03)",)] * 2
    )


def test_the_budget_stops_a_replay_and_counts_what_it_spent_before(workspace, models, case):
    """A turn costs $0.02, and a trial has two."""
    _, tally = play(workspace, case, trials=4, budget_usd=0.05, concurrency=1)
    assert tally.finished == 1
    assert (
        "$0.0400 of the budget of $0.05 is spent; to raise it, give --budget-usd" in tally.stopped
    )

    play(workspace, case, trials=4, budget_usd=0.05)
    assert len(models.requests) == 4

    _, tally = play(workspace, case, trials=4, budget_usd=1)
    assert (tally.finished, tally.stopped, len(models.requests)) == (4, None, 16)


def test_a_turn_that_the_budget_cuts_short_is_no_failure_and_is_paid_once(workspace, models, case):
    recorded = as_recorded(case)
    models.answer = lambda body: recorded(body) | {"usage": usage(10_000, 0)}  # $1 a step

    for _ in range(2):
        play(workspace, case, budget_usd=1.5)

    assert len(models.requests) == 1
    assert workspace.rows("SELECT passed, turns, charged_usd FROM replay_trials") == [(None, 0, 1)]


def test_an_unpriced_model_has_the_default_budget_and_an_unknown_cost(workspace, models, case):
    workspace.configure(model_candidate(models).partition("[prices")[0])
    recorded = as_recorded(case)
    models.answer = lambda body: recorded(body) | {"usage": usage(50_000, 2_000)}  # $0.90 a step

    replay_id, tally = play(workspace, case, trials=8)

    assert (len(models.requests), tally.spent_usd) == (22, pytest.approx(19.8))
    assert '"mini" has no known price' in tally.stopped
    said = scope(read_scores(workspace.warehouse, replay_id).replay)
    assert said.endswith("at an unknown cost that counts as $19.80 against the budget.")

    workspace.configure(model_candidate(models).replace("input = 100", "input = 0"))
    assert play(workspace, case, trials=8)[1].finished == 8


def test_a_candidate_that_never_answers_is_stopped_and_can_be_retried(workspace, models, case):
    models.answer = lambda body: Raw(401)
    _, tally = play(workspace, case, trials=8, concurrency=1)
    assert "mini answered none of 10 turns (HTTP 401" in tally.stopped
    assert len(models.requests) == 10

    models.answer = as_recorded(case)
    play(workspace, case, trials=8)
    assert workspace.value("SELECT count_if(passed) FROM replay_trials") == 3
    play(workspace, case, trials=8, retry_failed=True)
    assert workspace.rows("SELECT count_if(passed), sum(turns) FROM replay_trials") == [(8, 16)]


def test_a_misspelt_candidate_is_named(workspace, case):
    with pytest.raises(InputError, match='no candidate "mni"; did you mean "mini"'):
        play(workspace, case, candidates=["mni"])
    with pytest.raises(InputError, match='no candidate "v2"; its candidates are mini'):
        play(workspace, case, candidates=["v2"])


@pytest.mark.parametrize(
    ("effect", "closing", "failures"),
    [
        ("write", [], []),
        ("handoff", [], []),
        ("handoff", [{"says": "A colleague will help."}], []),
        ("write", [{"says": "It is closed."}], ["the reply is empty"]),
    ],
)
def test_a_turn_may_end_in_silence_after_a_handoff_or_as_recorded(
    workspace, models, effect, closing, failures
):
    workspace.configure(model_candidate(models))
    steps = [{"calls": [{"tool": "close", "effect": effect, "result": "ok"}]}, *closing]
    case = refund_case(criteria={}, turns=[{"user": "Close my ticket.", "steps": steps}])
    models.answer_in_turn(calls(("close", {})), says(""))

    play(workspace, case)

    found = json.loads(workspace.value("SELECT failures FROM replay_trials"))
    assert [failure["detail"] for failure in found] == failures
