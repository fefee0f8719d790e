import httpx
import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.app.serve import run_server
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.ingest.importer import read_csv
from tests.support.removal import facts_of, turn_spans


@pytest.mark.parametrize(
    "table",
    [
        "agent,case,success,comment\nsupport,007,true,\nsupport,b,false,late\n",
        "\ufeffOutcomes in May\r\n\r\nCase ID;Success;Comment\r\n007;YES;\r\n;;\r\nb; No ;late\r\n",
        ",case,success,comment,stars\n0,007,1.0,,5\n1,c,,,\n2,b,0.0,late,1\n",
        "success\tcase\trun_id\tcomment\n1\t007\n0\tb\tN/A\tlate\n",
        "case|success|comment\n007|1\nb|0|late\nTotal|1\n",
    ],
)
def test_a_table_is_read_as_people_save_it(table):
    found = read_csv(table.encode(), "support")

    assert [(row.agent, row.level, row.target_id, row.success, row.comment) for row in found] == [
        ("support", "case", "007", True, None),
        ("support", "case", "b", False, "late"),
    ]


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ("case,success\na,maybe", "line 2: .*yes or no.*maybe"),
        ("case,success\na,0.5", "line 2: .*0.5"),
        ("case,success\n,yes", "line 2: .*it has none"),
        ("case,run_id,success\na,b,yes", 'line 2: .*"case" and "run_id"'),
        ("case,success\n1.2E+15,yes", "line 2: a spreadsheet rounded"),
        ("case,success,Success\na,1,0", "line 1: there are two columns"),
        ("ticket,success\na,1", 'line 1: .*"success" with "conversation"'),
    ],
)
def test_a_wrong_table_is_explained(table, error):
    with pytest.raises(InputError, match=error):
        read_csv(table.encode(), "support")


def test_whole_ids_lose_the_point_that_pandas_gave_them():
    found = read_csv(b"case,conversation,success\n17.0,,1\n,2.0,1\n,2.1,0", "support")

    assert [row.target_id for row in found] == ["17", "2.0", "2.1"]


def test_a_table_with_tools_holds_decisions():
    [found] = read_csv(b"case,tool,success\na,refund,yes", "support")

    assert isinstance(found, OperatorDecision)


def test_the_route_stores_all_of_a_request_or_none_and_the_page_shows_it(workspace):
    workspace.commit(facts_of(*turn_spans("17")))
    good = {"agent": "support", "conversation": 17, "success": True}
    correction = good | {"success": False, "comment": "<b>late</b>, password=hunter22"}
    with run_server(workspace.warehouse, 0) as url, httpx.Client(base_url=url) as client:
        refused = client.post(
            "/api/v1/feedback", json=[good | {"conversation": 18}, {"agent": "a"}]
        )
        accepted = client.post("/api/v1/feedback", json=[good, correction])
        run_id, success = workspace.rows("SELECT run_id, success FROM runs")[0]
        page = client.get(f"/runs/{run_id}").text

    assert refused.status_code == 400
    assert 'entry 2 of the list: "success"' in refused.json()["error"]
    assert (accepted.json(), success) == ({"accepted": 2}, False)
    assert workspace.rows("SELECT DISTINCT conversation_id FROM feedback") == [("17",)]
    assert "&lt;b&gt;late" in page and "hunter22" not in page
