import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.rules.comparison.calls import (
    comparable,
    compare,
    is_same_but_for_wording,
    unequal_calls,
)
from shadowloop.rules.comparison.fields import ArgumentDifference, choice_arguments
from shadowloop.server.config.root import AgentConfig

EXACT = AgentConfig()
AGENDA = "We go through the plan and the budget together. " * 8


def call(agent=EXACT, **arguments):
    return comparable("act", json.dumps(arguments), agent)


def verdicts(difference):
    return [
        (argument.argument, argument.differs, argument.kind) for argument in difference.arguments
    ]


@pytest.mark.parametrize(
    ("name", "one", "other", "differs", "kind"),
    [
        ("amount", 20, 2000, True, "value"),
        ("amount", 20, None, True, "value"),
        ("order_id", "W1", "W2", True, "value"),
        ("zip_code", "10001", "10002", True, "value"),
        ("filePath", "/My Files/a b c.txt", "/My Files/a b d.txt", True, "value"),
        ("to", "a@example.com", "b@example.com", True, "value"),
        ("address1", "12 North Main Street", "12 North Park Street", True, "value"),
        ("hotel", "Le Marais Boutique", "Good Night", True, "value"),
        ("reason", "no longer needed", "ordered by mistake", True, "value"),
        ("reason", "damaged_item", "wrong_item", True, "value"),
        ("item_ids", ["1", "1"], ["1"], True, "value"),
        ("card", "[masked:card]", "paypal", True, "value"),
        ("card", "[masked:card:0123456789ab]", "[masked:card:ba9876543210]", True, "value"),
        ("body", "We refunded $20.", "We have refunded $2,000.", True, "text"),
        ("body", AGENDA + "It costs $20.", AGENDA + "It costs $200.", True, "text"),
        ("body", "See you on May 3.", "See you on May 4.", True, "text"),
        ("body", AGENDA + "Try May 3.", AGENDA + "Try May 4.", None, "text"),
        ("reason", "damaged item", "item arrived damaged", None, "text"),
        ("reason", "The customer changed her mind", "Not wanted", None, "text"),
        ("note", "Refund", "Money back", None, "text"),
        ("note", "Sent at her request", None, None, "text"),
        ("why", "it came in a broken box", "the box was crushed", None, "text"),
        ("command", "head -n 5 a.txt", "sed 6q a.txt", None, "text"),
        ("sql", "SELECT 1 LIMIT 5", "SELECT 1 LIMIT 6", None, "text"),
        ("content", "if a:\n  b\n  c", "if a:\n  b\nc", None, "text"),
        ("password", "aBc", "abc", None, "text"),
        ("item_ids", ["1", "2"], ["2", "1"], None, "text"),
        ("cc", ["a@example.com"] * 2, ["a@example.com"], None, "text"),
        ("cc", [], None, None, "text"),
        ("card", "[masked:card]", "[masked:card]", None, "mask"),
        ("order_id", "[masked:card:0123456789ab]", "4539148803436467", None, "mask"),
        ("order_id", "[masked:card]", 4539148803436467, None, "mask"),
        ("order_id", "[masked:card]", "4539148803436468", True, "value"),
        ("url", "db://bob:[masked:secret]@a", "db://bob:one@a", None, "mask"),
        ("url", "db://bob:[masked:secret]@a", "db://bob:one@b", True, "value"),
        ("note", "To [masked:card]", "Paid to [masked:card]", None, "mask"),
    ],
)
def test_an_argument_is_compared_by_what_it_holds(name, one, other, differs, kind):
    reference, candidate = call(id=1, **{name: one}), call(id=1, **{name: other})

    difference = compare([reference], [candidate])

    assert verdicts(difference) == [(name, differs, kind)]
    expected = ("arguments", (reference,), (candidate,)) if differs else ("same", (), ())
    assert (difference.kind, difference.missed, difference.extra) == expected


def test_a_reworded_note_does_not_hide_an_amount():
    reference = call(lines=[{"usd": 20}], note="As asked")
    candidate = call(lines=[{"usd": 2000}], note="On request")

    assert compare([reference], [candidate]).arguments == (
        ArgumentDifference("act", "lines.usd", True, "value", 1, "20", "2000"),
        ArgumentDifference("act", "note", None, "text", 0, "As asked", "On request"),
    )


def test_calls_of_one_tool_are_paired_by_likeness():
    reference = [call(amount=1, id="A", who="x"), call(amount=2, id="B", who="y")]
    candidate = [call(amount=3, id="B", who="y"), call(amount=4, id="A", who="x")]

    found = compare(reference, candidate).arguments

    assert sorted((argument.reference, argument.candidate) for argument in found) == [
        ("1", "4"),
        ("2", "3"),
    ]


def test_equal_pseudonyms_and_equal_prose_are_the_same():
    card = "[masked:card:0123456789ab]"
    difference = compare(
        [call(card=card, note="It is done.")], [call(card=card, note="it is done")]
    )
    assert (difference.kind, difference.arguments) == ("same", ())


def test_the_agents_settings_come_first():
    agent = AgentConfig(
        ignore_arguments=["*.note"], unordered_arguments=["*.ids"], tolerances={"*.usd": 1}
    )
    reference = call(agent, note="a", ids=[1, 2], usd=5, card="[masked:card]", n=1)
    candidate = call(agent, note="b", ids=[2, 1], usd=6, card="[masked:card]", n=2)

    assert verdicts(compare([reference], [candidate], agent)) == [
        ("card", None, "mask"),
        ("n", True, "value"),
    ]


def test_what_a_schema_restricts_is_never_prose():
    line = {"properties": {"note": {"const": "x"}, "next": {"$ref": "#/$defs/line"}}}
    properties = {
        "note": {"anyOf": [{"enum": ["sent to the card", "sent by cheque"]}, {"type": "null"}]},
        "lines": {"items": {"$ref": "#/$defs/line"}},
        "text": {"type": "string"},
    }
    tool = {"name": "act", "parameters": {"properties": properties, "$defs": {"line": line}}}

    choices = choice_arguments(json.dumps([tool]))

    assert choices == {"act.note", "act.lines.note"}
    assert choice_arguments(json.dumps([{"type": "function", "function": tool}])) == choices
    reference, candidate = [call(note="sent to the card")], [call(note="sent by cheque")]
    assert (
        compare(reference, candidate).kind,
        compare(reference, candidate, EXACT, choices).kind,
    ) == (
        "same",
        "arguments",
    )


@pytest.mark.parametrize("text", [None, "", "{", "5", "[1]", '[{"name": "a", "parameters": 1}]'])
def test_unreadable_tool_definitions_restrict_nothing(text):
    assert choice_arguments(text) == frozenset()


@pytest.mark.parametrize(
    ("reference", "candidate", "expected"),
    [
        (call(note="As asked", card="[masked:card]"), call(note="Hi", card="[masked:card]"), True),
        (call(note="As asked"), call(), True),
        (call(note="As asked", usd=1), call(note="Hi", usd=2), False),
        (call(note="Paid $1"), call(note="Paid $2"), False),
        (call(command="rm -r a b c"), call(command="ls -l a b c"), False),
        (call(password="aBc"), call(password="abc"), False),
        (call(seats=[1, 2, 3, 4]), call(seats=[4, 3, 2, 1]), False),
    ],
)
def test_only_prose_counts_as_wording(reference, candidate, expected):
    assert is_same_but_for_wording(reference, candidate, EXACT) is expected
    assert unequal_calls([reference], [candidate], EXACT) == ([reference], [candidate])


VALUES = st.sampled_from(
    [1, 2, None, "a", "A", "Pay $1", "Pay $2", "[masked:card]", [1, 2], [2, 1]]
)
ARGUMENTS = st.dictionaries(st.sampled_from(["id", "note", "query"]), VALUES).map(json.dumps)
CALLS = st.lists(
    st.builds(comparable, st.sampled_from("aab"), ARGUMENTS | st.just("{"), st.just(EXACT)),
    max_size=4,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(CALLS, CALLS)
def test_swapping_the_sides_mirrors_the_difference(reference, candidate):
    forward, back = compare(reference, candidate), compare(candidate, reference)

    mirrored = [
        argument._replace(
            direction=-argument.direction,
            reference=argument.candidate,
            candidate=argument.reference,
        )
        for argument in back.arguments
    ]
    assert (forward.kind, forward.missed, forward.extra) == (back.kind, back.extra, back.missed)
    assert sorted(forward.arguments, key=repr) == sorted(mirrored, key=repr)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(CALLS, CALLS)
def test_unequal_calls_are_never_passed_in_silence(reference, candidate):
    difference = compare(reference, candidate)
    is_silent = difference.kind == "same" and not difference.arguments
    assert is_silent == (sorted(reference) == sorted(candidate) and "masked" not in repr(reference))


def test_many_calls_and_long_lists_take_little_time():
    reference, candidate = (
        [call(id=n, note=f"{word} it") for n in range(2000)] for word in ("Do", "Try")
    )
    rows = [{"id": n} for n in range(20_000)]
    started = time.process_time()

    assert compare(reference, candidate).kind == "same"
    assert compare([call(rows=[*rows, 1])], [call(rows=[*rows, 2])]).kind == "arguments"
    assert time.process_time() - started < 5
