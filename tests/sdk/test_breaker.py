import asyncio
import contextlib
import copy
import pickle
import time

import pytest

import shadowloop as sl
from tests.support.chats import calls, says, schema, usage, user
from tests.support.loops import loop, scripted

SAME = calls(("lookup", {"id": 1}))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def make(name):
        return sl.tool(lambda **given: ran.append(name), name=name)

    return {name: make(name) for name in ("lookup", "refund", "poll", "wait")}


def test_the_fifth_equal_call_is_stopped_before_it_runs(recording, tools, ran):
    handle = sl.agent(lambda: loop(scripted(SAME), tools), breaker=sl.Breaker())

    with pytest.raises(sl.BreakerTripped) as caught:
        handle()

    assert (caught.value.rule, caught.value.step, len(ran)) == ("repeated_call", 5, 4)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert recording.rows("SELECT status, steps FROM runs") == [("tripped", 5)]
    assert recording.rows("SELECT step, rule FROM findings") == [(5, "repeated_call")]
    assert recording.rows("SELECT step FROM tool_calls WHERE NOT executed") == [(5,)]


def test_without_a_breaker_the_same_run_goes_on_and_is_marked_at_the_same_step(
    recording, tools, ran
):
    assert sl.agent(lambda: loop(scripted(*[SAME] * 9, says("done")), tools))() == "done"

    assert len(ran) == 9
    assert recording.rows("SELECT status, step, rule FROM runs JOIN findings USING (run_id)") == [
        ("ok", 5, "repeated_call")
    ]


@pytest.mark.parametrize(
    ("fallback", "answer"),
    [("sorry", "sorry"), (None, None), (lambda trip: trip.rule, "repeated_call")],
)
def test_a_fallback_is_returned_instead(recording, tools, fallback, answer):
    assert (
        sl.agent(lambda: loop(scripted(SAME), tools), breaker=sl.Breaker(fallback=fallback))()
        == answer
    )


def test_async_and_streaming_agents_give_their_fallback(recording, tools):
    async def apologise(trip):
        return "sorry"

    @sl.agent(breaker=sl.Breaker(fallback=apologise))
    async def whole():
        return loop(scripted(SAME), tools)

    @sl.agent(breaker=sl.Breaker(fallback="sorry"))
    def streaming():
        yield "thinking"
        yield loop(scripted(SAME), tools)

    @sl.agent(breaker=sl.Breaker(fallback=apologise))
    async def streaming_async():
        yield "thinking"
        yield loop(scripted(SAME), tools)

    async def main():
        return await whole(), [item async for item in streaming_async()]

    assert asyncio.run(main()) == ("sorry", ["thinking", "sorry"])
    assert list(streaming()) == ["thinking", "sorry"]


def test_a_trip_sticks_when_the_framework_swallows_it(recording, tools, ran):
    chat = scripted(SAME)
    helper = sl.agent(lambda: tools["refund"](), name="helper")

    @sl.agent(name="lead", breaker=sl.Breaker())
    def handle():
        for _ in range(20):
            with contextlib.suppress(Exception):
                chat([user("x")])
            with contextlib.suppress(Exception):
                tools["lookup"](id=1)
        with contextlib.suppress(Exception):
            helper()
        return "refund processed"

    with pytest.raises(sl.BreakerTripped):
        handle()

    assert ran == ["lookup"] * 4
    assert recording.rows("SELECT status, steps FROM runs WHERE agent = 'lead'") == [("tripped", 5)]


def test_polling_has_its_own_finite_budget_live_and_in_the_store(recording, tools, ran):
    poll_and_wait = [calls(("poll", {"job": 1})), calls(("wait", {}))]
    breaker = sl.Breaker(polling={"poll": 20})

    assert (
        sl.agent(
            lambda: loop(scripted(*poll_and_wait * 20, says("done")), tools), breaker=breaker
        )()
        == "done"
    )
    assert recording.rows("FROM findings") == []

    ran.clear()
    with pytest.raises(sl.BreakerTripped, match="limit 20"):
        sl.agent(lambda: loop(scripted(poll_and_wait[0]), tools), breaker=breaker)()
    assert len(ran) == 20


@pytest.mark.parametrize("memory", ["history", "conversation id"])
def test_a_call_that_repeats_across_turns_is_seen(recording, tools, memory):
    @sl.agent(breaker=sl.Breaker(fallback="stopped", on_trip={"repeated_across_turns": "fallback"}))
    def handle(conversation, history):
        if memory == "conversation id":
            sl.annotate(conversation=conversation)
            history = []
        return loop(scripted(SAME, says("done")), tools, history)

    history = []
    assert [handle("a", history) for _ in range(4)] == ["done"] * 4
    assert handle("b", []) == "done"
    assert handle("a", history) == "stopped"
    assert recording.rows("SELECT step, rule FROM findings") == [(1, "repeated_across_turns")]


def test_a_context_that_grows_over_a_conversation_trips_a_limit_that_was_set(recording):
    @sl.agent(breaker=sl.Breaker(max_context_growth=4, fallback="stopped"))
    def handle(tokens):
        sl.annotate(conversation="c")
        return loop(scripted(says("done", usage=usage(tokens))), {})

    assert [handle(tokens) for tokens in (5_000, 12_000, 20_000, 20_001)] == ["done"] * 3 + [
        "stopped"
    ]


def test_growth_is_estimated_where_no_usage_is_reported(recording):
    chat = scripted(calls(("dump", {})), calls(("other", {})))
    breaker = sl.Breaker(on_trip={"context_growth": "raise"})
    handle = sl.agent(lambda: loop(chat, {"dump": lambda: "x" * 80_000}), breaker=breaker)

    with pytest.raises(sl.BreakerTripped, match="context_growth") as caught:
        handle()

    assert caught.value.step == 2


@pytest.mark.parametrize(
    ("limits", "rule", "model_calls"),
    [
        ({"max_steps": 3}, "max_steps", 3),
        ({"max_tokens": 250}, "max_tokens", 3),
        ({"max_context_tokens": 99}, "context_growth", 1),
    ],
)
def test_limits_stop_a_run_whose_calls_all_differ(recording, tools, limits, rule, model_calls):
    chat = scripted(*[calls(("lookup", {"id": n}), usage=usage(100, 10)) for n in range(50)])

    with pytest.raises(sl.BreakerTripped, match=rule):
        sl.agent(lambda: loop(chat, tools), breaker=sl.Breaker(**limits))()

    assert recording.rows("SELECT steps, rule FROM runs JOIN findings USING (run_id)") == [
        (model_calls, rule)
    ]


def test_no_tool_runs_once_the_time_is_up(recording, tools, ran):
    @sl.agent(breaker=sl.Breaker(max_seconds=0.01))
    def handle():
        time.sleep(0.02)
        tools["refund"]()

    with pytest.raises(sl.BreakerTripped, match="max_seconds"):
        handle()
    assert ran == []


def test_a_breaker_works_without_content(recording, tools):
    recording.configure(capture_content=False)
    sl.agent(lambda: loop(scripted(SAME), tools), breaker=sl.Breaker(fallback=""))()

    assert recording.rows("SELECT step, rule FROM findings") == [(5, "repeated_call")]


def test_mistakes_in_the_decorators_are_refused_at_once():
    with pytest.raises(ValueError, match="max_steps must be above 0"):
        sl.Breaker(max_steps=0)
    with pytest.raises(ValueError, match="read, write, handoff"):
        sl.tool(effect="reed")
    with pytest.raises(TypeError, match="name='support'"):
        sl.agent("support")
    with pytest.raises(TypeError, match=r"sl.Breaker\(\)"):
        sl.agent(breaker=True)


def assert_never_trips(recording, body):
    sl.agent(body, breaker=sl.Breaker())()
    assert recording.rows("SELECT status, rule FROM runs LEFT JOIN findings USING (run_id)")[
        -1
    ] == ("ok", None)


@pytest.mark.parametrize("inside", [True, False], ids=["inside the tool", "beside it"])
def test_the_applications_own_calls_hide_no_loop(recording, inside):
    numbers = iter(range(1000))
    audit = sl.tool(lambda number: None, name="audit")
    lookup = sl.tool(lambda id: inside and audit(next(numbers)), name="lookup")
    tools = {"lookup": lambda id: (lookup(id), inside or audit(next(numbers)))}

    def body():
        return loop(scripted(*[SAME] * 6, says("done")), tools)

    assert sl.agent(body, breaker=sl.Breaker(fallback="stopped"))() == "stopped"
    assert sl.agent(body)() == "done"
    assert recording.rows("SELECT step, rule FROM findings") == [(5, "repeated_call")] * 2


def test_the_applications_own_routine_calls_are_no_loop(recording, tools):
    notify = sl.tool(lambda person: None, name="notify")

    def turn():
        sl.annotate(conversation="c")
        tools["lookup"](profile=1)
        loop(scripted(says("hello")), {})

    handle = sl.agent(turn, breaker=sl.Breaker())
    for _ in range(8):
        handle()
    assert_never_trips(recording, lambda: [notify(object()) for _ in range(8)])
    assert recording.rows("FROM findings") == []


def test_a_loop_of_calls_that_no_model_asked_for_trips(recording, tools, ran):
    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        sl.agent(lambda: [tools["lookup"](id=1) for _ in range(9)], breaker=sl.Breaker())()
    assert len(ran) == 4


def test_a_router_and_a_summariser_are_not_the_agents_context(recording):
    summarise = sl.tool(
        lambda: loop(scripted(says("short", usage=usage(80_000))), {}), name="summarise"
    )
    chat = scripted(
        calls(("summarise", {}), usage=usage(17_000)), says("done", usage=usage(17_100))
    )

    def body():
        loop(scripted(says("billing", usage=usage(60))), {})
        loop(chat, {"summarise": summarise}, tools=[schema("summarise")])

    assert_never_trips(recording, body)


def test_history_is_recalled_although_a_tool_and_a_hand_drawn_step_come_first(recording, tools):
    def turn(history):
        tools["poll"]()
        with sl.step():
            return loop(scripted(SAME, says("done")), tools, history)

    history = []
    breaker = sl.Breaker(fallback="stopped", on_trip={"repeated_across_turns": "fallback"})
    answers = [sl.agent(turn, breaker=breaker)(history) for _ in range(5)]
    assert answers == ["done"] * 4 + ["stopped"]


def test_a_loop_that_retries_on_every_exception_is_still_ended(recording):
    chat = scripted(SAME)

    @sl.agent(breaker=copy.deepcopy(sl.Breaker()))
    def handle():
        for _ in range(10_000):
            with contextlib.suppress(Exception):
                tries.append(None)
                chat([user("x")])

    tries = []
    with pytest.raises(sl.BreakerTripped):
        handle()
    assert len(tries) < 200


def test_the_cost_limit_knows_the_users_own_prices(recording):
    recording.configure(prices={"gpt-*": sl.Price(input=1_000, output=0)})
    chat = scripted(*(calls(("look", {"page": page}), usage=usage(400)) for page in range(9)))
    handle = sl.agent(loop, breaker=sl.Breaker(max_cost_usd=1))

    with pytest.raises(sl.BreakerTripped):
        handle(chat, {"look": lambda page: "more"})
    assert recording.rows("SELECT steps FROM runs") == [(3,)]  # $0.40 each
