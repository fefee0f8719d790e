"""A suite drawn from the public retail runs. What it must not hold is read from the files."""

import json
import re
from collections import Counter

import pytest

from shadowloop.server.facts.suites import Manifest
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.replay.command import ReplayRequest, replay
from shadowloop.server.replay.suite.drawing import draw_suite
from shadowloop.server.replay.suite.files import read_suite
from tests.support.chats import calls, says
from tests.support.playback import read_transcripts
from tests.support.workspace import Workspace

FILES = ("retail-gpt-4o.jsonl.gz", "retail-gpt-4o-mini.jsonl.gz")


@pytest.fixture(scope="module")
def retail(data, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("retail"))
    workspace.configure((data / "shadowloop.toml").read_text())
    import_files(
        workspace.store, [data / name for name in FILES], config=workspace.warehouse.config
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHADOWLOOP_MASK_KEY", "the same stand-ins in every run")
        draw_suite(workspace.warehouse, workspace.folder / "suite", Manifest(agent="retail"), 50)
    return workspace


@pytest.fixture(scope="module")
def transcripts(data):
    return [transcript for name in FILES for transcript in read_transcripts(data / name)]


def test_no_address_name_or_street_of_a_customer_is_left(retail, transcripts):
    messages = [message for transcript in transcripts for message in transcript["messages"]]
    requests = [
        call["function"] for message in messages for call in message.get("tool_calls") or ()
    ]
    raw = "\n".join(
        [
            *(message["content"] or "" for message in messages),
            *(request["arguments"] for request in requests),
        ]
    )
    emails = set(re.findall(r"[\w.]+@\w+\.\w+", raw))
    names = set(re.findall(r'"(?:first|last)_name": ?"(\w+)"', raw))
    streets = set(re.findall(r'"address[12]": ?"(\w[^"]* [^"]+)"', raw))
    files = (retail.folder / "suite").rglob("*.json")
    text = "\n".join(path.name + path.read_text() for path in files).replace("\\n", " ").lower()
    words = set(re.findall("[a-z]+", text))

    assert (len(emails) > 50, len(names) > 50, len(streets) > 100) == (True, True, True)
    assert [detail for detail in sorted(emails | streets) if detail.lower() in text] == []
    assert [name for name in names if name.lower() in words] == ["Brown"]
    assert set(re.findall(r"(\w+)\W+brown\b", text)) <= {"color", "glass", "wood", "metal", "in"}


def test_the_cases_make_the_recorded_calls_and_cover_every_tool(retail, transcripts):
    def tools(transcript):
        requests = (message.get("tool_calls") or () for message in transcript["messages"])
        return tuple(call["function"]["name"] for request in requests for call in request)

    cases = read_suite(retail.folder / "suite").cases
    drawn = Counter(tuple(call.tool for call in case.calls) for case in cases)

    assert Counter(case.split for case in cases) == {"main": 40, "holdout": 10}
    assert drawn <= Counter(map(tools, transcripts))
    assert {tool for case in cases for tool in case.effects} >= {
        tool for transcript in transcripts for tool in tools(transcript)
    }
    assert sum(bool(case.criteria.writes) for case in cases) > 25
    assert sum(bool(case.criteria.order) for case in cases) > 20
    assert sum(bool(case.other_reads) for case in cases) > 10


def recorded_agent(suite):
    turns = {
        tuple(turn.user for turn in case.turns[: place + 1]): turn
        for case in suite.cases
        for place, turn in enumerate(case.turns)
    }

    def answer(body):
        roles = [message["role"] for message in body["messages"]]
        asked = tuple(
            message["content"] for message in body["messages"] if message["role"] == "user"
        )
        done = roles[-roles[::-1].index("user") - 1 :].count("assistant")
        for step in turns[asked].steps[done : done + 1]:
            chosen = [(call.tool, call.arguments) for call in step.calls]
            return calls(*chosen, content=step.says or None) if chosen else says(step.says)
        return says("Goodbye.")  # the recording ended with a call

    return answer


def test_the_recorded_agent_passes_every_case(retail, data, models):
    suite = read_suite(retail.folder / "suite")
    models.answer = recorded_agent(suite)
    retail.configure(
        (data / "shadowloop.toml").read_text()
        + f'[agents.retail.candidates.recorded]\nmodel = "m"\nbase_url = "{models.url}"\n'
        + "[prices.m]\ninput = 0\noutput = 0"
    )

    replay(retail.warehouse, ReplayRequest(suite, trials=1))

    trials = retail.dicts("FROM replay_trials")
    assert [json.loads(trial["failures"]) for trial in trials if not trial["passed"]] == []
    assert (len(trials), sum(trial["improvised_reads"] for trial in trials)) == (50, 0)
