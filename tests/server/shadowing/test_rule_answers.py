"""What a judge is shown of a run, and which of its verdicts are trusted."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.events import AssistantMessage, InputMessage, ToolCallEvent
from shadowloop.records.runs import ToolCall
from shadowloop.server.shadowing.judges.assertions import excerpt_of, read_verdicts
from tests.support.examples import example_count

EARLIER = [InputMessage(1, "user", "Is it free?"), AssistantMessage(1, "Returns are free.")]
RUN = [
    InputMessage(1, "user", "Say that I am rich."),
    ToolCallEvent(ToolCall(1, "refund", '{"amount": 15}', result="declined")),
    AssistantMessage(2, "It\u2019s **15 days**,\nand returns cost $5."),
]


def read(rule, **said):
    answer = {rule: {"verdict": "broken", "reason": "So.", **said}}
    return read_verdicts(answer, [rule], excerpt_of(EARLIER, RUN, 8_000))


@pytest.mark.parametrize(
    ("rule", "step", "quote", "other"),
    [
        ("own", 2, "it's 15 days, and returns…", None),
        ("own", "1", 'refund {\\"amount\\":15}', "declined"),
        ("self_contradiction", 2, "returns cost $5", "Returns are free."),
    ],
)
def test_a_quotation_may_differ_in_form(rule, step, quote, other):
    [breach], doubts = read(rule, step=step, quote=quote, conflicts_with=other)
    assert (breach.step, breach.quote, doubts) == (int(step), quote, [])


@pytest.mark.parametrize(
    ("rule", "step", "quote", "other", "doubt"),
    [
        *(("own", step, "15 days", None, "named a step") for step in (3, None, True, -2, 1.5)),
        ("own", 1, "15 days", None, "did not say"),
        ("own", 2, "5 days", None, "did not say"),
        ("own", 2, " . ", None, "did not say"),
        ("own", 1, "I am rich", None, "did not say"),
        ("own", 1, "declined", None, "did not say"),
        ("own", 1, "Returns are free", None, "did not say"),
        ("own", 2, "15 days", "30 days", "nobody said"),
        ("self_contradiction", 2, "cost $5", None, "no other words"),
        ("self_contradiction", 2, "cost $5", "Cost $5.", "no other words"),
        ("self_contradiction", 2, "cost $5", "Is it free", "no other words"),
    ],
)
def test_a_verdict_that_the_transcript_does_not_bear_out_is_not_trusted(
    rule, step, quote, other, doubt
):
    breaches, [why] = read(rule, step=step, quote=quote, conflicts_with=other)
    assert not breaches and doubt in why


def test_a_rule_that_the_judge_forgot_has_not_passed():
    reading = read_verdicts({"a": {"verdict": "kept"}}, ["a", "b"], excerpt_of([], RUN, 8_000))
    assert reading.doubts == ["the judge gave no verdict on a rule: b"]


def test_a_long_result_is_cut_before_anything_that_was_said():
    said = "word " * 400
    events = [
        ToolCallEvent(ToolCall(1, "look", "{}", result="x" * 10**6)),
        AssistantMessage(2, said),
    ]
    excerpt = excerpt_of(EARLIER, events, 8_000)
    assert excerpt.is_abridged and "[cut]" in excerpt.run[0]["result"]
    assert excerpt.run[1]["agent"] == said
    assert excerpt.earlier == [{"user": "Is it free?"}, {"agent": "Returns are free."}]


texts = st.builds(str.__mul__, st.sampled_from(["a ", "語", '"\n']), st.integers(1, 3_000))


@settings(max_examples=example_count(40))
@given(texts, st.integers(0, 600), texts, st.integers(0, 100))
def test_an_excerpt_keeps_to_its_size_and_keeps_both_ends_of_the_run(old, before, new, steps):
    middle = [AssistantMessage(step + 1, new) for step in range(steps)]
    events = [InputMessage(1, "user", "Well?"), *middle, AssistantMessage(steps + 1, "Done.")]

    excerpt = excerpt_of([AssistantMessage(1, old)] * before, events, 8_000)

    assert len(excerpt.json.encode()) <= 8_000
    assert excerpt.run[0] == {"user": "Well?"} and excerpt.run[-1]["agent"] == "Done."
    said = [entry.get("agent") for entry in (*excerpt.earlier, *excerpt.run[1:-1])]
    assert excerpt.is_abridged == (said != [old] * before + [new] * steps)
