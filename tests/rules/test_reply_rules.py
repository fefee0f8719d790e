"""Cost, the context window, repeated text and finish reasons."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.formats import chat
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, Text, ToolRequest
from shadowloop.records.runs import Run, Step
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.rules.breakers.replies import describe_repeated_passage
from tests.support.playback import read_transcripts

SORRY = "I am sorry for the confusion. Let me try that once more for you."


def found(steps, **limits):
    """Each step is given as a dict of its fields."""
    made = tuple(Step(number, "", **fields) for number, fields in enumerate(steps, start=1))
    findings, _ = find_trips(Run("r", "t", "a", 0, steps=made), Limits(**limits), BreakerState())
    return [(finding.step, finding.rule) for finding in findings]


def saying(text, *tools):
    requests = [ToolRequest(None, tool, "{}") for tool in tools]
    return {"decision": Message("assistant", (Text(text), *requests))}


@given(st.lists(st.none() | st.integers(0, 40), max_size=12), st.integers(1, 100))
def test_cost_trips_at_the_first_step_begun_over_the_limit(cents, limit):
    steps = [{"cost_usd": None if cost is None else cost / 100} for cost in cents]
    over = [n + 1 for n in range(len(cents)) if sum(filter(None, cents[:n])) > limit]
    assert found(steps, max_cost_usd=limit / 100) == [(n, "max_cost_usd") for n in over[:1]]


def test_a_run_exactly_on_its_budget_goes_on():
    assert found([{"cost_usd": 0.1}] * 4, max_cost_usd=0.3) == []


@pytest.mark.parametrize(
    ("model", "context", "limits", "trips"),
    [
        ("gpt-4o", 83_200, {}, False),  # 65% of 128,000
        ("gpt-4o", 83_201, {}, True),
        ("gpt-4", 5_400, {}, True),  # of 8,192
        ("claude-3-5-haiku-20241022", 130_000, {}, False),  # 65% of 200,000
        ("claude-3-5-haiku-20241022", 130_001, {}, True),
        ("our-own-model", 9_000_000, {}, False),
        (None, 9_000_000, {}, False),
        ("our-own-model", 651, {"context_window_tokens": 1_000}, True),
        ("gpt-4o", 100_000, {"context_window_tokens": 1_000_000}, False),
        ("gpt-4o", 100_000, {"max_context_share": 0.8}, False),
        ("gpt-4o", 127_000, {"max_context_share": None}, False),
    ],
)
def test_the_share_of_the_window(model, context, limits, trips):
    steps = [{"model": model, "context_tokens": context}]
    assert found(steps, **limits) == [(1, "context_window")] * trips


def test_a_tools_own_prompt_is_held_to_its_own_models_window():
    steps = [{"model": "gpt-4o", "context_tokens": n, "in_tool": True} for n in (9_000, 90_000)]
    assert found(steps, context_window_tokens=1_000) == [(2, "context_window")]


@pytest.mark.parametrize(
    ("reasons", "rule"),
    [
        (
            "length max_tokens MAX_TOKENS max_output_tokens model_context_window_exceeded",
            "truncated_reply",
        ),
        ("content_filter content-filter refusal SAFETY", "filtered_reply"),
        ("stop end_turn tool_calls tool_call tool_use stop_sequence pause_turn error", None),
    ],
)
def test_finish_reasons(reasons, rule):
    for reason in reasons.split():
        assert found([{"finish_reason": reason}]) == ([(1, rule)] if rule else [])
        assert found([{"finish_reason": reason}], check_finish_reason=False) == []


def test_one_step_can_break_several_rules():
    step = {"model": "gpt-4o", "context_tokens": 99_000, "finish_reason": "length"}
    rules = {rule for _, rule in found([step | saying(SORRY * 9)], max_context_tokens=10)}
    assert rules == {"context_growth", "context_window", "repeated_text", "truncated_reply"}


@given(st.text("aab", max_size=14), st.integers(1, 5))
def test_a_text_trips_where_it_has_come_once_too_often(letters, limit):
    at = [letters.find(letter * (limit + 1)) for letter in "ab"]
    expected = sorted((index + limit + 1, "repeated_text") for index in at if index >= 0)[:1]
    assert found([saying(SORRY + letter) for letter in letters], max_text_repeats=limit) == expected


def test_short_texts_steps_with_calls_and_a_tools_own_prompts_are_not_repeated_text():
    assert found([saying("Let me check the next one.")] * 9) == []
    assert found([saying(SORRY, "get_job")] * 9) == []
    assert found([saying(SORRY) | {"in_tool": True}] * 9) == []
    assert found([saying(SORRY * 20)] * 9, max_text_repeats=None) == []


def test_spacing_and_a_failed_call_hide_no_repeat():
    steps = [saying(SORRY.replace(" ", space)) for space in (" ", "  ", "\n", "\t")]
    assert found([*steps, {}, saying(SORRY)]) == [(6, "repeated_text")]


@pytest.mark.parametrize(
    ("reply", "trips"),
    [
        ("Well. " + "the " * 200, True),
        ("申し訳ありません。" * 60, True),
        ("\n".join([SORRY + SORRY.upper()] * 5), True),
        ("\n".join([SORRY + SORRY.upper()] * 4), False),
        ("no " * 100, False),
        ("-" * 2_000 + "0, " * 2_000, False),
        ("".join(f"| order {n} | delivered to the front desk |\n" for n in range(99)), False),
        ("```\n" + "print('hi')\n" * 99 + "```", False),
        ("```\n" + "print('hi')\n" * 99, True),
    ],
    ids=range(9),
)
def test_chanting_in_one_reply(reply, trips):
    assert found([saying(reply)]) == [(1, "repeated_text")] * trips


def repeats_by_brute_force(text, limit):
    for period in range(1, len(text) // (limit + 1) + 1):
        rounds = max(limit + 1, -(-500 // period))
        equal = bytes(a == b for a, b in zip(text, text[period:], strict=False))
        if b"\1" * (period * (rounds - 1)) in equal:
            return True
    return False


@pytest.mark.parametrize("seed", range(150))
def test_a_chant_is_found_exactly_where_a_brute_force_search_finds_one(seed):
    rng = random.Random(seed)

    def noise(size):
        return "".join(rng.choices("ab", k=size))

    limit, period = rng.randint(3, 5), rng.choice([rng.randint(1, 130), rng.randint(120, 300)])
    size = max(period * (limit + 1), -(-500 // period) * period) + rng.randint(-4, 2)
    text = noise(rng.randrange(200)) + (noise(period) * 600)[:size] + noise(rng.randrange(200))
    assert bool(
        describe_repeated_passage(text, Limits(max_text_repeats=limit))
    ) == repeats_by_brute_force(text, limit)


def test_no_successful_public_run_repeats_its_text(data):
    runs = [run for path in data.glob("*.jsonl.gz") for run in read_transcripts(path)]
    successful = [run["messages"] for run in runs if run.get("success")]
    assert len(successful) == 253
    for messages in successful:
        said = [
            chat.parse_message(message) for message in messages if message["role"] == "assistant"
        ]
        assert found([{"decision": message} for message in said], max_steps=None) == []


@pytest.mark.parametrize(
    "limits", [{"max_context_share": 65}, {"context_window_tokens": 0}, {"max_cost_usd": -1}]
)
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(ValueError, match=f"{next(iter(limits))} must be"):
        Limits(**limits)
