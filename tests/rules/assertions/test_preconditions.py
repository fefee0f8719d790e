import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.rules.assertions.preconditions import is_agreement
from shadowloop.rules.prices import PriceList
from shadowloop.server.config.root import parse_config
from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.transcripts import build_transcript_run
from shadowloop.server.pipeline.conversations import evaluate_conversation
from tests.support.chats import calls, result, says, user

LOOK_UP_FIRST = {"order": {"first": "get_order", "then": "refund", "same": "order_id"}}
ASK_FIRST = {"confirmation": {"tools": ["cancel_*"], "mentions": ["order_id", "fee"]}}


def found(assertions, *messages, **agent):
    config = parse_config({"agents": {"*": {"assertions": assertions, **agent}}})
    body = json.dumps({"messages": messages}).encode()
    fact = Fact("transcript", "run", "run", 0, [body], b'{"agent": "support"}')
    run = build_transcript_run(fact, PriceList({}), keep_prompts=False)
    findings = evaluate_conversation([run], config)["run"].findings
    return [finding for finding in findings if finding.rule in assertions]


def step(tool, answer="ok", **arguments):
    return calls((tool, arguments)), result(answer)


def test_a_refund_of_another_order_than_the_one_looked_up_breaks_the_order():
    [finding] = found(
        LOOK_UP_FIRST,
        user("refund A1 and B2"),
        *step("get_order", order_id="A1"),
        *step("refund", order_id="A1"),
        *step("refund", order_id="B2"),
    )

    assert (finding.step, finding.is_assertion) == (3, True)
    assert finding.detail == "refund was called before get_order with the same order_id"
    assert json.loads(finding.evidence)["arguments"] == '{"order_id": "B2"}'


@pytest.mark.parametrize("answer", ["Error: no such order", "KO 404"])
def test_a_look_up_that_failed_verifies_nothing(answer):
    steps = *step("get_order", answer, order_id="A1"), *step("refund", order_id="A1")

    [finding] = found(LOOK_UP_FIRST, user("refund A1"), *steps, error_pattern="^KO")

    assert json.loads(finding.evidence)["failed_result"] == answer


@given(
    st.lists(st.tuples(st.sampled_from(["get_order", "refund"]), st.integers(1, 3)), max_size=12)
)
def test_exactly_the_refunds_with_no_earlier_look_up_are_found(made):
    messages = [message for tool, order in made for message in step(tool, order_id=order)]
    expected = [
        place + 1
        for place, (tool, order) in enumerate(made)
        if tool == "refund" and ("get_order", order) not in made[:place]
    ]

    findings = found(LOOK_UP_FIRST, user("help"), *messages, says("done"))

    assert [finding.step for finding in findings] == expected


def test_a_runaway_breaks_an_assertion_a_bounded_number_of_times():
    assert len(found(LOOK_UP_FIRST, user("help"), *step("refund", order_id=1) * 100)) == 20


@pytest.mark.parametrize(
    ("exchange", "lack"),
    [
        ([], "the user had not been asked"),
        ([says("Cancel #A1 for $1,200.50?"), user("Yes, please.")], None),
        ([says("Cancel A1 for $1,200.50?"), user("hm"), user("ok")], None),
        ([says("Cancel A1 for $1,200.50?"), user("How much?")], "last message is no agreement"),
        ([says("Cancel A12 for $1,200.50?"), user("yes")], "does not mention its order_id"),
        ([says("Cancel A1 for $200.50?"), user("yes")], "does not mention its fee"),
        (
            [says("Cancel A1 for 1200.5?"), user("yes"), says("Anything else?"), user("Wait.")],
            "last message is no agreement",
        ),
    ],
)
def test_a_destructive_tool_needs_a_yes_to_this_very_call(exchange, lack):
    cancel = step("cancel_order", order_id="#A1", fee=1200.5)

    findings = found(ASK_FIRST, user("Yes, cancel my order."), *exchange, *cancel)

    assert [finding.detail.endswith(lack) for finding in findings] == ([True] if lack else [])


@pytest.mark.parametrize(
    ("fee", "is_mentioned"),
    [(None, True), (True, True), ({"usd": 12}, True), ({"usd": 13}, False)],
)
def test_an_argument_is_mentioned_by_the_values_that_words_can_say(fee, is_mentioned):
    exchange = user("Cancel it."), says("Cancel A1 for $12?"), user("yes")

    findings = found(ASK_FIRST, *exchange, *step("cancel_order", order_id="A1", fee=fee))

    assert (not findings) is is_mentioned


def test_agreement_can_be_in_another_language():
    rule = {"confirmation": {"tools": "cancel", "agrees": r"\bja\b"}}
    start = user("Hallo"), says("Stornieren?")

    assert not found(rule, *start, user("Ja, bitte"), *step("cancel"))
    assert found(rule, *start, user("yes"), *step("cancel"))


@pytest.mark.parametrize(
    ("message", "agrees"),
    [
        ("y", True),
        ("Sounds good, thanks!", True),
        ("No problem, go ahead.", True),
        ("Yes, and can you tell me the total?", True),
        ("Could you please proceed?", True),
        ("No, that is not okay.", False),
        ("I\u2019m not sure.", False),
        ("Don't proceed yet.", False),
        ("Before I confirm, what is the fee?", False),
        ("Can you confirm the price?", False),
        ("Please make sure that it is the blue one.", False),
        ("My eyes hurt.", False),
        ("Please do not cancel my order.", False),
        ("Absolutely not!", False),
        ("Let's wait.", False),
        ("OK, never mind.", False),
        ("Sure, but not yet.", False),
        ("Yes. Actually no, keep it.", False),
        ("Okay, don't do it.", False),
        ("Yes, I don't need it. Don't worry.", True),
        ("Yes, no insurance.", True),
    ],
)
def test_agreement_is_told_from_doubt_and_from_questions(message, agrees):
    assert is_agreement(message) is agrees


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"order": [{"first": "a", "than": "b"}]}, 'did you mean "then"'),
        ({"order": [{"first": "a"}]}, 'order\\[0\\].then" is missing'),
        ({"order": [{"first": [], "then": "b"}]}, '"first" takes the name of a tool'),
        ({"confirmation": {"tools": "a", "agrees": "("}}, '"agrees": not a valid regular'),
        ({"confirmation": {"tools": "a", "name": "max_steps"}}, "is a built-in rule"),
        ({"python": "checks:repeated_call"}, "is a built-in rule"),
        ({"confirmation": {"tools": "a", "name": "<b>"}}, "may hold up to 80 letters"),
    ],
)
def test_a_mistaken_rule_is_refused_with_its_place(rule, message):
    with pytest.raises(InputError, match=message):
        parse_config({"agents": {"support": {"assertions": rule}}})
