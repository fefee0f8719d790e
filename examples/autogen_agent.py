"""A support agent on AutoGen AgentChat, recorded and under a breaker.

Set OPENAI_API_KEY (and OPENAI_BASE_URL for another server), and start `shadowloop serve`.
"""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

import shadowloop as sl

ORDERS = {"A17": {"status": "lost in transit", "total": 42.0}}


def get_order(order_id: str) -> dict:
    """Look up an order's status and total."""
    return ORDERS.get(order_id, {"status": "unknown"})


def refund(order_id: str) -> str:
    """Refund an order in full."""
    return f"Refunded order {order_id}."


agent = AssistantAgent(
    "support",
    OpenAIChatCompletionClient(model="gpt-4.1"),
    system_message="You help a shop's customers. Look an order up before you refund it.",
    tools=[get_order, refund],
    max_tool_iterations=10,
)
agent = sl.attach(agent, version="v1", breaker=sl.Breaker(), effects={"get_*": "read"})


async def main() -> None:
    result = await agent.run(task="Order A17 never came. Please refund it.")
    print(result.messages[-1].to_text())


if __name__ == "__main__":
    sl.configure()
    asyncio.run(main())
