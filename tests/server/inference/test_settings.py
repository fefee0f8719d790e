"""The settings that are inferred from runs, as they load from the written file."""

import json
import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.messages import Prompt
from shadowloop.records.runs import Run, Step, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.server.checks.effects import configured_effect
from shadowloop.server.config.root import parse_config
from shadowloop.server.inference.document import AgentSettings, write_document
from shadowloop.server.inference.traffic import Traffic, is_fit_to_write


def document(conversations, agent="shop", model=None, api=None):
    """Each conversation is a list of (tool, arguments, result), perhaps with `failed` after."""
    runs = [
        Run(
            f"run{number}",
            "trace",
            agent,
            number,
            steps=(Step(1, "step", model=model, prompt=Prompt((), api=api)),),
            calls=tuple(
                ToolCall(step, tool, json.dumps(arguments), *outcome)
                for step, (tool, arguments, *outcome) in enumerate(calls, 1)
            ),
        )
        for number, calls in enumerate(conversations)
    ]
    return write_document([AgentSettings.infer(Traffic.of(agent, runs))])


def load(text, agent="shop"):
    return parse_config(tomllib.loads(text)).agent(agent)


def uncommented(text):
    return re.sub(r"(?m)^( *)# ", r"\1", text)


def pattern_for(*results, tool="get_order"):
    return load(document([[(tool, {}, result)] for result in results])).error_pattern


@pytest.mark.parametrize(
    ("error", "good"),
    [
        ("Error: no such order", "Error rate is 2%"),
        ("KeyError: 'A17'", "The KeyError: was mended"),
        ('{"error": "no such order"}', '{"error": null, "id": 1}'),
        ("{'id': 1, 'success': False}", '{"last_attempt": {"success": false}}'),
        ('{"status": "error"}', '{"status": "failed", "payment": 3}'),
        ("Order A17 not found", "No orders were found"),
    ],
)
def test_the_error_pattern_matches_the_errors_and_no_good_result(error, good):
    pattern = compiled(pattern_for(error, good))

    assert pattern.is_in(error)
    assert not pattern.is_in(good)


def test_there_is_no_error_pattern_where_it_is_needless_or_would_match_a_good_result():
    in_a_log = [[("get_order", {}, "Error: none such")], [("read_log", {}, "Error: disk full")]]

    assert pattern_for("shipped", '{"isError": true}') is None
    assert load(document([[("get_order", {}, "Error: none such", True)]])).error_pattern is None
    assert load(document(in_a_log)).error_pattern is None


def test_failed_calls_teach_their_label_and_nothing_else_of_their_text():
    failed = [[("refund", {}, "E_LIMIT: Ada Byron is over the limit", True)]] * 3
    text = document([*failed, [("refund", {}, "E_LIMIT: too much")], [("refund", {}, "done")]])

    assert load(text).error_pattern == "^E_LIMIT:"
    assert "Ada" not in text


def test_only_prose_that_reaches_no_customer_is_ignored():
    reasons = ["I do not need it any more", "I ordered it by mistake"]
    text = document(
        [
            ("transfer_to_human", {"summary": f"The user asks about order {n}."}, "ok"),
            ("send_mail", {"body": f"Your order {n} has shipped."}, "ok"),
            ("cancel", {"reason": reasons[n % 2], "address": f"{n} Long Road, Old Town"}, "ok"),
        ]
        for n in range(12)
    )

    assert load(text).ignore_arguments == ("transfer_to_human.summary",)
    assert load(uncommented(text)).ignore_arguments == (
        "send_mail.body",
        "transfer_to_human.summary",
    )


def test_a_list_is_unordered_if_another_order_had_the_same_effect():
    def calls(items):
        return [
            ("give_back", {"item_ids": items}, json.dumps({"returned": items})),
            ("swap", {"item_ids": items, "new_item_ids": ["x", "y"]}, "ok"),
            ("plan", {"stops": items}, "ok"),
            ("join", {"words": items}, "".join(items)),
            ("tag", {"ids": ["a", "b"]}, "ok"),
            ("approve", {"signers": items}, "ok"),
        ]

    text = document([calls(["a", "b"]), calls(["b", "a"]), calls(["a", "b"])])

    assert load(text).unordered_arguments == ("give_back.item_ids",)


def test_an_order_is_suggested_only_if_enough_conversations_all_keep_it():
    def rules(conversations):
        text = document(conversations)
        assert load(text).assertions.order == ()
        return [(r.first, r.then, tuple(r.same)) for r in load(uncommented(text)).assertions.order]

    kept = [[("get_order", {"id": n}, "found"), ("refund", {"id": n}, "ok")] for n in range(20)]
    refund = ("refund", {"id": 1}, "ok")

    assert rules(kept) == [("get_order", "refund", ("id",))]
    assert rules(kept[1:]) == []
    assert rules([*kept, [refund]]) == []
    assert rules([*kept, [("get_order", {"id": 1}, "Order not found"), refund]]) == []
    assert rules([*kept, [("get_order", {"id": 2}, "found"), refund]]) == [
        ("get_order", "refund", ())
    ]


@pytest.mark.parametrize(
    ("model", "host"),
    [
        ("gpt-4.1", "api.openai.com"),
        ("claude-sonnet-5", "api.anthropic.com"),
        ("arn:aws:bedrock:us-east-1:123456789012:inference-profile/x", "bedrock-runtime"),
        ("qwen3", "localhost"),
    ],
)
def test_the_candidate_is_at_the_recorded_models_provider(model, host):
    text = document([[]], model=model)

    assert load(text).candidates == {}
    assert host in load(uncommented(text)).candidates["next"].base_url
    assert "123456789012" not in text


def test_no_personal_value_is_written():
    text = document(
        [
            ("get_ada@example.org", {}, "ok"),
            ("/home/ada/server.py_get_time", {}, "ok"),
            ("save", {"notes": {"ada": f"She asked about order {n} today."}}, "Error: ada"),
        ]
        for n in range(8)
    )

    assert "ada" not in text


AWKWARD = st.text(st.sampled_from("a*?[]!.\"'\\#=\n\r\t\x00\x7f\x85\u2028\u202eé😀 "), max_size=6)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(agent=AWKWARD, endings=st.lists(AWKWARD, min_size=2, max_size=2, unique=True), key=AWKWARD)
def test_names_stay_text_and_every_suggestion_loads(agent, endings, key):
    agent, read, write = f"x{agent}", f"get_x{endings[0]}", f"get_x{endings[1]}_and_delete"
    conversations = [
        [(read, {key: n}, "ok"), (write, {key: n, f"{key} note": f"It is number {n}."}, "ok")]
        for n in range(20)
    ]
    text = document(conversations, agent, model=f"gpt-{key}")
    lines = text.split("\n")

    assert all(line.isprintable() for line in lines)
    assert list(tomllib.loads(text)["agents"]) == [agent]
    assert configured_effect(write, load(text, agent)) == "write"
    assert configured_effect(read, load(uncommented(text), agent)) == "read"
    assert is_fit_to_write(read)
    for suggestion in re.findall(r"(?m)^ +# .*\n|(?:^# .*\n)+", text):
        load(text.replace(suggestion, uncommented(suggestion)), agent)
