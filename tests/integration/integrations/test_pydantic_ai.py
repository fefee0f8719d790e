import asyncio

import anthropic
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, NativeOutput, RunContext, Tool
from pydantic_ai.exceptions import ApprovalRequired
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.models.test import TestModel as OfflineModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import FunctionToolset

import shadowloop as sl
from tests.integration.integrations.drivers import (
    ANSWER,
    ORDER,
    QUESTION,
    SYSTEM,
    PydanticAI,
    get_order,
    mirrored,
    question,
    refund,
    runaway,
    support,
    used,
)
from tests.support.chats import calls, says
from tests.support.recording import read_only_hints


class Verdict(BaseModel):
    refunded: bool


@pytest.fixture
def driver(models):
    models.answer = support
    return PydanticAI(models.url)


def run(agent, *args, **options):
    return asyncio.run(agent.run(*args, **options))


async def by_iter(agent):
    async with agent.iter(QUESTION) as agent_run:
        async for _ in agent_run:
            pass
    return agent_run.result.output


async def by_events(agent):
    async with agent.run_stream_events(QUESTION) as events:
        return [event async for event in events][-1].result.output


def by_stream_sync(agent):
    with agent.run_stream_sync(QUESTION) as result:
        return result.get_output()


WAYS = {
    "run_sync": lambda agent: agent.run_sync(QUESTION).output,
    "iter": lambda agent: asyncio.run(by_iter(agent)),
    "run_stream_events": lambda agent: asyncio.run(by_events(agent)),
    "run_stream_sync": by_stream_sync,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_run_is_recorded_and_stopped(driver, recording, models, way):
    agent = sl.attach(driver.build(), breaker=sl.Breaker(max_steps=3, fallback="stopped"))

    assert WAYS[way](agent) == ANSWER
    models.answer = runaway
    assert WAYS[way](agent) == "stopped"

    assert recording.rows("SELECT status, steps FROM runs ORDER BY started_at") == [
        ("ok", 3),
        ("tripped", 3),
    ]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["responses", "anthropic"])
def test_the_other_apis_are_recorded_as_sent(driver, recording, models, api, streamed):
    if api == "responses":
        provider = OpenAIProvider(openai_client=driver.client())
        model, tokens = OpenAIResponsesModel("gpt-4o", provider=provider), used(7, 3)
    else:
        provider = AnthropicProvider(anthropic_client=models.anthropic(anthropic.AsyncAnthropic))
        model = AnthropicModel("claude-haiku-4-5", provider=provider, settings={"max_tokens": 99})
        tokens = {"input_tokens": 7, "output_tokens": 3}
    models.answer_in_turn(calls(("get_order", ORDER), usage=tokens), says(ANSWER, usage=tokens))
    driver.streamed = streamed

    assert asyncio.run(driver.ask(sl.attach(driver.build(model=model)))) == ANSWER

    assert recording.rows("SELECT status, input_tokens, output_tokens FROM runs") == [("ok", 14, 6)]
    models.answer = support
    _, second = mirrored(recording, models)
    assert [message["content"] for message in second["messages"]] == [
        SYSTEM,
        QUESTION,
        None,
        "A17 has shipped",
    ]


def test_a_model_with_no_http_client_is_recorded(recording):
    run(sl.attach(Agent(OfflineModel(), tools=[get_order])), QUESTION)

    assert recording.rows("SELECT status, steps FROM runs") == [("ok", 2)]
    assert recording.rows("SELECT step, tool, result FROM tool_calls") == [
        (1, "get_order", "a has shipped")
    ]


def test_a_toolsets_call_has_the_models_name_and_arguments(driver, recording, models):
    def get_order(ctx: RunContext[str], order_id: str) -> dict:
        if order_id == "?":
            raise ModelRetry("which order?")
        return {"region": ctx.deps}

    agent = driver.build([], toolsets=[FunctionToolset([get_order]).prefixed("shop")])
    models.answer_in_turn(
        calls(("shop_get_order", {"order_id": "?"}, "a")),
        calls(("shop_get_order", ORDER, "b")),
        says(ANSWER),
    )

    run(sl.attach(agent, effects={"shop_get_*": "read"}), QUESTION, deps="us")

    assert recording.rows(
        "SELECT arguments, result, failed, effect FROM tool_calls ORDER BY step"
    ) == [
        ('{"order_id": "?"}', "ToolRetryError: which order?", True, "read"),
        ('{"order_id": "A17"}', '{"region":"us"}', False, "read"),
    ]


@pytest.mark.parametrize(
    ("output_type", "answer", "effects"),
    [
        (Verdict, calls(("final_result", {"refunded": True})), [("read",)]),
        (NativeOutput(Verdict), says('{"refunded": true}'), []),
    ],
)
def test_structured_output_is_no_write_and_is_asked_for_again(
    driver, recording, models, output_type, answer, effects
):
    models.answer = lambda body: answer
    agent = sl.attach(driver.build(output_type=output_type), effects={"*": "write"})

    assert run(agent, QUESTION).output == Verdict(refunded=True)

    live = list(map(question, models.requests))
    assert recording.rows("SELECT effect FROM tool_calls") == effects
    assert list(map(question, mirrored(recording, models))) == live


def test_an_output_function_does_not_run_after_a_trip(driver, recording, models):
    sent = []

    def send(text: str) -> str:
        sent.append(text)
        return text

    models.answer = lambda body: calls(("final_result", {"text": "hi"}), usage=used(100, 1))
    agent = sl.attach(driver.build(output_type=send), breaker=sl.Breaker(max_context_tokens=10))
    driver.streamed = True

    with pytest.raises(sl.BreakerTripped):
        asyncio.run(by_events(agent))

    assert sent == []


@pytest.mark.parametrize("streamed", [False, True])
def test_a_conversation_goes_on_after_a_fallback(driver, recording, models, streamed):
    async def listen(ctx, events):
        async for _ in events:
            pass

    models.answer = runaway
    agent = sl.attach(driver.build(), breaker=sl.Breaker(max_repeats=2, fallback="stopped"))
    stopped = run(
        agent, QUESTION, conversation_id="c1", event_stream_handler=listen if streamed else None
    )
    models.answer = lambda body: says("hello")

    assert run(agent, "Hello?", message_history=stopped.all_messages()).output == "hello"

    assert [message["content"] for message in models.requests[-1]["messages"][-2:]] == [
        "stopped",
        "Hello?",
    ]
    assert recording.rows("SELECT conversation_id, status FROM runs ORDER BY started_at") == [
        ("c1", "tripped"),
        ("c1", "ok"),
    ]


def asks_first(ctx: RunContext, order_id: str) -> str:
    if not ctx.tool_call_approved:
        raise ApprovalRequired
    return "refunded 5.0"


@pytest.mark.parametrize(
    "tool", [Tool(refund, requires_approval=True), Tool(asks_first, name="refund")]
)
def test_a_pause_for_approval_is_not_an_error(driver, recording, tool):
    agent = sl.attach(driver.build([get_order, tool], output_type=[str, DeferredToolRequests]))

    paused = run(agent, QUESTION)
    approved = paused.output.build_results(approve_all=True)
    resumed = run(agent, message_history=paused.all_messages(), deferred_tool_results=approved)

    assert resumed.output == ANSWER
    assert recording.rows("SELECT status FROM runs ORDER BY started_at") == [("paused",), ("ok",)]
    assert recording.rows("SELECT count(*) FROM tool_calls WHERE failed") == [(0,)]
    assert recording.rows("SELECT result FROM tool_calls WHERE tool = 'refund' AND executed") == [
        ("refunded 5.0",)
    ]


def test_leaving_a_stream_early_ends_each_span_once(driver, recording, models, caplog):
    async def leave():
        async with sl.attach(driver.build()).run_stream(QUESTION) as result:
            async for _ in result.stream_text(debounce_by=None):
                break

    models.answer = lambda body: says("a long answer " * 20)
    asyncio.run(leave())

    assert recording.rows("SELECT status, steps, complete FROM runs") == [("cancelled", 1, True)]
    assert [span.attributes["shadowloop.status"] for span in recording.spans("chat")] == [
        "cancelled"
    ]
    # The HTTP client's own generators, which the framework leaves open, can race with the loop's end.
    assert not [message for message in caplog.messages if "Response.aiter" not in message]


def test_the_copy_takes_tools_and_overrides_as_an_agent_does(driver, recording):
    agent = sl.attach(driver.build([]))
    agent.tool_plain(get_order)

    with agent.override(model=OfflineModel()):
        run(agent, QUESTION)

    assert recording.rows("SELECT model, tool FROM steps JOIN tool_calls USING (step)") == [
        ("test", "get_order")
    ]


def test_a_model_is_not_an_agent():
    with pytest.raises(TypeError, match="Pydantic AI Agent, not its TestModel"):
        sl.attach(OfflineModel())


def test_annotations_are_recorded(recording):
    tools = [Tool(get_order, annotations=ToolAnnotations(read_only=True)), Tool(refund)]

    run(sl.attach(Agent(OfflineModel(call_tools=[]), tools=tools)), QUESTION)

    assert read_only_hints(recording) == {"get_order": {True}}
