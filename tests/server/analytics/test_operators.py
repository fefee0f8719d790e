import pytest

from shadowloop.server.analytics.links import parse_since
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.report import operators
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import says, transcript
from tests.support.workspace import Workspace

REFUND = ("refund", {"n": 5})
DECISIONS = """case,tool,arguments
same,refund,"{""n"": 5}"
any,refund,
amount,refund,"{""n"": 9}"
twice,refund,
twice,refund,
idle,,
swap,close,
rash,,
passed,refund,
"""
AGENT = {
    "same": [("get_order", {}), REFUND],
    "any": [REFUND],
    "amount": [REFUND],
    "twice": [REFUND],
    "idle": [],
    "swap": [REFUND],
    "rash": [("delete_account", {})],
    "passed": [("transfer", {})],
}


def decide(workspace, text):
    path = workspace.folder / "decisions.csv"
    path.write_text(text)
    import_files(workspace.store, [path], "support")


def test_decisions_that_come_first_do_not_become_the_default_reference(workspace):
    decide(workspace, DECISIONS)
    workspace.add_transcripts(transcript(REFUND, case="same"))

    assert workspace.rows("SELECT reference, candidate FROM comparisons") == [("v1", "human")]


def cells(compared):
    return {
        (cell["operator_action"], cell["agent_action"]): (cell["actions"], cell["other_arguments"])
        for cell in compared["confusion"]
    }


@pytest.mark.parametrize("reference", ["human", "v1"])
def test_agreement_is_the_same_whichever_side_is_the_reference(workspace, reference):
    workspace.configure(
        f'[agents.support]\nreference = "{reference}"\nread_tools = ["get_*"]\nhandoff_tools = ["transfer"]'
    )
    workspace.add_transcripts(*(transcript(*made, case=case) for case, made in AGENT.items()))
    decide(workspace, DECISIONS)

    [support] = workspace.report()["agents"]
    [compared] = support["operators"]

    assert (compared["version"], compared["agreement"], compared["agreement_on_tools"]) == (
        "v1",
        3 / 8,
        4 / 8,
    )
    assert (compared["low"], compared["high"]) == pytest.approx((0.137, 0.694), abs=1e-3)
    assert cells(compared) == {
        ("refund", "refund"): (4, 1),
        ("refund", "(nothing)"): (1, 0),
        ("refund", "(handoff)"): (1, 0),
        ("close", "refund"): (1, 0),
        ("(nothing)", "(nothing)"): (1, 0),
        ("(nothing)", "delete_account"): (1, 0),
    }
    assert {row["tool"]: row["examples"][0]["case_id"] for row in compared["never_done"]} == {
        "delete_account": "rash",
        "(handoff)": "passed",
    }
    assert {pattern["parts_at_step"] for pattern in support["divergence"][0]["patterns"]} == {None}
    table = operators.confusion(compared)
    assert [column.cell(table.rows[0]) for column in table.columns][:3] == [
        "1. refund",
        "4 (1)",
        "1",
    ]


def test_a_late_decision_is_as_old_as_the_run_that_it_judges(workspace):
    old = [says("x", timestamp="2020-01-01T00:00:00Z")]
    workspace.add_transcripts(transcript(case="old", messages=old), transcript(case="new"))
    decide(workspace, "case,tool\nold,refund\nnew,\n")

    def agreement(**filters):
        return workspace.report(**filters)["agents"][0]["operators"][0]["agreement"]

    assert (agreement(), agreement(since=parse_since("24h"))) == (0.5, 1.0)


def test_a_candidates_shadows_meet_the_operator_beside_the_live_version(workspace, models):
    workspace.configure(f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"')
    workspace.add_transcripts(transcript(REFUND, case="a"))
    backfill(workspace.warehouse, "support", "mini")
    decide(workspace, "case,tool\na,\n")

    assert [
        (row["version"], row["unit"], row["agreement"])
        for row in workspace.report()["agents"][0]["operators"]
    ] == [("mini", "shadowed trial", 1.0), ("v1", "trial", 0.0)]


def test_cases_that_match_nothing_are_noted(workspace):
    workspace.add_transcripts(transcript(REFUND, case="a"))
    decide(workspace, "case,tool\na,Refund\n0017,\n")

    assert sorted(workspace.report()["notes"]) == [
        'operators decided 1 case of support with no run to compare, such as "0017"',
    ]


@pytest.mark.parametrize("spell", [str.upper, lambda tool: tool.replace("_", " ").title()])
@pytest.mark.parametrize("own", ["cancel_order", "cancelOrder"])
def test_tools_in_another_spelling_give_the_clean_files_result(tmp_path, spell, own):
    rows = [("a", "refund", 5), ("b", own, ""), ("c", "get_order", ""), ("c", "refund", 9)]
    rows += [("d", "refund", 5), ("e", "call_human", "")]

    def operators(name, *spellings):
        (tmp_path / name).mkdir()
        workspace = Workspace(tmp_path / name)
        workspace.configure(
            '[agents.support]\nread_tools = ["get_*"]\nhandoff_tools = ["call_human"]'
        )
        calls = [("refund", {"amount": 5}), (own, {}), ("refund", {"amount": 5}), (own, {})]
        calls.append(("call_human", {}))
        workspace.add_transcripts(
            *(transcript(call, case=case) for case, call in zip("abcde", calls, strict=True))
        )
        for spelt in spellings:
            lines = (f"{case},{spelt(tool)},{amount}\n" for case, tool, amount in rows)
            decide(workspace, "case,tool,amount\n" + "".join(lines))
        return workspace.report()["agents"][0]["operators"]

    clean = operators("clean", str)

    assert (clean[0]["agreement"], clean[0]["never_done"]) == (0.6, [])
    assert operators("other", spell) == operators("both", spell, str) == clean
