"""A support agent on AutoGen AgentChat, recorded and under a breaker.

Set OPENAI_API_KEY (and OPENAI_BASE_URL for another server), and start `shadowloop serve`.
"""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_core.model_context import UnboundedChatCompletionContext
from autogen_core.models import LLMMessage
from autogen_ext.models.openai import OpenAIChatCompletionClient

import shadowloop as sl

ORDERS = {"A17": {"status": "lost in transit", "total": 42.0}}


def get_order(order_id: str) -> dict:
    """Look up an order's status and total."""
    return ORDERS.get(order_id, {"status": "unknown"})


def refund(order_id: str) -> str:
    """Refund an order in full."""
    return f"Refunded order {order_id}."


# AutoGen has to be told the capabilities of a model that is newer than its own list.
client = OpenAIChatCompletionClient(
    model="gpt-5.4",
    model_info={
        "family": "gpt-5",
        "vision": True,
        "function_calling": True,
        "json_output": True,
        "structured_output": True,
    },
)


def new_agent(history: list[LLMMessage]) -> AssistantAgent:
    """An agent keeps its conversation, so each conversation needs its own."""
    agent = AssistantAgent(
        "support",
        client,
        system_message="You help a shop's customers. Look an order up before you refund it.",
        tools=[get_order, refund],
        max_tool_iterations=10,
        model_context=UnboundedChatCompletionContext(history),
    )
    return sl.attach(agent, version="v1", breaker=sl.Breaker(), effects={"get_*": "read"})


async def shadow_entry(turn: sl.Turn) -> str:
    """As a candidate: `entry = "autogen_agent:shadow_entry"`."""
    result = await new_agent(turn.as_autogen_messages()).run(task=turn.message)
    return result.messages[-1].to_text()


async def main() -> None:
    result = await new_agent([]).run(task="Order A17 never came. Please refund it.")
    print(result.messages[-1].to_text())


if __name__ == "__main__":
    sl.configure()
    asyncio.run(main())
