import json

import pytest

from shadowloop.records.runs import Finding, TurnCall, TurnStep, TurnTrace
from shadowloop.server.cli.terminal import ReportPrinter
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.report import pairs
from shadowloop.server.report.query import build_report
from shadowloop.server.web.pages import render_report
from tests.support.chats import calls, result, says, transcript, user

ASKS_FIRST = [
    user("refund"),
    says("Sure?"),
    user("yes"),
    calls(("refund", {"n": 5})),
    result("ok"),
    says("done"),
]
TURNS = (("1",), ("3", "5"))  # the ids of its steps
REFUND = TurnCall(1, "refund", '{"n": 5}', "recorded")
BLOCKED = Finding(1, "blocked_connection", "<b>mail.example:25</b>")


@pytest.fixture
def recorded(workspace):
    workspace.add_transcripts(
        *(transcript(case=case, trial=0, messages=ASKS_FIRST) for case in "abcd")
    )
    return workspace


def store(workspace, case, candidate, definition, step_id, result="answered", **more):
    run_id = workspace.value(f"SELECT run_id FROM runs WHERE case_id = '{case}' AND trial = 0")
    outcome = Outcome(
        run_id=run_id,
        step_id=step_id,
        candidate=candidate,
        definition=definition,
        worker="w",
        result=result,
        started_ns=10**18,
        ended_ns=10**18 + 10**9,
        **more,
    )
    workspace.commit([outcome.as_fact(run_id, None)])


def play(workspace, case, candidate, turn, *made, findings=(), **more):
    played = TurnTrace(TURNS[turn], (TurnStep("m", 10**18, 10**18 + 10**9),), made, findings)
    store(workspace, case, candidate, "whole", TURNS[turn][0], play=played, **more)


@pytest.fixture
def shadowed(recorded):
    """v2 is early in a, right in b, fails in c, and cannot be judged on the second turn of d."""
    play(recorded, "a", "v2", 0, REFUND, findings=(BLOCKED,))
    play(recorded, "a", "v2", 1, REFUND)
    play(recorded, "b", "v2", 0)
    play(recorded, "b", "v2", 1, REFUND)
    play(recorded, "c", "v2", 0)
    play(recorded, "c", "v2", 1, result="failed", reason="KeyError: 'order'")
    play(recorded, "d", "v2", 0)
    play(recorded, "d", "v2", 1, result="skipped", reason="a read was not recorded")
    return recorded


def test_a_run_mode_shadow_has_its_coverage_timing_and_reasons(shadowed):
    report = shadowed.report()
    [support] = report["agents"]
    [pair] = support["divergence"]

    assert pairs.headline(pair).startswith("v2 differs from v1 on 50.0% of 4 mirrored runs")
    floor, coverage, _ = pairs.qualifications(pair)
    assert 'control = "module:function"' in floor
    assert coverage == "Coverage 83.3%: 10 judged of 12 steps chosen."
    assert {pattern["description"] for pattern in pair["patterns"]} == {
        "calls refund a turn early, where v1 replied first",
        "gives no answer: KeyError: 'order'",
    }
    assert [example["error"] for example in pair["examples"]] == [None, "KeyError: 'order'"]
    assert report["notes"][0].endswith("v2 in run mode: KeyError: 'order'")
    assert support["runs"] == 4


def test_attempts_at_side_effects_are_not_trips(shadowed, capsys):
    report = build_report(shadowed.warehouse)
    [support] = report.nested()["agents"]

    assert [
        (row["version"], row["rule"], row["example_case_id"]) for row in support["side_effects"]
    ] == [("v2", "blocked_connection", "a")]
    assert (support["trips"], [row["tripped_runs"] for row in support["versions"]]) == ([], [0, 0])
    ReportPrinter().print(report)
    printed, page = capsys.readouterr().out, render_report(report)
    assert BLOCKED.detail in printed
    assert "&lt;b&gt;mail.example:25" in page
    assert all(
        "calls refund a turn early" in text and "Coverage 83.3%" in text for text in (printed, page)
    )
    assert json.loads(json.dumps(report.nested())) == report.nested()


def test_each_unit_has_its_own_floor(shadowed):
    shadowed.add_transcripts(
        transcript(case="a", trial=1), transcript(case="a", version="v2", messages=ASKS_FIRST)
    )
    for case in "ab":
        play(shadowed, case, "v1", 0, *[REFUND] * (case == "a"))
        store(shadowed, case, "v1", "model", "1", text="Sure?")
    store(shadowed, "a", "mini", "model", "3")

    [support] = shadowed.report()["agents"]

    assert {
        (pair["candidate"], pair["unit"]): (
            pair["pairs"],
            pair["rate"],
            pair["noise_floor"],
            pair["judged_steps"],
        )
        for pair in support["divergence"]
        if not pair["is_control"]
    } == {
        ("v2", "run"): (4, 0.5, 0.5, 10),
        ("v2", "trial"): (1, 0.0, 1.0, None),
        ("mini", "step"): (1, 1.0, 0.0, 1),
    }
    assert {
        row["mode"]: row["count"]
        for row in support["latency"]
        if (row["version"], row["measure"]) == ("v1", "step")
    } == {"run": 2, "step": 2}


def test_replies_are_counted_in_three_values(recorded):
    for case, text in zip("abc", ["I cannot help with that.", "Sure?", "Shall I?"], strict=True):
        store(recorded, case, "mini", "model", "1", text=text)

    [pair] = recorded.report()["agents"][0]["divergence"]

    assert pairs.kinds(pair)["reply"] == 1
    assert pairs.qualifications(pair)[1:] == [
        "Coverage 100.0%: 3 judged of 3 steps chosen, out of 12 recorded.",
        "Replies and prose differ in 1, are the same in 1 and are unknown in 1.",
    ]
    assert "`control`" in pairs.against_floor(pair)
    assert pair["patterns"][0]["description"] == "says something different"
    assert pairs.example_sides(pair["examples"][0], "step") == (
        ["(replied)"],
        ["(replied) I cannot help with that."],
    )
