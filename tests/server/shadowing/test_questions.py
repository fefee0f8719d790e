"""What a judge is shown, and what is made of its answers."""

import asyncio
import json

import pytest

from shadowloop.formats.chat import parse_message
from shadowloop.rules.prices import PriceList
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.model_client import ModelClient
from shadowloop.server.config.candidates import Judge
from shadowloop.server.shadowing.judges.replies import Question, ask_judge
from tests.support.chats import calls, result, says, user
from tests.support.model_server import Raw


def verdict(word):
    return says(json.dumps({"reason": "Why.", "verdict": word}))


def ask(models, question):
    async def run():
        judge = Judge(model="j", base_url=models.url, instructions="Be strict.")
        client = ModelClient(judge, PriceList({}), Budget(20, ""))
        try:
            return await ask_judge(client, judge, question, "j")
        finally:
            await client.close()

    return asyncio.run(run())


def shown(models):
    return [json.loads(body["messages"][-1]["content"]) for body in models.requests]


@pytest.mark.parametrize(
    ("answers", "ruled", "preference"),
    [
        (["first", "second"], "different", "reference"),
        (["second", "first"], "different", "candidate"),
        (["equal", "equal"], "different", "equal"),
        (["first", "first"], "different", "unsure"),
        (["equal", "second"], "different", "unsure"),
        (["first", None], "failed", None),
    ],
)
def test_quality_is_asked_in_both_orders(models, answers, ruled, preference):
    models.answer_in_turn(*(verdict(answer) if answer else Raw(400) for answer in answers))

    judgement = ask(models, Question("quality", "theirs", "ours"))

    assert (judgement.result, judgement.preference) == (ruled, preference)
    assert [(question["first"], question["second"]) for question in shown(models)] == [
        ("theirs", "ours"),
        ("ours", "theirs"),
    ]


def test_an_argument_is_named_and_the_users_instructions_apply(models):
    models.answer = lambda body: verdict("same")

    assert ask(models, Question("argument", "ls -la", "ls -al", "shell.command")).result == "same"

    [material] = shown(models)
    assert (material["argument"], sorted(material["values"])) == (
        "shell.command",
        ["ls -al", "ls -la"],
    )
    assert models.requests[0]["messages"][0]["content"].endswith("\nBe strict.")


def test_a_long_context_keeps_its_instructions_and_its_end():
    looking = [calls(("look", {})), result("x" * 5000)] * 400
    messages = [{"role": "system", "content": "Be fair."}, *looking, user("Refund me.")]

    text = Question("quality", "a", "b", context=[*map(parse_message, messages)]).to_json()

    conversation = json.loads(text)["conversation"]
    assert len(text) < 25_000
    assert (conversation[0], conversation[-1]) == ({"system": "Be fair."}, {"user": "Refund me."})
