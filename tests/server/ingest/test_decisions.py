import gzip
import json

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.ingest.importer import import_files, read_file
from tests.support.chats import transcript

HEADER = "case,tool,arguments\n"
ROWS = 'a,refund,"{""to"": ""Zoë; 1,5""}"\nb,,\nc,close,\n'
CLEAN = HEADER + ROWS
REFUND = 'a,refund,"{""n"": 5}"\n'
ACTIONS = "SELECT case_id, tool, arguments FROM runs LEFT JOIN tool_calls USING (run_id) WHERE source = 'human' ORDER BY ALL"


def load(workspace, content, name="decisions.csv", agent="support"):
    path = workspace.folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    import_files(workspace.store, [path], agent, workspace.warehouse.config)


SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\ncase;tool;arguments\na;refund;"{""to"": ""Zoë; 1,5""}"\nb;;\nc;close;\n',
    "tabs.tsv": 'case\ttool\targuments\na\trefund\t{"to": "Zoë; 1,5"}\nb\t\nc\tclose\n',
    "title.csv": 'Decisions, by case and tool,\n"May, 2026",,\n\n' + CLEAN,
    "gaps.csv": HEADER + ",,\n" + ROWS.replace("\n", "\n \n"),
    "typed.csv": 'Note, Arguments, TOOL , Case\nx, "{""to"":\n ""Zoë; 1,5""}", refund, a \n,,,b\n,,close,c',
    "joined.csv": CLEAN.replace("b,,", f"\ufeff{HEADER}b,,"),
    "PACKED.CSV.GZ": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_decisions(tmp_path, name):
    content = SAVED[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    decisions = map(OperatorDecision.of, read_file(tmp_path / name, "support", iter(())))

    assert {
        decision.case: [
            (action.tool, json.loads(action.arguments or "null")) for action in decision.actions
        ]
        for decision in decisions
    } == {"a": [("refund", {"to": "Zoë; 1,5"})], "b": [], "c": [("close", None)]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + ",refund,\n", 'line 5: "case" is empty'),
        (CLEAN + 'd,refund,{"a": [1, 2]}\n', "line 5: the row has 4 cells and the header 3"),
        (CLEAN + "d,refund,amount=5\n", 'line 5: "arguments": not valid JSON.*amount=5'),
        (CLEAN + "d,refund,[5]\n", "line 5: .*write a JSON object"),
        (CLEAN + 'd,,"{""n"": 1}"\n', 'line 5: there are arguments, but "tool" is empty'),
        (CLEAN + 'd,refund,"{\ne,,\n', "line 5: not valid CSV"),
        (CLEAN + "Exported on Monday\n", 'line 5: the row ends before its "tool"'),
        (CLEAN + "d,N/A,\n", 'line 5: "N/A" is no tool'),
        (CLEAN + "NaN,refund,\n", 'line 5: "NaN" is no case'),
        (CLEAN + "1.23457E+11,,\n", "line 5: a spreadsheet rounded"),
        ("Title\n" + HEADER + 'a,x,"{\n}"\n,x,\n', 'line 5: "case" is empty'),
        ("case,tool,correction\na,x,yes\n", 'line 2: "correction"'),
        ("case,tool,args\n", 'line 1: name the column "args" "arguments"'),
        ("case,tool,Tool\n", 'line 1: there are two columns named "tool"'),
        ("ticket,action\na,refund\n", "line 1: no header"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
    ],
    ids=range(16),
)
def test_a_bad_row_is_named_and_nothing_is_imported(workspace, content, cause):
    with pytest.raises(InputError, match=f"decisions.csv {cause}"):
        load(workspace, content)

    assert list(workspace.facts.iterdir()) == []


def test_csv_under_another_name_is_told_so(workspace):
    with pytest.raises(InputError, match=r"must end in \.csv"):
        load(workspace, CLEAN, "decisions.txt")


def test_repeats_across_files_count_once_and_within_a_file_twice(workspace):
    load(workspace, HEADER + REFUND * 2)
    run = workspace.rows("FROM runs")
    load(workspace, HEADER + REFUND * 2)
    load(workspace, HEADER + 'a,refund,"{ ""n"": 5.0 }"\na,,\n')
    load(workspace, "case,tool\na,refund\n")
    assert workspace.rows("FROM runs") == run

    load(workspace, HEADER + REFUND + "a,close,\n")

    assert workspace.rows(ACTIONS) == [("a", "close", None), *[("a", "refund", '{"n":5}')] * 2]
    assert workspace.rows("SELECT agent, version, steps FROM runs") == [("support", "human", 0)]


def test_a_correction_replaces_the_case_and_the_old_file_does_not_undo_it(workspace):
    workspace.add_transcripts(transcript(case="a"))
    load(workspace, HEADER + REFUND + "b,close,\n")
    assert workspace.rows("SELECT kind FROM comparisons") == [("action",)]

    load(workspace, "case,tool,correction\na,,1\n")
    load(workspace, HEADER + REFUND)

    assert workspace.rows(ACTIONS) == [("a", None, None), ("b", "close", None)]
    assert workspace.rows("SELECT kind FROM comparisons") == [("same",)]


def test_the_agent_column_comes_before_the_option(workspace):
    load(workspace, "agent,case,tool\nsales,a,x\n,a,y\n")

    assert workspace.rows(
        "SELECT agent, tool FROM runs JOIN tool_calls USING (run_id) ORDER BY 1"
    ) == [("sales", "x"), ("support", "y")]


def test_decisions_are_masked_as_the_agents_runs_are(workspace, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "a long random text")
    workspace.configure("[privacy]\nemails = true")
    workspace.add_transcripts(
        transcript(("refund", {"card": "4111111111111111"}), case="ann@example.com")
    )

    load(workspace, HEADER + 'ann@example.com,refund,"{""card"": ""4111 1111 1111 1111""}"\n')
    load(workspace, HEADER + "Ann@Example.com,refund,\n")

    [(case, _, arguments)] = workspace.rows(ACTIONS)
    assert case.endswith("@masked.invalid")
    assert "[masked:card:" in arguments
    assert workspace.rows("SELECT kind FROM comparisons") == [("same",)]
