import itertools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shadowloop.rules.comparison.calls import ANY_ARGUMENTS, Call, comparable, compare
from shadowloop.server.config.root import AgentConfig, parse_config


def same(reference, candidate, agent):
    one, other = (
        comparable("refund", json.dumps(value), agent) for value in (reference, candidate)
    )
    difference = compare([one], [other], agent)
    return difference.kind == "same" and not difference.arguments


@pytest.mark.parametrize(
    ("tolerance", "reference", "candidate", "expected"),
    [
        (0.01, 10.0, 10.01, True),
        (0.01, 1.01, 1, True),
        (0.01, 10.0, 10.011, False),
        ("2%", 100, 98, True),
        ("2%", 98, 100, False),
        ("2%", -100, -102, True),
        ("2%", 0, 0.001, False),
        ("0.7%", 100, 100.7, True),
        (1e16, 0, 10**16, True),
        (1, 10**30, 10**30 + 2, False),
        (1, 1, True, False),
        (1, 5, "5", False),
        (1, 5, None, False),
        ("100%", float("inf"), 5, False),
        (1, [5, 9], [6, 8], True),
        (1, [5, 9], [9, 5], False),
        (1, [5], [5, 5], False),
    ],
)
def test_how_far_apart_numbers_may_be(tolerance, reference, candidate, expected):
    agent = AgentConfig(tolerances={"refund.amount": tolerance})
    assert same({"amount": reference}, {"amount": candidate}, agent) is expected


def test_a_tolerance_excuses_only_its_own_argument():
    agent = AgentConfig(tolerances={"*.price": 1, "pay.count": 1})
    assert same({"items": [{"price": 5}]}, {"items": [{"price": 6}]}, agent)
    assert not same({"price": 5, "count": 1}, {"price": 6, "count": 2}, agent)
    assert not same({"price": 5}, {"price": 6, "count": 2}, agent)


def test_an_agents_own_tolerance_is_not_hidden_by_a_wider_default():
    tables = {"*": {"tolerances": {"*.amount": 5}}, "a": {"tolerances": {"refund.amount": 0}}}
    config = parse_config({"agents": tables})
    assert same({"amount": 1}, {"amount": 2}, config.agent("other"))
    assert not same({"amount": 1}, {"amount": 2}, config.agent("a"))


def test_the_items_of_an_unordered_list_pair_up_within_the_tolerance():
    agent = AgentConfig(tolerances={"*.cost": 0.05}, unordered_arguments=["*.items"])

    def items(**costs):
        return {"items": [{"cost": cost, "id": name} for name, cost in costs.items()]}

    assert same(items(a=10, b=20), items(a=9.99, b=20), agent)
    assert not same(items(a=10, b=20), items(a=20, b=9.99), agent)


def test_arguments_nested_too_deep_to_walk_differ():
    agent = AgentConfig(tolerances={"*.n": 1})
    one, other = (comparable("a", "[" * 600 + n + "]" * 600, agent) for n in "12")
    assert compare([one], [other], agent).kind == "arguments"


WITHIN_ONE = AgentConfig(tolerances={"*.n": 1})
SIDES = st.lists(st.tuples(st.sampled_from("aab"), st.sampled_from([*range(6), None])), max_size=5)


def as_calls(side):
    return [Call(tool, ANY_ARGUMENTS if n is None else f'{{"n":{n}}}') for tool, n in side]


def max_pairs(reference, candidate):
    """By trying every order."""
    shorter, longer = sorted([reference, candidate], key=len)
    return max(
        sum(
            tool == other and (None in (n, m) or abs(n - m) <= 1)
            for (tool, n), (other, m) in zip(shorter, order, strict=False)
        )
        for order in itertools.permutations(longer)
    )


@given(SIDES, SIDES)
@example([("a", 1), ("a", 2)], [("a", 2), ("a", 3)])
def test_as_many_calls_are_paired_as_can_be(reference, candidate):
    difference = compare(as_calls(reference), as_calls(candidate), WITHIN_ONE)
    paired = max_pairs(reference, candidate)
    assert len(difference.missed) == len(reference) - paired
    assert len(difference.extra) == len(candidate) - paired
    assert (difference.kind == "same") == (paired == len(reference) == len(candidate))


@given(SIDES, SIDES)
@example([("a", 1), ("a", 2)], [("a", 2), ("a", 5)])
def test_a_call_that_both_sides_made_is_never_shown_as_a_difference(reference, candidate):
    reference, candidate = as_calls(reference), as_calls(candidate)
    difference = compare(reference, candidate, WITHIN_ONE)
    for call in difference.missed:
        assert difference.missed.count(call) <= reference.count(call) - candidate.count(call)
    for call in difference.extra:
        assert difference.extra.count(call) <= candidate.count(call) - reference.count(call)


@given(SIDES, SIDES, st.randoms())
def test_the_order_of_the_calls_never_matters(reference, candidate, chance):
    before = compare(as_calls(reference), as_calls(candidate), WITHIN_ONE)
    chance.shuffle(reference)
    chance.shuffle(candidate)
    assert compare(as_calls(reference), as_calls(candidate), WITHIN_ONE) == before
