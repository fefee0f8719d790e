import asyncio

import pytest

from shadowloop.formats import apis
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Prompt, Text
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.candidates.prompt_edits import edit_prompt
from shadowloop.server.candidates.prompt_variation import (
    ConversationPrompts,
    Variation,
    current_prompt,
)
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.facts.suites import Suite, SuiteCase
from shadowloop.server.replay.runners import check_against_suite, with_model
from shadowloop.server.shadowing.experiments import experiments_of
from shadowloop.server.shadowing.jobs import exclusive_committer
from shadowloop.server.shadowing.worker import ShadowWorker
from tests.support.chats import says, user

REWORDED = "Answer in whole sentences, and never guess a price."
EDITS = {"replace_in_prompt": [{"old": "brief", "new": "kind"}], "append_to_prompt": "Smile."}


def test_edits_keep_the_other_messages_and_the_cache_points():
    messages = (
        Message("system", (Text("Be brief."),)),
        Message("system", (Text("Context: red"),)),
        Message("user", (Text("A brief question"),)),
    )
    points = {"cache_control": [{"in": "system", "index": 0}]}
    prompt = Prompt(messages, instructions=2, api="anthropic", extras=points)

    body = apis.dump_request("anthropic", edit_prompt(prompt, Candidate(**EDITS)), "claude-x").body

    assert body["system"] == [
        {"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "Context: red\n\nSmile."},
    ]
    assert "A brief question" in str(body["messages"])


def test_only_what_changes_the_answers_changes_a_definition():
    whole = {"model": "m", "system_prompt": "x"}

    assert Candidate(**whole).definition == "708d1e9d1aa64c95d2b0c03a"
    assert Candidate(**whole, discard_varying_prompts=True).definition == "708d1e9d1aa64c95d2b0c03a"
    assert len({Candidate(**{key: EDITS[key]}).definition for key in EDITS}) == 2
    assert Candidate(api="anthropic", **EDITS).base_url == "https://api.anthropic.com/v1"


@pytest.mark.parametrize(
    ("newest_first", "varies"),
    [
        (["A"] * 3, False),
        (["For Ann", "For Bob"], True),
        (["For Ann"] * 6 + ["For Bob"] * 6 + ["For Ann"] * 6, True),
        (["Today is 2026-03-02."] * 120 + ["Today is 2026-03-01."] * 5, True),
        (["It is Monday, March 2nd, 2026."] * 120 + ["It is Sunday, March 1st, 2026."], True),
        (["Heute ist der 2. Oktober 2026"] * 120 + ["Heute ist der 1. Oktober 2026"], True),
        (["For Ann"] * 120 + ["For Bob"] * 120, True),
        ([REWORDED] * 20 + ["Be brief."] * 20, True),
        ([REWORDED] * 100 + [f"Context {n}" for n in range(20)], False),
        (["No context found"] * 10 + [f"Context {n}" for n in range(20)], True),
        (["Router|Billing"] * 10, True),
        ([REWORDED] * 100 + [f"{REWORDED}|A"] + ["A"] * 10, False),
    ],
    ids=range(12),
)
def test_a_release_is_told_from_a_prompt_that_varies(newest_first, varies):
    conversations = [
        ConversationPrompts(tuple(texts.split("|")), -60.0 * place)
        for place, texts in enumerate(newest_first)
    ]

    assert isinstance(current_prompt(conversations), Variation) == varies


def test_a_small_change_is_a_release_once_it_has_lasted_for_a_month():
    weekly = [ConversationPrompts((text,), -604_800.0 * n) for n, text in enumerate("BBBBBBA")]

    assert current_prompt(weekly).text == "B"
    assert isinstance(current_prompt(weekly[1:]), Variation)


def test_serve_refuses_too_asks_no_control_and_quotes_nobody(workspace, models, caplog):
    table = f'model = "m"\nbase_url = "{models.url}"\nsystem_prompt = "x"'
    workspace.configure(f"[agents.support.candidates.new]\n{table}")
    chats = (
        [{"role": "system", "content": f"Help {name}"}, user("hi"), says("ok") | {"model": "r"}]
        for name in ("Ann", "Bob")
    )
    workspace.add_transcripts(*({"agent": "support", "messages": messages} for messages in chats))
    experiments = experiments_of("support", workspace.warehouse.config, None)

    async def mirror(worker):
        await worker.start(await worker.find())
        await worker.finish()

    with exclusive_committer(workspace.store, "test", "busy") as committer:
        for each in experiments:
            asyncio.run(mirror(ShadowWorker(workspace.warehouse, committer, each, ServedModels())))

    assert not models.requests
    assert workspace.rows("SELECT result FROM shadow_steps") == [("skipped",)] * 4
    assert "line 1, column 6" in caplog.text
    assert "discard_varying_prompts = true" in caplog.text
    assert "Ann" not in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"model": "m", "system_prompt": "x"}, "prompts vary"),
        ({"model": "m", **EDITS}, "not in the recorded system prompt"),
    ],
)
def test_replay_refuses_a_prompt_that_does_not_fit(table, message):
    cases = (
        SuiteCase(id=name, instructions=f"Help {name}", turns=[{"user": "hi"}]) for name in "ab"
    )

    with pytest.raises(InputError, match=message):
        check_against_suite("new", Candidate(**table), Suite("s", "support", tuple(cases)))


def test_replay_asks_an_edited_prompt_of_the_recorded_model(workspace):
    messages = [user("hi"), says("ok") | {"model": "gpt-4o"}]
    workspace.add_transcripts({"agent": "support", "messages": messages})

    assert with_model("new", Candidate(**EDITS), workspace.warehouse, "support").model == "gpt-4o"
    with pytest.raises(InputError, match="needs a `model`"):
        with_model("new", Candidate(**EDITS), workspace.warehouse, "other")
