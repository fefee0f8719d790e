import json
import subprocess
import threading

import pytest

from tests.support.chats import calls, says, usage
from tests.support.processes import COMMAND, shadowloop
from tests.support.suites import model_candidate, refund_case, write_suite
from tests.support.workspace import Workspace

RESULTS = [
    "SELECT * EXCLUDE (duration_s) FROM replay_trials ORDER BY run_id",
    "SELECT * EXCLUDE (duration_s) FROM replay_turns ORDER BY run_id, turn",
    "SELECT run_id, step, tool, arguments, result, fault FROM tool_calls ORDER BY run_id, position",
]


def clerk(body):
    """Its answer goes by the request alone. It retries a failed call once, and is wrong on A3."""
    messages = body["messages"]
    asked = [message["content"] for message in messages if message["role"] == "user"]
    order, last = asked[0].split()[2], messages[-1]
    tries = [message["role"] for message in messages[::-1]].index("user") // 2
    if last["role"] == "tool" and (
        tries > 1 or last["content"] in ('{"price": 25}', "refunded", "ok")
    ):
        return says("Shall I?" if len(asked) == 1 else "That is all.", usage=usage(100, 1))
    refund = ("refund", {"order_id": order, "amount": 99 if order == "A3" else 25})
    return calls(
        ("get_order", {"order_id": order}) if len(asked) == 1 else refund, usage=usage(100, 1)
    )


def _untimed(done):
    board = json.loads(done.stdout)
    [scored] = board["candidates"]
    shares = {name: score for name, score in scored["scores"].items() if score["unit"] == "share"}
    return board["replay"]["replay_id"], {**scored, "scores": shares}


@pytest.fixture
def suite(tmp_path):
    cases = [refund_case(f"A{number}") for number in range(1, 6)]
    cases.append(refund_case("A6", split="holdout"))
    write_suite(tmp_path / "suite", cases)


def test_a_replay_killed_halfway_resumes_to_the_results_of_an_unbroken_one(
    suite, workspace, models, tmp_path
):
    unbroken = Workspace(tmp_path / "unbroken")
    command = ["replay", "--trials", "2", "--with", "faults,typos", "--concurrency", "3", "--json"]
    for place in (workspace, unbroken):
        place.configure(model_candidate(models))
    models.answer = clerk
    whole = shadowloop(*command, *unbroken.options)
    needed, halfway = len(models.requests), threading.Event()

    def until_halfway(body):
        if len(models.requests) >= needed * 1.5:
            halfway.set()
        return clerk(body)

    models.answer = until_halfway
    with subprocess.Popen([*COMMAND, *command, *map(str, workspace.options)]) as process:
        assert halfway.wait(120)
        process.kill()
    assert (
        0
        < workspace.value("SELECT count(*) FROM replay_trials")
        < unbroken.value("SELECT count(*) FROM replay_trials")
    )
    resumed = shadowloop(*command, *workspace.options)

    for query in RESULTS:
        assert workspace.rows(query) == unbroken.rows(query)
    assert unbroken.rows(
        "SELECT case_id, count_if(passed) FROM replay_trials WHERE kind = 'clean' GROUP BY 1 ORDER BY 1"
    ) == [("case-A1", 2), ("case-A2", 2), ("case-A3", 0), ("case-A4", 2), ("case-A5", 2)]
    assert unbroken.value("SELECT sum(faults) FROM replay_trials") > 0
    # Three turns were under way, of at most three steps each.
    assert len(models.requests) - 2 * needed <= 9
    assert _untimed(resumed) == _untimed(whole)


def test_a_spent_budget_exits_3_and_a_screened_out_candidate_is_never_called(
    suite, workspace, models
):
    public = "[agents.support.replay.scores.benchmarks.exam]\nminimum = 50\n"
    public += "scores = { mini = 60, weak = 40 }\n"
    workspace.configure(model_candidate(models) + model_candidate(models, "weak") + public)
    models.answer = clerk

    limits = ["--trials", 1, "--concurrency", 1, "--budget-usd", 0.07]
    done = shadowloop("replay", *limits, *workspace.options, status=3)

    assert [request["model"] for request in models.requests] == [
        "mini"
    ] * 6  # 4 a trial, $0.01 each
    assert "1 of 5 trials done, for $0.0600" in done.stderr
    assert done.stdout.startswith("undecided: 4 of 5 trials did not finish")
    assert "40 on exam is below the minimum of 50" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--with", "fault"], 'not "fault"'),
        (["--junit", "missing/junit.xml"], "its folder does not exist"),
    ],
)
def test_a_mistake_is_named_before_anything_is_paid_for(
    suite, workspace, models, arguments, message
):
    workspace.configure(model_candidate(models))

    done = shadowloop("replay", *arguments, *workspace.options, status=2)

    assert message in done.stderr and not models.requests
