import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.runs import Run, TurnCall, TurnStep, TurnTrace
from shadowloop.server.comparison.grading import evaluate_turn, grade
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.replays import Condition, ReplayedTurn, TrialPlan, UserTurn
from shadowloop.server.facts.suites import SuiteCase

BLANK = Run("run", "run", "support", 0, declared_effects={"look": "read", "pass_on": "handoff"})


def case_of(recorded, **criteria):
    """Each turn is a list of the amounts that were paid in it."""
    paid = [[{"tool": "pay", "arguments": {"amount": n}} for n in turn] for turn in recorded]
    turns = [{"user": "go", "steps": [{"calls": calls}, {"says": "Right."}]} for calls in paid]
    writes = [call for calls in paid for call in calls]
    return SuiteCase.model_validate(
        {"id": "c", "turns": turns, "criteria": {"writes": writes, **criteria}}
    )


def failures(case, made, *, anchored=True, reply="Right.", seconds=1):
    """`made` has each turn's calls: an amount to pay, or a tool's name."""
    plan = TrialPlan(
        agent="a", candidate="c", definition="", case=case, condition=Condition(), trial=0, seed=0
    )
    played = [
        ReplayedTurn(
            number=number,
            cue=UserTurn(message="go", anchor=number if anchored else None),
            reply=reply,
            play=TurnTrace(
                steps=(TurnStep("m", 0, 1), TurnStep("m", 1, 2)),
                calls=tuple(
                    TurnCall(1, call, "{}", "recorded", "ok")
                    if isinstance(call, str)
                    else TurnCall(1, "pay", json.dumps({"amount": call}), "recorded", "ok")
                    for call in calls
                ),
            ),
            started_ns=1,
            ended_ns=1 + seconds * 10**9,
        )
        for number, calls in enumerate(made)
    ]
    agent = AgentConfig.model_validate({"assertions": {"order": case.criteria.order}})
    turns = [evaluate_turn(plan, played[:n], turn, BLANK, agent) for n, turn in enumerate(played)]
    return [
        (failure.criterion, failure.detail.split()[0], failure.turn)
        for failure in grade(case.criteria, turns, agent).failures
    ]


conversations = st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=4)


@given(conversations, st.booleans())
def test_the_recorded_writes_pass_in_any_order_within_their_turns(recorded, anchored):
    assert failures(case_of(recorded), [turn[::-1] for turn in recorded], anchored=anchored) == []


@given(conversations, conversations)
def test_with_its_own_history_a_candidate_passes_by_the_whole_multiset(recorded, made):
    is_same = sorted(n for turn in recorded for n in turn) == sorted(
        n for turn in made for n in turn
    )

    assert (failures(case_of(recorded), made, anchored=False) == []) == is_same


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ([[5], [5], []], []),  # early, and again where the history does not show that
        ([[5], [], []], []),
        ([[], [], []], [("writes", "missed", 2)]),
        ([[], [5, 5], []], [("writes", "extra", 2)]),
        ([[], [5], [5]], [("writes", "extra", 3)]),  # though the history shows it made
        ([[], [], [5]], [("writes", "missed", 2), ("writes", "extra", 3)]),
        ([[7], [5, 7], []], [("writes", "extra", 2)]),
    ],
)
def test_anchored_turns_count_a_write_as_the_candidate_could_know_it(made, expected):
    assert failures(case_of([[], [5], []]), made) == expected


def test_a_write_that_is_not_known_to_be_the_same_fails():
    reordered = failures(case_of([[[1, 2]]]), [[[2, 1]]])

    assert reordered == [("writes", "missed", 1), ("writes", "extra", 1)]


def test_each_criterion_fails_by_its_own_name():
    case = case_of(
        [[5]], handoff=False, order=[{"first": "look", "then": "pay"}], max_turn_seconds=2
    )

    assert failures(case, [["look", 5]]) == []
    assert failures(case, [[5, "pass_on"]], seconds=3) == [
        ("order", "pay", 1),
        ("latency", "a", 1),
        ("handoff", "it", 1),
    ]
    assert failures(case_of([[]], handoff=True), [[]]) == [("handoff", "it", None)]


def test_what_the_entry_returned_is_held_to_the_assertions_unless_they_are_tolerated():
    invented = "Your ticket is ZX81234Q."

    assert failures(case_of([[]]), [[]], reply=invented) == [
        ("assertions", "unknown_identifier:", 1)
    ]
    assert failures(case_of([[]], tolerated=["unknown_*"]), [[]], reply=invented) == []
    assert failures(case_of([[]], assertions=False), [[]], reply=invented) == []
