"""Operators' tables that have a column for each argument."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.rules.comparison.calls import ANY_ARGUMENTS, Call, comparable, compare
from shadowloop.server.comparison.operators import cell_value, match_columns
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.ingest.importer import read_csv
from tests.server.ingest.test_decisions import load
from tests.support.chats import schema, transcript

REFUND = {"order_id": "A1", "amount": 2000}
TABLE = "case,tool,order_id,amount\na,refund,A1,20\nb,refund,A2,30.5\nc,,A3,50.5\n"
KINDS = "SELECT case_id, kind FROM comparisons ORDER BY 1"


def kind(table, arguments):
    """Compare the first case of a table with an agent that calls `refund` once."""
    ours = [comparable("refund", json.dumps(arguments), AgentConfig())]
    actions = match_columns([read_csv(table.encode(), "a")[0].actions], ours, ()).actions
    theirs = [
        comparable(action.tool, action.arguments, AgentConfig())
        if action.arguments
        else Call(action.tool, ANY_ARGUMENTS)
        for action in actions
    ]
    assert compare(theirs, ours).kind == compare(ours, theirs).kind
    return compare(theirs, ours).kind


@pytest.mark.parametrize("table_comes_first", [True, False])
def test_another_order_or_amount_is_no_agreement(workspace, table_comes_first):
    if table_comes_first:
        load(workspace, TABLE)
        assert workspace.rows(KINDS) == []
    workspace.add_transcripts(
        transcript(("refund", {"order_id": "B7", "amount": 2000}), case="a"),
        transcript(("refund", {"order_id": "A2", "amount": 30.5, "reason": "late"}), case="b"),
        transcript(case="c"),
    )
    load(workspace, TABLE)

    assert workspace.rows(KINDS) == [("a", "arguments"), ("b", "same"), ("c", "same")]
    assert workspace.rows(
        "SELECT arguments FROM tool_calls JOIN runs USING (run_id) "
        "WHERE source = 'human' AND case_id = 'a'"
    ) == [('{"amount":20,"order_id":"A1"}',)]


@pytest.mark.parametrize(
    ("columns", "equal", "other", "arguments"),
    [
        ("Order ID,AMOUNT", "A1,2000.00", "A1,20", REFUND),
        ("Order No.,Refund amount ($)", 'A1,"$2,000"', 'A2,"$2,000"', REFUND),
        ("orderId,amount,Operator,Date", "A1,2000,x,1/2/26", "A1,2,x,1/2/26", REFUND),
        ("amount", '"2.000,00 €"', '"2,00 €"', REFUND),
        ("amount,order_id", "2000,n/a", "-2000,", REFUND),
        ("order_id", "00123", "123", {"order_id": "00123"}),
        ("order_id", "123", "124", {"order_id": "123"}),
        ("order_id", "123", "124", {"order_id": 123}),
        ("amount", "20.5", "20.05", {"amount": "20.50"}),
        ("notify", "Yes", "FALSE", {"notify": True}),
        ("items", '"101,102"', "101;103", {"item_ids": ["101", "102"], "items": [101, 102]}),
        ("item ids", '"[""a"", ""b""]"', "a", {"item_ids": ["a", "b"]}),
        ("date", "20 May 2026", "21/05/2026", {"date": "2026-05-20"}),
        ("date", "5/20/26", "5/20/26 14:00", {"date": "2026-05-20"}),
        ("date", "46162", "46163", {"date": "2026-05-20"}),
        ("date", "2026/05/06", "2026/06/05", {"date": "2026-05-06"}),
        ("city,zip", "Oslo,0150", "Bergen,0150", {"to": {"city": "Oslo", "zip": "0150", "c": 1}}),
        ("to.city", "Oslo", "Rome", {"to": {"city": "Oslo"}, "from": {"city": "Rome"}}),
    ],
)
def test_a_cell_is_read_as_the_argument_that_its_column_names(columns, equal, other, arguments):
    assert kind(f"case,tool,{columns}\na,refund,{equal}\n", arguments) == "same"
    assert kind(f"case,tool,{columns}\na,refund,{other}\n", arguments) == "arguments"


def test_a_column_is_compared_where_the_agent_left_out_its_argument(workspace):
    tools = [schema("refund", "order_id", "amount")]
    workspace.add_transcripts(transcript(("refund", {"order_id": "A1"}), case="a", tools=tools))

    load(workspace, TABLE)

    assert workspace.rows(KINDS) == [("a", "arguments")]


def test_the_report_names_a_column_that_may_be_misnamed_until_it_is_renamed(workspace):
    workspace.add_transcripts(transcript(("refund", REFUND), case="a"))
    load(workspace, "case,tool,order_id,paid\na,refund,A1,20\n")
    assert any("not compared: refund.paid;" in note for note in workspace.report()["notes"])

    load(workspace, TABLE)

    assert workspace.rows("SELECT kind, reference_writes, candidate_writes FROM comparisons") == [
        ("arguments", 1, 1)
    ]
    assert not any("refund.paid" in note for note in workspace.report()["notes"])


def test_exports_that_overlap_count_once_whatever_their_other_columns(workspace):
    workspace.add_transcripts(transcript(("refund", REFUND), case="a"))

    load(workspace, "case,tool,order_id,amount,status\na,refund,A1,2000,open\n")
    load(workspace, "case,tool,order_id,amount,status\na,refund,A1,2000.00,closed\n")
    load(workspace, 'case,tool,arguments\na,refund,"{""order_id"":""A1"",""amount"":2000}"\n')
    load(workspace, "case,tool,amount\na,refund,2000\n")

    assert workspace.rows(KINDS) == [("a", "same")]


@pytest.mark.parametrize(
    "row",
    [
        "Total,,,101",
        "TOTAL:,refund,,50.5",
        "Grand Total,3 cases,,$101.00",
        ",Total,,101",
        ",,Total,101",
        ",,,101",
        "b Total,,,30.5",
        "Total (3 rows)",
        "Gesamt,,,101",
        "Count,3,3,3",
    ],
)
def test_a_row_of_totals_is_no_case(row):
    assert read_csv(f"{TABLE}{row}\n".encode(), "a") == read_csv(TABLE.encode(), "a")


@pytest.mark.parametrize(
    "row",
    [
        "total-17,,,5",
        "Total refund wanted,refund,A4,101",
        "d,,A4,101",
        "17,,,101",
        "count me,,,",
        "17,,total loss,5",
    ],
)
def test_a_case_that_only_resembles_a_total_is_kept(row):
    assert read_csv(f"{TABLE}{row}\n".encode(), "a")[-1].case == row.partition(",")[0]


def test_a_number_with_three_decimals_or_thousands_follows_its_column():
    table = "case;tool;amount\na;refund;2.000\n"
    assert kind(table + "b;refund;7,50\n", REFUND) == "same"
    assert kind(table + "b;refund;7.50\n", REFUND) == "arguments"
    with pytest.raises(InputError, match=r'line 2: "2\.000" under "amount" may be 2\.000 or 2000'):
        read_csv(table.encode(), "a")


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]))
def test_an_amount_is_read_in_each_locale(cents, marks):
    amount = Decimal(cents) / 100
    cell = f"{amount:,.2f}".translate(str.maketrans(",.", marks))

    assert cell_value(f"{cell} EUR", [1]) == cents / 100
