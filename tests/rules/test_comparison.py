import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.rules.comparison.calls import Call, comparable, compare
from shadowloop.server.config.root import AgentConfig

A1, A2, B1 = Call("a", "1"), Call("a", "2"), Call("b", "1")


@pytest.mark.parametrize(
    ("reference", "candidate", "kind"),
    [
        ([], [], "same"),
        ([A1, B1], [B1, A1], "same"),
        ([A1, B1], [A2, B1], "arguments"),
        ([A1], [A1, A1], "tool"),
        ([A1], [B1], "tool"),
        ([A1], [], "action"),
        ([], [A1], "action"),
        ([], None, "failed"),
    ],
)
def test_kinds(reference, candidate, kind):
    assert compare(reference, candidate).kind == kind


CALLS = st.lists(st.sampled_from([A1, A2, B1]), max_size=5)


@given(CALLS, CALLS)
def test_missed_and_extra_turn_one_side_into_the_other(reference, candidate):
    difference, reverse = compare(reference, candidate), compare(candidate, reference)
    assert sorted([*reference, *difference.extra]) == sorted([*candidate, *difference.missed])
    assert (reverse.kind, reverse.missed) == (difference.kind, difference.extra)
    assert (difference.kind == "same") == (not difference.missed and not difference.extra)


def same(first, second, **settings):
    agent = AgentConfig(**settings)
    return comparable("book", first, agent) == comparable("book", second, agent)


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ('{"n": 5}', '{"n": 5.0}', True),
        ('{"n": 0}', '{"n": -0.0}', True),
        ('{"s": "\\u00e9"}', '{"s": "é"}', True),
        ("", "{}", True),
        ('{"n": 1}', '{"n": true}', False),
        ('{"n": 5}', '{"n": "5"}', False),
        ('{"n": [1, 2]}', '{"n": [2, 1]}', False),
        ('{"id": 123456789012345678901}', '{"id": 123456789012345678902}', False),
        ('{"broken": ', '{"broken": ', True),
        ('{"broken": ', '{"other": ', False),
        ("[" * 100_000, "[" * 100_000, True),
    ],
    ids=range(11),
)
def test_which_arguments_are_equal(first, second, equal):
    assert same(first, second) is equal


def test_ignored_and_unordered_arguments_apply_to_their_tool_and_path():
    first = json.dumps({"summary": "x", "legs": [{"seats": [1, 2], "note": "a"}]})
    second = json.dumps({"summary": "y", "legs": [{"seats": [2, 1], "note": "b"}]})
    ignored = ["*.summary", "book.legs.note"]

    assert same(first, second, ignore_arguments=ignored, unordered_arguments=["book.legs.seats"])
    assert not same(first, second, ignore_arguments=ignored, unordered_arguments=["pay.legs.seats"])


@given(st.dictionaries(st.text(), st.integers(-(2**40), 2**40)), st.randoms())
def test_key_order_spacing_and_floats_never_matter(arguments, chance):
    respelt = [(key, float(value)) for key, value in arguments.items()]
    chance.shuffle(respelt)
    assert same(json.dumps(arguments), json.dumps(dict(respelt), indent=2, ensure_ascii=False))
