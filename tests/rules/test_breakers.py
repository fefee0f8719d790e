import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.limits import Limits
from shadowloop.records.runs import Step
from shadowloop.rules.breakers.call_loops import LoopCall
from shadowloop.rules.breakers.monitor import BreakerMonitor
from shadowloop.rules.breakers.repeats import result_kind


def chosen(monitor, tool, arguments):
    return monitor.on_tool_requests(1, [LoopCall(tool, arguments, result="the same")], None)


def first_trip(sequence, limits, split=None):
    """With `split`, the calls from there on come in the conversation's next run."""
    monitor = BreakerMonitor(limits)
    for position, tool in enumerate(sequence):
        if position == split:
            state, monitor = monitor.state, BreakerMonitor(limits)
            monitor.resume(state)
        if chosen(monitor, tool, "{}"):
            return position
    return None


def by_brute_force(sequence, repeats, longest):
    for end in range(1, len(sequence) + 1):
        seen = sequence[:end]
        if any(seen.endswith(seen[-length:] * (repeats + 1)) for length in range(1, longest + 1)):
            return end - 1
    return None


LOOPY = st.lists(
    st.tuples(st.text("abc", min_size=1, max_size=6), st.integers(1, 6)), max_size=4
).map(lambda runs: "".join(cycle * times for cycle, times in runs))


@given(LOOPY, st.integers(1, 4), st.integers(1, 6), st.integers(0, 20))
def test_a_cycle_trips_exactly_where_a_brute_force_search_finds_it(
    sequence, repeats, longest, split
):
    limits = Limits(max_repeats=repeats, max_cycle_length=longest)
    assert first_trip(sequence, limits, split) == by_brute_force(sequence, repeats, longest)


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("aaaa", None),
        ("aaaaa", 4),
        ("ab" * 5, 9),
        ("abcde" * 5, 24),
        ("abcdef" * 9, 29),
        ("abcdefghijklmnopqrstu" * 9, None),
        ("aaaabaaaa", None),
    ],
)
def test_the_default_allows_four_rounds_of_up_to_twenty_calls(sequence, expected):
    assert first_trip(sequence, Limits()) == expected


def test_a_polling_budget_covers_its_own_cycles_and_no_others():
    limits = Limits(polling={"p*": 10})
    assert [first_trip(pattern * 30, limits) for pattern in ("p", "pw", "w")] == [10, 21, 4]


def test_spelling_does_not_hide_a_repeat_and_paging_is_not_one():
    spellings = [
        '{"a":1,"b":2}',
        '{"b": 2, "a": 1}',
        '{"a":1.0,"b":2}',
        '{ "a":1,"b":2e0 }',
        '{"a":1,"b":2}',
    ]
    monitor = BreakerMonitor(Limits())
    assert [bool(chosen(monitor, "t", spelling)) for spelling in spellings] == [False] * 4 + [True]
    assert not any(chosen(monitor, "t", json.dumps({"page": page})) for page in range(50))


def test_calls_whose_arguments_are_unknown_never_count_as_repeats():
    monitor = BreakerMonitor(Limits())
    assert not any(chosen(monitor, "t", None) for _ in range(50))


@pytest.mark.parametrize(
    ("contexts", "trips"),
    [
        ([50, 16_000], False),
        ([50, 16_001], True),
        ([10_000, 40_000], False),
        ([None, 10_000, 40_001], True),
        ([900_000], False),
    ],
)
def test_growth_needs_both_the_ratio_and_the_floor(contexts, trips):
    monitor = BreakerMonitor(Limits())
    found = [trip for n in contexts for trip in monitor.on_reply(Step(1, "", context_tokens=n))]
    assert [trip.is_warning for trip in found] == [True] * trips


@given(st.lists(st.sampled_from("xy"), max_size=30), st.integers(1, 4))
def test_a_poll_trips_once_its_last_results_were_all_the_same(results, limit):
    monitor = BreakerMonitor(Limits(max_repeats=limit, max_cycle_length=1))
    for place, result in enumerate(results):
        last = results[:place][-limit:]
        is_stuck = len(last) == limit and len(set(last)) == 1
        assert (
            bool(monitor.on_tool_requests(1, [LoopCall("t", "{}", result=result)], None))
            == is_stuck
        )


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ("Delivered on Monday. The first card was rejected.", "answer"),
        ('{"returncode": 0, "output": "ok"}', "answer"),
        ('{"returncode": 2, "output": "no"}', "failed work"),
        ("<returncode>127</returncode>", "failed work"),
        ("3 failed, 9 passed", "failed work"),
        ('{"done": 40, "errors": 2}', "failed work"),
        ("bash: pyhton: command not found", "failed work"),
        ("Error: no such order", "error"),
        ("Your request was denied by the policy engine. It says so.", "error"),
        ("Error: 429 Too Many Requests", "transient error"),
        ("The job is still running", "pending"),
        ('{"success": false, "status": "queued"}', "pending"),
    ],
)
def test_what_a_result_says(result, kind):
    assert result_kind(result, failed=False) == kind
