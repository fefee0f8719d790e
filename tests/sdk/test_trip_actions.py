"""The rules on replies, live, and what a trip does."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

import shadowloop as sl
from tests.support.chats import calls, says, usage, user
from tests.support.loops import loop, scripted
from tests.support.playback import completion

SAME = calls(("lookup", {"id": 1}))
SORRY = "I am sorry for the confusion. Let me try that once more for you."
TOOLS = {"lookup": sl.tool(lambda id: "ok", name="lookup")}
FINDINGS = "SELECT status, step, rule FROM runs JOIN findings USING (run_id) ORDER BY step, rule"


def runaway():
    return loop(scripted(*[SAME] * 9, says("done")), TOOLS)


def test_a_run_over_its_budget_begins_no_further_step(recording):
    # At gpt-4o's $2.50 and $10 a million tokens, each step costs $0.025 + $0.01.
    chat = scripted(*[calls(("lookup", {"id": n}), usage=usage(10_000, 1_000)) for n in range(9)])

    with pytest.raises(sl.BreakerTripped, match=r"\$0.1050 spent \(limit \$0.1\)"):
        sl.agent(lambda: loop(chat, TOOLS), breaker=sl.Breaker(max_cost_usd=0.1))()

    assert recording.rows(FINDINGS) == [("tripped", 4, "max_cost_usd")]
    assert recording.rows("SELECT cost_usd FROM runs") == [(pytest.approx(0.105),)]


def test_an_unknown_price_never_trips(recording):
    chat = sl.model(lambda messages: completion(says("hi", usage=usage(10**6)), "our-own-model"))
    breaker = sl.Breaker(max_cost_usd=1e-9)
    sl.agent(lambda: [chat([user("x")]) for _ in range(3)], breaker=breaker)()
    assert recording.rows(FINDINGS) == []


def test_a_full_window_warns_once_and_the_run_goes_on(recording, caplog):
    chat = scripted(SAME | {"usage": usage(96_000)}, says("done", usage=usage(97_000)))

    assert sl.agent(lambda: loop(chat, TOOLS), name="a", breaker=sl.Breaker())() == "done"

    assert caplog.messages == [
        "a at step 1: context_window: the context fills 75% of the window, 96,000 of 128,000 tokens (limit 65%)"
    ]
    assert recording.rows(FINDINGS) == [("ok", 1, "context_window")]


@pytest.mark.parametrize(
    ("on_trip", "status"),
    [(None, "ok"), ("fallback", "ok"), ({"truncated_reply": "fallback"}, "tripped")],
)
def test_a_truncated_reply_stops_a_run_only_if_named(recording, on_trip, status):
    reply = {
        "role": "assistant",
        "content": [{"type": "text", "text": "We"}],
        "stop_reason": "max_tokens",
    }
    chat = sl.model(lambda messages: reply)
    sl.agent(lambda: chat([user("x")]), breaker=sl.Breaker(on_trip=on_trip, fallback=""))()
    assert recording.rows(FINDINGS) == [(status, 1, "truncated_reply")]


@pytest.mark.parametrize("memory", ["history", "conversation id"])
def test_a_text_that_repeats_across_turns_is_seen(recording, memory):
    @sl.agent(breaker=sl.Breaker(fallback="stopped"))
    def handle(history):
        if memory == "conversation id":
            sl.annotate(conversation="c")
            history = []
        return loop(scripted(says(SORRY)), {}, history)

    history = []
    assert [handle(history) for _ in range(5)] == [SORRY] * 5
    assert recording.rows(FINDINGS) == [("ok", 1, "repeated_text")]
    assert recording.rows("SELECT is_warning FROM findings") == [(True,)]


def test_a_text_that_repeats_in_one_run_is_seen_without_history_or_content(recording):
    recording.configure(capture_content=False)
    chat = scripted(says(SORRY))
    sl.agent(lambda: [chat([user("x")]) for _ in range(9)], breaker=sl.Breaker(fallback=""))()
    assert recording.rows(FINDINGS) == [("tripped", 5, "repeated_text")]


def test_a_rule_that_warns_hides_none_that_stops(recording):
    breaker = sl.Breaker(max_steps=7, on_trip={"repeated_call": "warn"}, fallback="stopped")
    assert sl.agent(runaway, breaker=breaker)() == "stopped"

    assert recording.rows(FINDINGS) == [
        ("tripped", 5, "repeated_call"),
        ("tripped", 8, "max_steps"),
    ]
    [span] = recording.spans("invoke_agent")
    [warning] = json.loads(span.attributes["shadowloop.breaker.warnings"])
    assert (warning["step"], warning["rule"]) == (5, "repeated_call")


def test_a_warning_is_a_finding_without_content_too(recording):
    recording.configure(capture_content=False)
    sl.agent(runaway, breaker=sl.Breaker(on_trip="warn"))()
    assert recording.rows(FINDINGS) == [("ok", 5, "repeated_call")]


def test_one_action_stands_for_every_rule(recording):
    assert sl.agent(runaway, breaker=sl.Breaker(max_steps=2, on_trip="warn"))() == "done"
    assert recording.rows(FINDINGS) == [("ok", 3, "max_steps"), ("ok", 5, "repeated_call")]


def test_a_rule_can_raise_although_there_is_a_fallback(recording):
    with pytest.raises(sl.BreakerTripped):
        sl.agent(runaway, breaker=sl.Breaker(fallback="", on_trip={"repeated_call": "raise"}))()


def stubborn():
    for _ in range(3):
        with contextlib.suppress(Exception):
            runaway()


def answer_of(kind, breaker):
    mark = sl.agent(breaker=breaker)

    async def coroutine():
        stubborn()

    async def raising_coroutine():
        runaway()

    def generator():
        yield runaway()

    async def async_generator():
        yield runaway()

    async def read():
        return [item async for item in mark(async_generator)()][-1]

    return {
        "function": mark(stubborn),
        "coroutine": lambda: asyncio.run(mark(coroutine)()),
        "raising coroutine": lambda: asyncio.run(mark(raising_coroutine)()),
        "generator": lambda: list(mark(generator)())[-1],
        "async generator": lambda: asyncio.run(read()),
    }[kind]()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "kind", ["function", "coroutine", "raising coroutine", "generator", "async generator"]
)
def test_a_hook_is_called_once_before_the_answer_and_its_error_is_kept(
    recording, caplog, kind, is_async, fails
):
    paged = []

    def page(trip):
        paged.append((trip.rule, trip.step))
        if fails:
            raise OSError("the pager is down")

    async def page_async(trip):
        await asyncio.sleep(0)
        page(trip)

    recording.expected_errors = int(fails)
    breaker = sl.Breaker(on_trip=page_async if is_async else page, fallback=lambda _: len(paged))

    assert answer_of(kind, breaker) == 1
    assert paged == [("repeated_call", 5)]
    assert ("the pager is down" in caplog.text) is fails


def test_after_its_hook_a_run_without_a_fallback_raises(recording):
    paged = []
    helper = sl.agent(runaway, name="helper")
    breaker = sl.Breaker(on_trip={"repeated_call": paged.append})

    with pytest.raises(sl.BreakerTripped):
        sl.agent(lambda: (stubborn(), helper()), breaker=breaker)()
    assert len(paged) == 1


def test_a_tripped_run_that_is_abandoned_still_escalates(recording):
    paged = []

    @sl.agent(breaker=sl.Breaker(on_trip=paged.append))
    def handle():
        yield stubborn()
        yield "more"

    stream = handle()
    next(stream)
    stream.close()
    assert len(paged) == 1


def test_cancelling_the_agent_does_not_cancel_its_hook(recording):
    async def main():
        began, release, paged = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def page(trip):
            began.set()
            await release.wait()
            paged.set()

        @sl.agent(breaker=sl.Breaker(on_trip=page))
        async def handle():
            runaway()

        task = asyncio.create_task(handle())
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        release.set()
        await asyncio.wait_for(paged.wait(), 60)
        return task.cancelled()

    assert asyncio.run(main())


@pytest.mark.parametrize(
    ("on_trip", "message"),
    [
        ({"cost": "warn"}, "no rule 'cost'.*max_cost_usd"),
        ("log", "not 'log'"),
        ("fallback", "give the Breaker a fallback"),
    ],
)
def test_a_mistaken_action_is_refused_at_once(on_trip, message):
    with pytest.raises(ValueError, match=message):
        sl.Breaker(on_trip=on_trip)


def test_prices_are_not_loaded_until_a_rule_needs_them():
    code = """
import sys, shadowloop as sl
def loads(tokens, **limits):
    reply = {"choices": [{"message": {"role": "assistant", "content": "hi"}}], "usage": {"prompt_tokens": tokens}}
    chat = sl.model(lambda messages: reply, name="gpt-4o")
    sl.agent(lambda: chat([]), breaker=sl.Breaker(**limits))()
    return "genai_prices" in sys.modules
print(loads(2_600), loads(50_000, context_window_tokens=99_000), loads(50_000))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False True\n"
