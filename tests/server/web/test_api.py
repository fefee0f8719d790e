import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from starlette.datastructures import QueryParams

from shadowloop.records.runs import TurnStep, TurnTrace
from shadowloop.server.analytics.links import link
from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.web.pages import ago
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, usage, user
from tests.support.pages import served
from tests.support.workspace import Workspace

NOW = datetime.now(UTC).replace(microsecond=0)
SETTINGS = """
[prices.small]
input = 1000
output = 0

[agents.support]
reference = "v1"
assertions.order = { first = "verify", then = "refund" }
candidates.untried = { model = "large" }
"""


def timed(case, hours_ago, seconds, tokens, **fields):
    """A thousand tokens cost a dollar."""
    start = NOW - timedelta(hours=hours_ago)
    end = start + timedelta(seconds=seconds)
    reply = says("done", timestamp=end.isoformat(), usage=usage(tokens))
    messages = [user("help", timestamp=start.isoformat()), reply]
    return transcript(case=case, model="small", messages=messages, **fields)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("api"))
    workspace.configure(SETTINGS)
    workspace.add_transcripts(
        timed("quick", 1, 2, 1000, success=True, labels={"a.b/c": "x=y", "tenant": "1"}),
        timed("slow", 5, 30, 3000, success=False, labels={"tenant": "1"}),
        timed("old", 50, 9, 2000, success=False, labels={"tenant": "10"}),
        timed("shadow", 2, 99, 9000, version="v2", source="shadow", success=False),
        timed("silent", 100, 1, 500, agent="billing", version=None),
        transcript(*[("look", {})] * 9, case="loop"),
        transcript(("refund", {}), case="rash"),
    )
    with served(workspace.warehouse) as client:
        yield lambda path, **query: client.get(f"/api{path}", params=query)


def cases(api, **query):
    return [row["run"]["case_id"] for row in api("/v1/runs", **query).json()["runs"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"agent": "billing"}, "silent"),
        ({"version": "unversioned"}, "silent"),
        ({"source": "shadow"}, "shadow"),
        ({"mode": "run"}, "shadow"),
        ({"status": "error"}, ""),
        ({"status": "incomplete"}, ""),
        ({"success": "false", "source": "live"}, "slow old"),
        ({"flagged": "trip"}, "loop"),
        ({"flagged": "assertion"}, "rash"),
        ({"rule": "order"}, "rash"),
        ({"rule": "order", "flagged": "trip"}, ""),
        ({"tool": "look"}, "loop"),
        ({"model": "small", "since": "3h"}, "quick shadow"),
        ({"case": "old", "agent": "", "min_steps": ""}, "old"),
        ({"conversation": "none"}, ""),
        ({"label": "tenant=1"}, "quick slow"),
        ({"label": ["tenant=1", "a.b/c=x=y"]}, "quick"),
        ({"since": "3d", "until": (NOW - timedelta(hours=5)).isoformat()}, "old"),
        ({"min_steps": 2, "max_steps": 2}, "rash"),
        ({"min_duration_s": 30}, "shadow slow"),
        ({"agent": "' OR 1=1 --"}, ""),
        ({"sort": "oldest", "limit": 3}, "silent old slow"),
        ({"sort": "duration", "limit": 5}, "shadow slow old quick silent"),
        ({"sort": "cost", "limit": 2, "page": 2}, "old quick"),
        ({"sort": "context", "limit": 1}, "shadow"),
        ({"sort": "steps", "limit": 2}, "loop rash"),
    ],
)
def test_runs_are_filtered_and_sorted(api, query, expected):
    assert cases(api, **query) == expected.split()


def test_pages_of_runs_end_and_count_all_that_match(api):
    first, last = (api("/v1/runs", limit=4, page=page).json() for page in (1, 2))
    assert (first["total"], first["next_page"], last["next_page"]) == (7, 2, None)
    assert len({row["run"]["run_id"] for row in first["runs"] + last["runs"]}) == 7
    assert {"rule": "order", "kind": "assertion", "runs": 1, "model_labelled": False} in last[
        "rules"
    ]


@pytest.mark.parametrize(
    ("path", "query", "status", "named"),
    [
        ("/v1/runs", {"min_steps": "many"}, 400, '"min_steps"'),
        ("/v1/runs", {"page": 10**30}, 400, '"page"'),
        ("/v1/runs", {"min_duration_s": "nan"}, 400, '"min_duration_s"'),
        ("/v1/runs", {"until": "soon"}, 400, '"until"'),
        ("/v1/runs", {"since": "0001-01-01T00:00+05:00"}, 400, '"since"'),
        ("/v1/runs", {"label": "tenant"}, 400, "name=value"),
        ("/v1/runs", {"sort": "1; DROP"}, 400, "'newest'"),
        ("/v1/runs", {"agnet": "support"}, 400, '"agnet"'),
        ("/v1/agents", {"since": "soon"}, 400, '"soon"'),
        ("/v1/runs/missing", {}, 404, '"missing"'),
        ("/v1/sql", {}, 404, "/api/v1/sql"),
    ],
)
def test_a_bad_request_is_told_what_was_wrong(api, path, query, status, named):
    response = api(path, **query)
    assert response.status_code == status
    assert named in response.json()["error"]


def test_an_agents_figures_are_of_its_live_runs_in_the_last_day(api):
    support, billing = api("/v1/agents").json()["agents"]

    assert support["figures"] == {
        "runs": 4,
        "labelled_runs": 2,
        "success_rate": 0.5,
        "errors": 0,
        "tripped_runs": 1,
        "assertion_runs": 1,
        "p95_s": 30,
        "priced_runs": 2,
        "cost_usd": pytest.approx(4),
    }
    assert support["candidates"] == ["untried", "v2"]
    assert (billing["since"], billing["figures"]["runs"]) == (None, 1)
    assert billing["figures"]["success_rate"] is None
    assert (
        api("/v1/agents", since="24h", agent="billing").json()["agents"][0]["figures"]["runs"] == 0
    )


def test_each_bar_of_a_trend_holds_the_runs_that_its_link_finds(api):
    [support] = api("/v1/agents", agent="support", since="all").json()["agents"]
    bars = [bar for bar in support["trend"] if bar["figures"]["runs"]]
    found = [cases(api, source="live", since=bar["since"], until=bar["until"]) for bar in bars]
    assert found == [["old"], ["slow"], ["quick"]]


def test_the_openapi_description_is_valid_and_describes_the_answers(api):
    described = api("/openapi.json").json()
    validate(described)
    assert described["components"]["securitySchemes"]["readToken"]["scheme"] == "bearer"
    assert described["paths"].pop("/api/v1/feedback")["post"]["security"] == [{"sendToken": []}]
    for methods in described["paths"].values():
        assert all(operation["security"] == [{"readToken": []}] for operation in methods.values())
    run_id = api("/v1/runs", case="rash").json()["runs"][0]["run"]["run_id"]
    for path in ("/v1/agents", "/v1/runs", "/v1/runs/{run_id}", "/v1/alerts"):
        answer = described["paths"][f"/api{path}"]["get"]["responses"]["200"]
        schema = {**answer["content"]["application/json"]["schema"], **described}
        Draft202012Validator(schema).validate(api(path.format(run_id=run_id)).json())
        assert not Draft202012Validator(schema).is_valid({})


def timeline(client, run_id, **query):
    return client.get(f"/api/v1/runs/{run_id}", params=query).json()


def spoken(found):
    return [
        tuple(step[side] and step[side]["text"] for side in ("user", "reply"))
        for step in found["steps"]
    ]


def test_a_timeline_has_each_thing_said_once_at_its_step(workspace):
    messages = [
        {"role": "system", "content": "Be brief."},
        *(user("hello"), user("where is it?"), calls(("look", {"n": 1})), result("in Oslo")),
        *(says("Oslo"), user("yes"), says("Sure?"), user("yes"), says("Done")),
    ]
    workspace.add_transcripts(transcript(messages=messages))
    with served(workspace.warehouse) as client:
        found = timeline(client, workspace.value("SELECT run_id FROM runs"))
        middle = timeline(client, found["run"]["run_id"], first=2, count=2)

    said = [("hello\n\nwhere is it?", None), (None, "Oslo"), ("yes", "Sure?"), ("yes", "Done")]
    assert spoken(found) == said
    assert found["instructions"]["text"] == "Be brief."
    [call] = found["steps"][0]["calls"]
    assert (json.loads(call["arguments"]["text"]), call["result"]["text"]) == ({"n": 1}, "in Oslo")
    assert (spoken(middle), middle["next_step"]) == (said[1:3], 4)


def test_a_run_leads_to_its_sub_agents_shadows_and_conversation(workspace):
    asked = otlp.chat([otlp.text("user", "help")], otlp.text("assistant", "live"))
    workspace.add_spans(
        otlp.span(1, None, 0, 5, otlp.agent(conversation="chat")),
        otlp.span(2, 1, 0, 1, asked),
        otlp.span(3, 1, 2, 4, otlp.agent("researcher")),
        otlp.span(1, None, 9, 10, otlp.agent(conversation="chat"), trace="cd" * 16),
    )
    run_id = workspace.value("SELECT run_id FROM runs WHERE steps = 1")
    step_id, times = f"{2:016x}", {"started_ns": otlp.START_NS, "ended_ns": otlp.START_NS + 1}
    played = TurnTrace(
        (step_id,), tuple(TurnStep("m", **times, text=text) for text in ("so", "run"))
    )
    shared = {"run_id": run_id, "step_id": step_id, "worker": "w", "result": "answered", **times}
    outcomes = [
        Outcome(candidate="v2", definition="a", text="step", **shared),
        Outcome(candidate="v3", definition="b", play=played, **shared),
    ]
    workspace.commit([outcome.as_fact(otlp.TRACE, "chat") for outcome in outcomes])

    with served(workspace.warehouse) as client:
        related = {
            (related["relation"], related["run"]["version"]): timeline(
                client, related["run"]["run_id"]
            )
            for related in timeline(client, run_id)["related"]
        }
        [support] = client.get("/api/v1/agents?agent=support").json()["agents"]

    assert len(related) == 4
    trips = {
        version["version"]: version["figures"]["tripped_runs"] for version in support["versions"]
    }
    assert trips == {"v1": 0, "v2": None, "v3": 0}
    assert spoken(related["shadow", "v2"]) == [("help", "step")]
    assert spoken(related["shadow", "v3"]) == [("help", "so"), (None, "run")]
    assert related["sub-agent", "v1"]["run"]["agent"] == "researcher"
    assert related["conversation", "v1"]["run"]["trace_id"] == "cd" * 16
    back = related["shadow", "v2"]["related"]
    [mirrored] = [related for related in back if related["relation"] == "mirrored"]
    assert (mirrored["run"]["run_id"], mirrored["is_reference"]) == (run_id, True)


@given(st.text(), st.lists(st.text()))
def test_a_link_gives_back_any_name(agent, labels):
    query = QueryParams(link("/runs", agent=agent, label=labels, tool=None).partition("?")[2])
    assert query.multi_items() == [("agent", agent), *(("label", label) for label in labels)]


def test_a_time_is_told_by_its_largest_unit():
    told = [ago(NOW - timedelta(seconds=seconds), NOW) for seconds in (-5, 59, 60, 7300, 86_400)]
    assert told == ["just now", "just now", "1 minute ago", "2 hours ago", "1 day ago"]
