import asyncio

import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.messages import ModelClientStreamingChunkEvent, TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from autogen_core import CancellationToken
from autogen_core.tools import FunctionTool, StaticWorkbench
from pydantic import BaseModel

import shadowloop as sl
from tests.integration.integrations.drivers import (
    ANSWER,
    ORDER,
    QUESTION,
    AutoGen,
    get_order,
    mirrored,
    question,
    runaway,
    support,
    used,
)
from tests.support.chats import calls, says


@pytest.fixture
def driver(models):
    models.answer = support
    return AutoGen(models.url)


def test_on_messages_ends_its_run_before_it_returns(driver, recording):
    client = driver.model()

    async def ask():
        asked = [TextMessage(content=QUESTION, source="user")]
        response = await sl.attach(driver.build(model=client)).on_messages(
            asked, CancellationToken()
        )
        assert len(recording.spans("invoke_agent")) == 1
        return response

    assert asyncio.run(ask()).chat_message.content == ANSWER

    assert recording.rows("SELECT status, steps FROM runs") == [("ok", 3)]
    assert client.total_usage().prompt_tokens == 450


def test_a_workbenchs_calls_are_recorded_with_their_failures(driver, recording, models):
    workbench = StaticWorkbench([FunctionTool(get_order, "Look an order up.")])

    asyncio.run(driver.ask(sl.attach(driver.build([], workbench=workbench))))

    assert recording.rows("SELECT tool, result, failed FROM tool_calls ORDER BY step") == [
        ("get_order", "A17 has shipped", False),
        ("refund", "Error: tool 'refund' not found in any workbench", True),
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reflection_with_structured_output_is_asked_again(driver, recording, models, streamed):
    class Verdict(BaseModel):
        refunded: bool

    def answer(body):
        if body["messages"][2:]:
            return says('{"refunded": true}', usage=used(9, 1))
        return calls(("get_order", ORDER), usage=used(5, 1))

    models.answer, driver.streamed = answer, streamed
    tool = FunctionTool(get_order, "Look an order up.", strict=True)
    agent = driver.build([tool], max_tool_iterations=1, output_content_type=Verdict)

    assert asyncio.run(driver.ask(sl.attach(agent))) == Verdict(refunded=True)

    assert recording.rows("SELECT steps, input_tokens FROM runs") == [(2, 14)]
    live = list(map(question, models.requests))
    assert list(map(question, mirrored(recording, models))) == live


def swarm(driver, models, **options):
    models.answer_in_turn(
        calls(("transfer_to_billing", {}, "a")), calls(("refund", ORDER, "b")), says(ANSWER)
    )
    members = [driver.build(name="triage", handoffs=["billing"]), driver.build(name="billing")]
    return Swarm(
        [sl.attach(member, **options) for member in members],
        termination_condition=TextMentionTermination(ANSWER),
    )


def test_each_turn_of_a_teams_member_is_a_run(driver, recording, models):
    assert asyncio.run(driver.ask(swarm(driver, models, version="v1"))) == ANSWER

    assert recording.rows(
        "SELECT agent, status, tool, effect FROM runs JOIN tool_calls USING (run_id) ORDER BY runs.started_at"
    ) == [("triage", "ok", "transfer_to_billing", "handoff"), ("billing", "ok", "refund", "write")]


def test_a_team_inside_a_decorated_function_is_one_run(driver, recording, models):
    asyncio.run(sl.agent(driver.ask, name="support")(swarm(driver, models)))

    assert recording.rows("SELECT agent, steps, tool_calls FROM runs") == [("support", 3, 2)]
    speakers = [span.attributes["shadowloop.node"] for span in recording.spans("chat")]
    assert speakers == ["triage", "billing", "billing"]


def test_a_team_that_never_ends_is_stopped_by_the_run_around_it(driver, recording, models):
    models.answer = lambda body: says(f"Message {len(models.requests)}")
    team = RoundRobinGroupChat([sl.attach(driver.build(name=name)) for name in ("one", "two")])

    with pytest.raises(sl.BreakerTripped, match="steps"):
        asyncio.run(sl.agent(driver.ask, breaker=sl.Breaker(max_steps=3))(team))

    assert len(models.requests) == 3


def test_a_call_refused_between_decision_and_execution_gets_a_result(driver, recording, models):
    paid = []

    def refund(order_id: str) -> str:
        paid.append(order_id)
        return "paid"

    models.answer = runaway
    agent = driver.build([refund])

    async def ask_slowly():
        stream = sl.attach(agent, breaker=sl.Breaker(max_seconds=0.5)).run_stream(task=QUESTION)
        async for event in stream:
            if event.type == "ToolCallRequestEvent":
                await asyncio.sleep(0.5)

    with pytest.raises(sl.BreakerTripped):
        asyncio.run(ask_slowly())

    assert paid == []
    [result] = asyncio.run(agent.model_context.get_messages())[-1].content
    assert result.content.startswith("Not run")


def test_a_conversation_goes_on_after_a_fallback(driver, recording, models):
    async def talk():
        agent = sl.attach(driver.build(), breaker=sl.Breaker(max_repeats=2, fallback="stopped"))
        await driver.ask(agent)
        models.answer = lambda body: says("hello")
        return await driver.ask(agent, "Hello?")

    models.answer = runaway

    assert asyncio.run(talk()) == "hello"

    last = [message["content"] for message in models.requests[-1]["messages"][-3:]]
    assert last == ["refunded 5.0", "stopped", "Hello?"]


def test_leaving_a_stream_early_ends_each_span_once(driver, recording, models):
    async def leave():
        async for event in sl.attach(driver.build()).run_stream(task=QUESTION):
            if isinstance(event, ModelClientStreamingChunkEvent):
                break

    models.answer, driver.streamed = lambda body: says("a long answer " * 20), True
    asyncio.run(leave())

    assert recording.rows("SELECT status, steps, complete FROM runs") == [("cancelled", 1, True)]
    assert [span.attributes["shadowloop.status"] for span in recording.spans("chat")] == [
        "cancelled"
    ]


def test_the_copy_saves_as_the_original_does(driver):
    original = driver.build()

    assert sl.attach(original).dump_component() == original.dump_component()


def test_what_cannot_be_attached_says_what_can(driver):
    with pytest.raises(TypeError, match="attach its members"):
        sl.attach(RoundRobinGroupChat([driver.build()]))
    with pytest.raises(TypeError, match="AssistantAgent or a subclass, not UserProxyAgent"):
        sl.attach(UserProxyAgent("person"))
