"""Public runs and dialogues, set against what operators did."""

import gzip
import itertools
import json

import pytest

from shadowloop.rules.comparison.prose import is_refusal
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.shadowing.backfill import backfill
from tests.server.analytics.test_operators import cells
from tests.support.chats import calls, says


@pytest.mark.parametrize("order", [1, -1])
def test_the_airline_runs_against_the_expected_actions(workspace, data, order):
    settings = (data / "shadowloop.toml").read_text()
    workspace.configure(
        settings.replace('airline]\nreference = "gpt-4o"', 'airline]\nreference = "human"')
    )
    expected = json.loads((data / "expected.json").read_text())["airline_against_expected_actions"]

    for name in ["airline-expected-actions.csv", "airline-gpt-4o.jsonl.gz"][::order]:
        import_files(workspace.store, [data / name], "airline")
        [airline] = workspace.report()["agents"]

    [pair], [compared] = airline["divergence"], airline["operators"]
    kinds = {kind: pairs for kind, pairs in pair["kinds"].items() if pairs}
    assert {"pairs": pair["pairs"], "diverged": pair["diverged"], "kinds": kinds} == expected
    assert compared["agreed"] == expected["kinds"]["same"]


def test_the_operators_dialogues_are_shadowed_step_by_step(workspace, data, models):
    path = data / "helpdesk-operators.jsonl.gz"
    with gzip.open(path) as lines:
        messages = [message for line in lines for message in json.loads(line)["messages"]]
    steps = [message for message in messages if message["role"] == "assistant"]
    replies = sum(not step.get("tool_calls") for step in steps)
    workspace.configure(
        f'[agents.helpdesk]\nreference = "human"\n[agents.helpdesk.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    import_files(workspace.store, [path])
    # It only ever replies, except after a tool's result, where it makes up a tool.
    after_result = [
        not after.get("tool_calls")
        for before, after in itertools.pairwise(messages)
        if (before["role"], after["role"]) == ("tool", "assistant")
    ]
    models.answer = lambda body: (
        calls(("made_up", {})) if body["messages"][-1]["role"] == "tool" else says("Hello")
    )

    backfill(workspace.warehouse, "helpdesk", "mini")

    [helpdesk] = workspace.report()["agents"]
    [compared] = helpdesk["operators"]
    # "Hello" is not known to differ from an operator's reply, unless that declines to help.
    refusals = sum(
        is_refusal(after["content"])
        for before, after in itertools.pairwise(messages)
        if after["role"] == "assistant" and before["role"] != "tool" and not after.get("tool_calls")
    )
    agreed = replies - sum(after_result) - refusals
    assert (compared["pairs"], compared["agreed"]) == (len(steps), agreed)
    assert cells(compared)["(reply)", "made_up"] == (sum(after_result), 0)
    assert [(row["tool"], row["pairs"]) for row in compared["never_done"]] == [
        ("made_up", len(after_result))
    ]
    assert helpdesk["divergence"][0]["coverage"] == 1.0
