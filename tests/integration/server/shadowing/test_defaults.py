"""The control and the judge that a step-mode candidate has with no setting."""

import json
from collections import Counter

import pytest

from shadowloop.server.candidates import model_client
from shadowloop.server.candidates.model_client import is_same_model
from shadowloop.server.config.root import parse_config
from shadowloop.server.facts.outcomes import NOT_SERVED
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import says, transcript, usage, user
from tests.support.model_server import ModelServer, Raw

CONTROL = "SELECT result, reason, count(*) FROM shadow_steps WHERE candidate = 'v1' GROUP BY ALL"
JUDGED = "SELECT candidate, count(judge_model) FILTER (NOT reply_differs) FROM comparisons WHERE mode = 'step' GROUP BY 1 ORDER BY 1"


def role(body):
    if body["messages"][0]["content"].startswith("You compare"):
        return "judge"
    return "candidate" if body["model"] in ("mini", "nano") else "control"


def reworded(body):
    used = usage(10_000, 0)
    if role(body) == "judge":
        return says(json.dumps({"reason": "Alike.", "verdict": "same"}), usage=used)
    return says(f"It will be with you shortly, says the {role(body)}.", usage=used)


def asked(models):
    return Counter(map(role, models.requests))


@pytest.fixture
def shadow(workspace, models):
    models.answer = reworded

    def shadow(runs=0, settings="", agent="", name="mini", recorded="gpt-4o", **options):
        if runs:
            reply = says("Your parcel is on its way.", usage=usage(10_000, 0))
            workspace.add_transcripts(
                *(
                    transcript(case=n, model=recorded, messages=[user("Where?"), reply])
                    for n in range(runs)
                )
            )
        workspace.configure(
            '[prices]\n"[mn][ia]n[io]" = { input = 10, output = 0 }\ngpt-4o = { input = 10, output = 0 }\n'
            f"[agents.support]\n{agent}\n"
            + "".join(
                f'[agents.support.candidates.{name}]\nmodel = "{name}"\nbase_url = "{models.url}"\n{settings}\n'
                for name in ("mini", "nano")
            )
        )
        return backfill(workspace.warehouse, "support", name, **options)

    return shadow


def test_the_recorded_model_is_asked_with_the_candidates_key_and_none_of_its_changes(
    workspace, models, shadow, monkeypatch
):
    monkeypatch.setenv("KEY", "sk-1")
    changes = 'system_prompt = "Be new."\nparameters = { top_p = 0.5 }\ndrop_parameters = ["store"]'

    shadow(1, f'api_key_env = "KEY"\n{changes}')

    control, _, *judge = models.requests
    assert control == {"model": "gpt-4o", "messages": [user("Where?")]}
    assert [(request["model"], request.keys() & {"store", "top_p"}) for request in judge] == [
        ("gpt-4o", set())
    ] * 2
    assert {headers["authorization"] for headers in models.headers} == {"Bearer sk-1"}
    assert workspace.rows(JUDGED) == [("mini", 1), ("v1", 1)]


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("control = false", {"candidate": 1, "judge": 1}),
        ("judge = false", {"candidate": 1, "control": 1}),
        ("control = false\njudge = false", {"candidate": 1}),
    ],
)
def test_false_switches_each_off(models, shadow, agent, expected):
    shadow(1, agent=agent)
    assert asked(models) == expected


def test_candidates_at_one_endpoint_share_the_control(workspace, models, shadow):
    shadow(2)
    shadow(name="nano")
    assert asked(models) == {"candidate": 4, "control": 2, "judge": 4}
    assert workspace.rows(JUDGED) == [("mini", 2), ("nano", 2), ("v1", 2)]


def test_one_budget_buys_whole_comparisons(workspace, models, shadow):
    # Each call costs $0.10, so a run costs $0.40.
    shadow(20, "budget_usd_per_day = 2.005\nconcurrency = 1")
    shadow(settings="budget_usd_per_day = 2.005")

    assert asked(models) == {"candidate": 5, "control": 5, "judge": 10}
    assert workspace.rows(JUDGED) == [("mini", 5), ("v1", 5)]


def test_a_reference_with_no_price_does_not_escape_the_budget(models, shadow, caplog):
    # The candidate's call costs $0.10. The control's counts as $0.15, and is likely to be $0.225.
    shadow(9, "budget_usd_per_day = 0.84", "judge = false", recorded="our-own")

    assert asked(models) == {"candidate": 3, "control": 3}
    assert caplog.text.count('"our-own" has no known price') >= 1


@pytest.mark.parametrize(
    ("refusal", "calls", "cause"),
    [
        (Raw(404), 1, "HTTP 404: refused"),
        (Raw(403), 1, "HTTP 403: refused (no key was sent: name its variable in api_key_env)"),
        (Raw(400), 3, "HTTP 400: refused"),
        (None, 1, '"mini.gguf" answered'),
    ],
)
def test_an_endpoint_that_lacks_the_model_is_found_out_once(
    workspace, models, shadow, caplog, refusal, calls, cause
):
    models.named = lambda model: "mini.gguf"
    models.answer = lambda body: (body["model"] != "mini" and refusal) or reworded(body)

    shadow(6)

    assert asked(models) == {"candidate": 6, "control": calls}
    assert workspace.rows(CONTROL) == [("skipped", f'{NOT_SERVED}: asked for "gpt-4o", {cause}', 6)]
    assert workspace.rows(JUDGED) == [("mini", 0)]
    assert (
        sum(
            NOT_SERVED in record.message
            for record in caplog.records
            if record.levelname == "WARNING"
        )
        == 1
    )

    models.named, models.answer = lambda model: model, reworded
    shadow(retry_failed=True)
    assert workspace.rows(JUDGED) == [("mini", 6), ("v1", 6)]


def test_a_control_fails_only_once_its_model_has_been_seen(workspace, models, shadow):
    def answer(body):
        is_refused = role(body) == "control" and asked(models)["control"] in (1, 3)
        return Raw(400) if is_refused else reworded(body)

    models.answer = answer

    shadow(3, "concurrency = 1")

    assert sorted(result for result, *_ in workspace.rows(CONTROL)) == [
        "answered",
        "failed",
        "skipped",
    ]


def test_a_missing_model_is_looked_for_again(workspace, models, shadow, monkeypatch):
    monkeypatch.setattr(model_client, "RECHECK_S", 0)
    models.answer = lambda body: Raw(404) if len(models.requests) == 1 else reworded(body)

    shadow(3)

    assert workspace.rows(JUDGED) == [("mini", 3), ("v1", 2)]


def test_a_default_judge_does_without_structured_output_where_that_is_refused(
    workspace, models, shadow
):
    models.answer = lambda body: Raw(400) if "response_format" in body else reworded(body)

    shadow(2, "concurrency = 1")

    assert workspace.rows(JUDGED) == [("mini", 2), ("v1", 2)]
    assert asked(models)["judge"] == 4 + 1


@pytest.mark.parametrize(
    ("asked_for", "named", "is_same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("gpt-4", "gpt-4-0613", True),
        ("claude-3-7-sonnet-latest", "claude-3-7-sonnet-20250219", True),
        ("openai/gpt-4o", "GPT-4o", True),
        ("gemini-2.0-flash", "models/gemini-2.0-flash-001", True),
        ("llama3.1:8b", "llama3.1:8b", True),
        ("gpt-4o", "gpt-4o-mini", False),
        ("gpt-4o", "gpt-4o-mini-2024-07-18", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("llama3.1:70b", "llama3.1:8b", False),
    ],
)
def test_a_dated_snapshot_is_the_same_model_and_a_smaller_one_is_not(asked_for, named, is_same):
    assert is_same_model(asked_for, named) == is_same


def test_only_step_mode_has_defaults_and_they_leave_the_tables_alone():
    def config(**table):
        return parse_config({"agents": {"a": table}})

    both = config(candidates={"step": {"model": "m", "draws": 5}, "run": {"entry": "a:b"}})
    agent = both.agent("a")
    assert (agent.control_for("run"), list(agent.reply_judges)) == (None, ["step"])
    assert (
        agent.candidates["step"].definition
        == config(candidates={"x": {"model": "m"}}).agent("a").candidates["x"].definition
    )
    assert both.judgement == config(control=False).judgement != config(judge=False).judgement


@pytest.mark.parametrize(("naming", "model"), [("", "gpt-4o"), (', model = "prod"', "prod")])
def test_the_default_judge_is_asked_where_the_control_is(workspace, models, shadow, naming, model):
    with ModelServer() as other:
        other.answer = reworded
        shadow(1, agent=f'control = {{ base_url = "{other.url}"{naming} }}')

    assert (asked(models), asked(other)) == ({"candidate": 1}, {"control": 1, "judge": 2})
    assert {request["model"] for request in other.requests} == {model}
    assert workspace.rows(JUDGED) == [("mini", 1), ("v1", 1)]
