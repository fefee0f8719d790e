"""Ids that look alike stay apart, though the queries group by digests of them."""

import re
from importlib.resources import files
from pathlib import Path

import duckdb
import pytest

from shadowloop.server.analytics.queries import sql_text
from shadowloop.server.report.query import build_report
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, user

# They differ in their 8th and 16th bytes, and DuckDB's `hash` gives many of them one number.
IDS = [f"case-00{case}-turn-0{turn}" for case in range(10) for turn in range(10)]


def test_each_case_is_counted(workspace):
    refund = [user("hi"), calls(("refund", {})), result("ok"), says("done")]
    workspace.add_transcripts(
        *(transcript(case=case, trial=n, success=True) for case in IDS for n in range(2)),
        *({**transcript(case=case, version="v2"), "messages": refund} for case in IDS),
    )
    sections = build_report(workspace.warehouse).sections
    assert [(row["k"], row["cases"]) for row in sections["pass_k"]] == [(1, 100), (2, 100)]
    for name in ("divergence", "patterns"):
        assert [row["cases"] for row in sections[name] if row["candidate"] == "v2"] == [100]


def test_each_conversation_is_counted(workspace):
    workspace.add_spans(
        *(
            otlp.span(number, parent, 0, 1, said, trace=f"{place:032x}")
            for place, name in enumerate(IDS, 1)
            for number, parent, said in [
                (1, None, otlp.agent(conversation=name)),
                (2, 1, otlp.chat(tokens=(1000, 100))),
            ]
        )
    )
    report = build_report(workspace.warehouse)
    assert report.loops[0].overall.tasks == 100
    assert [(row["step"], row["steps"]) for row in report.sections["context_by_step"]] == [(1, 100)]


@pytest.mark.parametrize(
    "values", ["('a, b', 'c'), ('a', 'b, c')", "('NULL', 'a'), (NULL, 'a')", "('', 'a'), ('a', '')"]
)
def test_a_tuples_parts_do_not_run_together(values):
    with duckdb.connect() as connection:
        connection.execute(sql_text("macros"))
        query = f"SELECT count(DISTINCT digest((a, b))) FROM (VALUES {values}) AS each(a, b)"
        assert connection.execute(query).fetchall() == [(2,)]


def test_no_query_takes_a_bare_hash():
    queries = Path(str(files("shadowloop"))).rglob("*.sql")
    hashing = [path.name for path in queries if re.search(r"\bhash\(", path.read_text())]
    assert hashing == ["macros.sql"]
