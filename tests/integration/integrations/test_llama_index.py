import asyncio

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, ReActAgent
from llama_index.core.memory import Memory
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from pydantic import BaseModel

import shadowloop as sl
from tests.integration.integrations.drivers import (
    ANSWER,
    ORDER,
    QUESTION,
    LlamaIndex,
    get_order,
    mirrored,
    question,
    refund,
    runaway,
    support,
)
from tests.support.chats import calls, says

LOOK_UP = says('Thought: look.\nAction: get_order\nAction Input: {"order_id": "A17"}')


@pytest.fixture(params=["whole", "streamed"])
def driver(request, models):
    models.answer = support
    return LlamaIndex(models.url, request.param == "streamed")


def team(driver):
    members = [
        driver.build([get_order], name="triage", description="Looks orders up."),
        driver.build([refund], name="billing", description="Pays."),
    ]
    return AgentWorkflow(members, root_agent="triage")


def test_a_workflow_is_one_run_whose_steps_name_the_speaker(driver, recording, models):
    models.answer_in_turn(
        calls(("handoff", {"to_agent": "billing", "reason": "money"}, "a")),
        calls(("refund", ORDER, "b")),
        says(ANSWER),
    )
    original = team(driver)
    llm = original.agents["triage"].llm

    assert asyncio.run(driver.ask(sl.attach(original, name="support"))) == ANSWER

    assert original.agents["triage"].llm is llm
    assert recording.rows("SELECT agent, steps FROM runs") == [("support", 3)]
    assert recording.rows("SELECT tool, arguments, effect FROM tool_calls ORDER BY step") == [
        ("handoff", '{"to_agent": "billing", "reason": "money"}', "handoff"),
        ("refund", '{"order_id": "A17"}', "write"),
    ]
    speakers = [span.attributes["shadowloop.node"] for span in recording.spans("chat")]
    assert speakers == ["triage", "billing", "billing"]


def test_agents_that_hand_off_to_each_other_for_ever_are_stopped(driver, recording, models):
    def answer(body):
        other = "triage" if len(models.requests) % 2 == 0 else "billing"
        return calls(
            ("handoff", {"to_agent": other, "reason": "yours"}, f"c{len(models.requests)}")
        )

    models.answer = answer
    agent = sl.attach(team(driver), breaker=sl.Breaker(max_repeats=2, fallback="stopped"))

    assert asyncio.run(driver.ask(agent)) == "stopped"
    assert recording.rows("SELECT status FROM runs") == [("tripped",)]


def test_a_react_agents_calls_are_recorded_and_its_prompt_mirrored(driver, recording, models):
    models.answer_in_turn(LOOK_UP, says(f"Thought: done.\nAnswer: {ANSWER}"))
    agent = sl.attach(driver.build(kind=ReActAgent), effects={"get_*": "read"})

    assert asyncio.run(driver.ask(agent)) == ANSWER

    assert recording.rows("SELECT step, tool, arguments, result, effect FROM tool_calls") == [
        (1, "get_order", '{"order_id":"A17"}', "A17 has shipped", "read")
    ]
    live, models.answer = list(map(question, models.requests)), lambda body: LOOK_UP
    assert list(map(question, mirrored(recording, models))) == live


def test_a_react_runaway_is_stopped(driver, recording, models):
    models.answer = lambda body: LOOK_UP
    breaker = sl.Breaker(max_repeats=2, max_text_repeats=None)

    with pytest.raises(sl.BreakerTripped, match="repeated_call"):
        asyncio.run(driver.ask(sl.attach(driver.build(kind=ReActAgent), breaker=breaker)))

    assert len(recording.spans("execute_tool")) == 2


def test_structured_output_is_a_step_and_no_write(driver, recording, models):
    class Verdict(BaseModel):
        refunded: bool

    async def ask():
        return await sl.attach(driver.build(output_cls=Verdict)).run(QUESTION)

    models.answer_in_turn(says(ANSWER), says('{"refunded": true}'))

    assert asyncio.run(ask()).structured_response == {"refunded": True}

    assert recording.rows("SELECT steps, tool_calls FROM runs") == [(2, 0)]
    live, models.answer = list(map(question, models.requests)), lambda body: says(ANSWER)
    assert list(map(question, mirrored(recording, models))) == live


def test_a_conversation_is_the_memorys_session_and_goes_on_after_a_trip(driver, recording, models):
    async def talk():
        agent = sl.attach(driver.build(), breaker=sl.Breaker(max_repeats=2, fallback="stopped"))
        ctx, memory = Context(agent), Memory.from_defaults(session_id="c1")
        await agent.run(QUESTION, ctx=ctx, memory=memory)
        models.answer = lambda body: says("hello")
        return await agent.run("Hello?", ctx=ctx, memory=memory)

    models.answer = runaway

    assert str(asyncio.run(talk())) == "hello"

    assert [message["content"] for message in models.requests[-1]["messages"][-2:]] == [
        "stopped",
        "Hello?",
    ]
    assert recording.rows("SELECT conversation_id, status FROM runs ORDER BY started_at") == [
        ("c1", "tripped"),
        ("c1", "ok"),
    ]


def test_a_tool_that_waits_for_a_person_has_not_failed_or_repeated(driver, recording):
    async def refund(ctx: Context, order_id: str) -> str:
        said = await ctx.wait_for_event(
            HumanResponseEvent, waiter_id="approval", waiter_event=InputRequiredEvent()
        )
        return said.response

    async def approve():
        agent = sl.attach(driver.build([get_order, refund]), breaker=sl.Breaker(max_repeats=1))
        handler = agent.run(QUESTION)
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                handler.ctx.send_event(HumanResponseEvent(response="approved"))
        return await handler

    assert str(asyncio.run(approve())) == ANSWER

    assert recording.rows("SELECT status FROM runs") == [("ok",)]
    assert recording.rows("SELECT count(*) FROM tool_calls WHERE failed") == [(0,)]
    assert recording.rows(
        "SELECT arguments, result FROM tool_calls WHERE tool = 'refund' AND executed"
    ) == [('{"order_id": "A17"}', "approved")]


def test_leaving_the_events_early_leaves_the_run_going(driver, recording):
    async def leave():
        handler = sl.attach(driver.build()).run(QUESTION)
        async for _ in handler.stream_events():
            break
        await handler

    asyncio.run(leave())

    assert recording.rows("SELECT status, steps FROM runs") == [("ok", 3)]


@pytest.mark.parametrize("how", ["cancel_run", "task"])
def test_a_cancelled_run_is_not_an_error(driver, recording, how):
    async def cancel():
        began = asyncio.Event()

        async def get_order(order_id: str) -> str:
            began.set()
            await asyncio.Event().wait()

        handler = sl.attach(driver.build([get_order])).run(QUESTION)
        await began.wait()
        if how == "cancel_run":
            await handler.cancel_run()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(handler, 0.01)

    asyncio.run(cancel())

    assert recording.rows("SELECT status, steps FROM runs") == [("cancelled", 1)]


def test_an_llm_is_not_an_agent(models):
    with pytest.raises(TypeError, match="AgentWorkflow, not its OpenAI"):
        sl.attach(LlamaIndex(models.url).model())
