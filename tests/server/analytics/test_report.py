import random
from datetime import UTC, datetime

import pandas as pd
import pytest

import shadowloop as sl
from shadowloop.server.analytics.links import parse_since
from shadowloop.server.report.agents import assertions
from shadowloop.server.stats.intervals import clustered_interval
from tests.support.chats import calls, result, says, transcript, usage, user
from tests.support.otlp import agent, chat, span, tool


def interval(clusters):
    products = [
        sum(a * b for a, b in pairs)
        for pairs in ([(d, d) for d, _ in clusters], clusters, [(n, n) for _, n in clusters])
    ]
    return clustered_interval(
        sum(d for d, _ in clusters), sum(n for _, n in clusters), len(clusters), products
    )


def test_independent_pairs_get_wilsons_interval():
    assert interval([(1, 1)] * 20 + [(0, 1)] * 80) == pytest.approx((0.1334, 0.2888), abs=1e-4)
    assert interval([(0, 1)] * 10) == pytest.approx((0, 0.2775), abs=1e-4)


def test_the_interval_holds_the_true_rate_when_steps_come_in_alike_cases():
    chance = random.Random(1)
    held = 0
    for _ in range(500):
        rates = [chance.betavariate(0.4, 1.6) for _ in range(60)]  # their mean is 0.2
        low, high = interval(
            [(sum(chance.random() < rate for _ in range(15)), 15) for rate in rates]
        )
        held += low <= 0.2 <= high
    assert 0.92 <= held / 500 <= 0.98


@pytest.fixture
def compared(workspace):
    """In 10 cases v2 refunds another amount twice and cancels once; the control differs once."""
    refund = ("refund", {"amount": 5})
    v2 = [[("refund", {"amount": 6})]] * 2 + [[refund, ("cancel", {})]] + [[refund]] * 7
    workspace.add_transcripts(
        *(transcript(refund, case=n, trial=0, success=True) for n in range(10)),
        *(transcript(*[refund] * min(n, 1), case=n, trial=1) for n in range(10)),
        *(transcript(*v2[n], case=n, version="v2", success=n > 2) for n in range(10)),
    )
    return workspace


def test_divergence_stands_beside_its_noise_floor(compared):
    [support] = compared.report()["agents"]
    candidate, control = support["divergence"]

    assert (
        candidate["candidate"],
        candidate["rate"],
        candidate["noise_floor"],
        control["rate"],
    ) == ("v2", 0.3, 0.1, 0.1)
    assert candidate["kinds"] == {
        "same": 7,
        "arguments": 2,
        "tool": 1,
        "action": 0,
        "failed": 0,
        "reply": 0,
    }
    assert candidate["by_tool"] == [
        {"tool": "refund", "pairs": 10, "diverged": 2, "rate": 0.2, "noise_floor": 0.1},
        {"tool": "cancel", "pairs": 1, "diverged": 1, "rate": 1.0, "noise_floor": None},
    ]
    assert candidate["by_turn"] == [
        {"turns": "1", "pairs": 10, "diverged": 3, "rate": 0.3, "noise_floor": 0.1}
    ]
    assert [example["kind"] for example in candidate["examples"]] == [
        "arguments",
        "tool",
        "arguments",
    ]
    assert candidate["examples"][0]["extra"] == [{"tool": "refund", "arguments": {"amount": 6}}]
    assert [
        (version["version"], version["runs"], version["success_rate"])
        for version in support["versions"]
    ] == [("v1", 20, 1.0), ("v2", 10, 0.7)]


def test_a_failed_control_does_not_raise_the_floor_but_a_failed_candidate_counts(workspace):
    silent = [user("x")]
    workspace.add_transcripts(
        transcript(case="a", trial=0),
        transcript(case="a", trial=1, messages=silent),
        transcript(case="a", version="v2", messages=silent),
    )

    assert [pair["rate"] for pair in workspace.report()["agents"][0]["divergence"]] == [1.0, 0.0]


def test_tail_latency_of_runs_steps_and_tools(workspace):
    for n in range(1, 102):
        trace = f"{n:032x}"
        workspace.add_spans(
            span(1, 0, 0, 3 * n, agent(), trace=trace),
            span(2, 1, 0, n, chat(), trace=trace),
            span(3, 1, n, 2 * n, tool("t"), trace=trace),
        )

    tails = {
        row["measure"]: [row[f"p{q}_s"] for q in (50, 95, 99)]
        for row in workspace.report()["agents"][0]["latency"]
    }
    assert tails == {
        "run": pytest.approx([153, 288, 300]),
        "step": pytest.approx([102, 192, 200]),
        "tool": pytest.approx([51, 96, 100]),
    }


def test_context_growth_and_what_caused_it(workspace):
    messages = [
        user("x"),
        calls(("small", {}), usage=usage(100)),
        result("y" * 40),
        calls(("dump", {}), usage=usage(120)),
        result("y" * 80_000),
        says("z", usage=usage(20_130)),
    ]
    workspace.add_transcripts(transcript(messages=messages))

    [support] = workspace.report()["agents"]
    assert [(row["step"], row["p50_tokens"]) for row in support["context_by_step"]] == [
        (1, 100),
        (2, 120),
        (3, 20_130),
    ]
    assert [(row["tool"], row["tokens"]) for row in support["context_by_tool"]] == [
        ("dump", 20_000),
        ("small", 10),
    ]
    assert [(row["rule"], row["runs"], row["stopped"]) for row in support["trips"]] == [
        ("context_growth", 1, 0)
    ]


def test_filters_by_agent_and_time(workspace):
    workspace.add_transcripts(
        transcript(agent="old", messages=[says("x", timestamp="2020-01-01T00:00:00Z")]),
        transcript(agent="new"),
    )

    assert [agent["agent"] for agent in workspace.report(since=parse_since("24h"))["agents"]] == [
        "new"
    ]
    assert [agent["agent"] for agent in workspace.report(agent="old")["agents"]] == ["old"]
    with pytest.raises(
        sl.ShadowloopError, match='"nwe" has no runs, among 2 in the store; did you mean "new"'
    ):
        workspace.report(agent="nwe")


@pytest.mark.parametrize(
    "typed", ["24h", "1D", "1 day", "1440m", "1440 mins", "2026-01-30", "2026-01-30T01:00+01:00"]
)
def test_ways_of_writing_a_start(typed):
    assert parse_since(typed, datetime(2026, 1, 31, tzinfo=UTC)) == datetime(
        2026, 1, 30, tzinfo=UTC
    )


@pytest.mark.parametrize("typed", ["24", "1 month", "01/02/2026", "99999999999d"])
def test_an_unclear_start_is_refused(typed):
    with pytest.raises(sl.ShadowloopError, match="write 90m"):
        parse_since(typed)


def test_a_misspelt_agent_or_reference_is_said(compared):
    compared.configure(
        '[agents.suport.candidates.c]\nmodel = "m"\n[agents.support]\nreference = "V1"'
    )

    first, second = compared.report()["notes"]
    assert 'agent "suport" has no runs, among 30 in the store; did you mean "support"?' in first
    assert 'reference "V1"' in second
    assert "30 runs of v1, v2" in second


def test_frames_hold_the_views_and_the_report(compared):
    store = sl.open(compared.store.root, compared.config_file)

    assert [
        len(frame)
        for frame in (store.runs(), store.comparisons(), store.findings(), store.shadow_steps())
    ] == [30, 20, 0, 0]
    assert (len(store.steps()), len(store.tool_calls())) == (60, 30)
    assert store.runs()["trial"].dtype == pd.Int64Dtype()
    assert store.sql("SELECT sum(steps) FROM runs WHERE version = ?", ["v2"]).iloc[0, 0] == 21
    assert store.report()["divergence"]["rate"].tolist() == [0.3, 0.1]


@pytest.mark.parametrize(
    "query",
    [
        "DROP VIEW runs",
        "SELECT 1; SELECT 2",
        "COPY runs TO 'out.csv'",
        "FROM read_text('settings.toml')",
        "SELECT nothing FROM runs",
        "",
    ],
)
def test_a_query_is_one_select_on_the_views(workspace, query):
    with pytest.raises(sl.ShadowloopError, match=r"one SELECT|Permission Error|not found"):
        workspace.rows(query)


def test_a_warning_is_listed_but_is_not_one_of_a_versions_trips(workspace):
    workspace.add_transcripts(
        transcript(messages=[user("x"), says("cut o", finish_reason="length")])
    )

    [support] = workspace.report()["agents"]
    assert [row["rule"] for row in support["trips"]] == ["truncated_reply"]
    assert support["versions"][0]["tripped_runs"] == 0


def test_assertions_are_counted_by_run_with_a_failed_one_as_the_example(workspace):
    workspace.configure('[[agents.support.assertions.order]]\nfirst = "get"\nthen = "refund"')
    twice = [("refund", {"n": 1}), ("refund", {"n": 2})]
    workspace.add_transcripts(
        *(transcript(*twice, case=n, success=label) for n, label in enumerate([True, False, None])),
        transcript(("get", {}), *twice, case=3, success=True),
    )
    [agent] = workspace.report()["agents"]
    [row] = [assertion for assertion in agent["assertions"] if assertion["rule"] == "order"]
    counts = ("runs", "share_of_runs", "labelled_runs", "successful")
    assert [row[name] for name in counts] == [3, 0.75, 2, 1]
    assert row["example_run_id"] == workspace.value("SELECT run_id FROM runs WHERE NOT success")
    assert agent["trips"] == []
    judged = assertions({"assertions": [{**row, "judge_model": "judge-1"}]})
    assert judged.columns[1].cell(judged.rows[0]) == "order (model-labelled by judge-1)"
