import asyncio
import json

import pytest

import shadowloop as sl
from tests.integration.integrations.drivers import DRIVERS, Driver, get_order, used
from tests.support.chats import calls, says
from tests.support.loops import loop, scripted

LOOK_UP, REFUND = ("get_order", {"order_id": "A17"}), ("refund", {"order_id": "A17"})
ORDER = sl.Order(first="get_order", then="refund", same="order_id")
CALLS = (
    "SELECT tool, executed FROM tool_calls JOIN runs USING (run_id) ORDER BY started_at, position"
)
FINDINGS = "SELECT step, rule, detail, evidence->>'tool' FROM findings WHERE detail LIKE '%blocked'"
BLOCKED = (
    1,
    "order",
    "refund was called before get_order with the same order_id; the call was blocked",
    "refund",
)


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(order_id: str) -> str:
        """Pay an order back."""
        refunds.append(order_id)
        return "refunded"

    return refund


def shown_to_the_model(function):
    tool = sl.tool(function, name=function.__name__)

    def call(**arguments):
        try:
            return tool(**arguments)
        except (sl.CallBlocked, TimeoutError) as error:
            return f"Sorry: {error}"

    return call


def agent_with(rule, script, *tools):
    model = scripted(*script)
    by_name = {tool.__name__: shown_to_the_model(tool) for tool in tools}

    @sl.agent(name="support", breaker=sl.Breaker(require=[rule]))
    def turn(message, history=None, conversation=None):
        sl.annotate(conversation=conversation)
        return loop(model, by_name, history, message)

    return turn


def test_a_call_out_of_order_is_not_made_and_the_run_goes_on(recording, refund, refunds):
    recording.workspace.configure(
        '[agents.support.assertions.order]\nfirst = "get_order"\nthen = "refund"'
    )
    script = calls(REFUND), calls(LOOK_UP, REFUND), says("Bye.")

    assert agent_with(ORDER, script, get_order, refund)("Refund A17") == "Bye."

    assert refunds == ["A17"]
    assert recording.rows(CALLS) == [("refund", False), ("get_order", True), ("refund", True)]
    assert recording.rows(FINDINGS) == [BLOCKED]
    assert recording.rows("SELECT count(*) FROM findings WHERE rule = 'order'") == [(1,)]
    assert recording.rows("SELECT status FROM runs") == [("ok",)]


def test_a_look_up_that_raised_in_an_earlier_turn_verifies_nothing(recording, refund, refunds):
    def get_order(order_id):
        raise TimeoutError("no answer")

    script = calls(LOOK_UP), says("Hm."), calls((*REFUND, "r")), says("Bye.")
    turn, history = agent_with(ORDER, script, get_order, refund), []
    turn("Refund A17", history, "chat")
    turn("Do it anyway", history, "chat")

    assert refunds == []


@pytest.mark.parametrize(("conversation", "history"), [("chat", None), (None, [])])
@pytest.mark.parametrize(("answer", "made"), [("Yes.", ["A17"]), ("Not yet.", [])])
def test_a_destructive_call_waits_for_a_yes(
    recording, refund, refunds, conversation, history, answer, made
):
    script = calls(REFUND), says("Refund A17?"), calls((*REFUND, "r")), says("Bye.")
    turn = agent_with(sl.Confirmation(tools="refund", mentions="order_id"), script, refund)
    history = None if history is None else []

    turn("Yes, refund A17", history, conversation)
    assert refunds == []
    turn(answer, history, conversation)

    assert refunds == made


def test_one_conversations_look_up_does_not_clear_another(recording, refund, refunds):
    script = calls(LOOK_UP), says("Paid."), calls(REFUND), says("Bye.")
    turn = agent_with(ORDER, script, get_order, refund)

    turn("Where is A17?", conversation="mine")
    turn("Refund A17", conversation="theirs")

    assert refunds == []


def test_rules_of_the_wrong_kind_are_refused():
    with pytest.raises(TypeError, match="takes a list of"):
        sl.Breaker(require=ORDER)


class LangChain(Driver):
    def build(self, tools):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        return create_agent(ChatOpenAI(model="gpt-4o", base_url=self.url, api_key="none"), tools)

    async def ask(self, agent):
        return (await agent.ainvoke({"messages": "Refund A17."}))["messages"][-1].content


class AgentsSDK(Driver):
    def build(self, tools):
        import agents
        import openai

        client = openai.AsyncOpenAI(base_url=self.url, api_key="none")
        model = agents.OpenAIChatCompletionsModel("gpt-4o", client)
        return agents.Agent("clerk", model=model, tools=[*map(agents.function_tool, tools)])

    async def ask(self, agent):
        import agents

        untraced = agents.RunConfig(tracing_disabled=True)
        return (await agents.Runner.run(agent, "Refund A17.", run_config=untraced)).final_output


@pytest.mark.parametrize("framework", [*DRIVERS.values(), LangChain, AgentsSDK])
def test_a_frameworks_model_is_told_why_and_can_try_again(
    framework, recording, models, refund, refunds
):
    chosen = [(*REFUND, "a"), (*LOOK_UP, "b"), (*REFUND, "c")]
    script = [calls(call, usage=used(9, 1)) for call in chosen]
    models.answer_in_turn(*script, says("Bye.", usage=used(9, 1)))
    driver = framework(models.url)
    agent = sl.attach(driver.build([get_order, refund]), breaker=sl.Breaker(require=[ORDER]))

    assert asyncio.run(driver.ask(agent)) == "Bye."

    assert refunds == ["A17"]
    assert "before get_order" in json.dumps(models.requests[1]["messages"][-1])
    assert recording.rows(FINDINGS) == [BLOCKED]
