import itertools
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.rules.comparison.calls import comparable
from shadowloop.server.comparison.decisions import Aspect, Decision, find_differences
from shadowloop.server.comparison.divergence import Draws, merge_scores, score_draws
from shadowloop.server.config.root import AgentConfig

AGENT = AgentConfig()
EFFECTS = {"refund": "write", "close": "write", "get_order": "read", "escalate": "handoff"}
differences = partial(find_differences, agent=AGENT)


def decision(*calls, reply="Done.", finish_reason="stop"):
    made = [(EFFECTS[tool], comparable(tool, json.dumps(given), AGENT)) for tool, given in calls]
    return Decision.of(made, None if calls else [reply], [finish_reason])


def no_judge(subject, reference, candidate):
    return None


CALLS = st.tuples(st.sampled_from(list(EFFECTS)), st.fixed_dictionaries({"n": st.integers(1, 3)}))
DECISIONS = st.builds(
    lambda calls, reply, ending: decision(*calls, reply=reply, finish_reason=ending),
    st.lists(CALLS, max_size=3),
    st.sampled_from(["I refunded $20.", "I refunded $30.", "Sorry, I cannot help with that."]),
    st.sampled_from(["stop", "length", "refusal"]),
)


def test_a_noisy_note_does_not_hide_the_amount_beside_it():
    recorded = decision(("refund", {"amount": 20, "note": "The parcel came back damaged."}))
    chosen = decision(("refund", {"amount": 2000, "note": "It was broken when it arrived."}))
    found = differences(recorded, chosen, judge=no_judge)

    assert found[Aspect("missed_writes", "refund", "amount", "larger")] is True
    assert found[Aspect("differing_prose", "refund", "note")] is None
    assert Aspect("missed_writes", "refund", "note") not in found


@pytest.mark.parametrize(
    ("recorded", "chosen", "limits"),
    [
        (decision(("get_order", {})), decision(), {"missed_reads", "stopped_early"}),
        (decision(), decision(("get_order", {})), {"extra_reads", "kept_going"}),
        (decision(), decision(("escalate", {})), {"more_handoffs", "kept_going"}),
        (decision(), decision(finish_reason="length"), {"added_cut_replies", "differing_replies"}),
        (decision(), decision(finish_reason="refusal"), {"added_refusals", "differing_replies"}),
        (decision(("refund", {})), Decision(is_unjudged=True), {"unjudged_steps", "missed_writes"}),
    ],
)
def test_each_kind_of_difference_counts_in_its_limits(recorded, chosen, limits):
    assert {aspect.limit for aspect in differences(recorded, chosen, judge=no_judge)} == limits


@given(DECISIONS, DECISIONS)
def test_changing_places_gives_the_opposite_aspects_and_only_equals_give_none(one, other):
    forth, back = differences(one, other, judge=no_judge), differences(other, one, judge=no_judge)

    assert {aspect.opposite: differs for aspect, differs in forth.items()} == back
    assert (not forth) == (one == other)


def draws(recorded, decisions):
    return Draws(decisions, [differences(recorded, decisions[0], judge=no_judge)])


@given(DECISIONS, DECISIONS, DECISIONS, st.integers(1, 3), st.integers(1, 3))
def test_an_equal_candidate_and_the_control_score_the_same_on_average(
    recorded, one, other, own, controls
):
    """This holds whatever was recorded, so the conversation's course cannot bias it."""
    net = {}
    for drawn in itertools.product((one, other), repeat=own + controls):
        sides = draws(recorded, drawn[:own]), draws(recorded, drawn[own:])
        for score in score_draws(recorded, *sides, differences):
            added = score.anywhere.candidate_low - score.anywhere.control_low
            net[score.aspect] = net.get(score.aspect, 0) + added

    assert net == pytest.approx(dict.fromkeys(net, 0))


def test_the_steps_of_a_conversation_add_up_to_the_chance_that_any_differs():
    recorded, other = decision(("refund", {"n": 1})), decision(("refund", {"n": 2}))
    half = score_draws(recorded, draws(recorded, [recorded, other]), None, differences)
    [merged] = [
        merged_score
        for merged_score in merge_scores(half * 3)
        if merged_score.aspect == Aspect("missed_writes")
    ]

    assert (merged.anywhere.candidate_low, merged.total.candidate_low) == (7 / 8, 1.5)
