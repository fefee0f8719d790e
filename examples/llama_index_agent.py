"""A support agent on LlamaIndex, recorded and under a breaker.

Set OPENAI_API_KEY (and OPENAI_BASE_URL for another server), and start `shadowloop serve`.
"""

import asyncio
import os

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI

import shadowloop as sl

ORDERS = {"A17": {"status": "lost in transit", "total": 42.0}}


def get_order(order_id: str) -> dict:
    """Look up an order's status and total."""
    return ORDERS.get(order_id, {"status": "unknown"})


def refund(order_id: str) -> str:
    """Refund an order in full."""
    return f"Refunded order {order_id}."


llm = OpenAI(
    "gpt-5.4",
    api_base=os.environ.get("OPENAI_BASE_URL"),  # by itself, LlamaIndex reads OPENAI_API_BASE
    additional_kwargs={"stream_options": {"include_usage": True}},
)
agent = FunctionAgent(
    name="support",
    llm=llm,
    system_prompt="You help a shop's customers. Look an order up before you refund it.",
    tools=[get_order, refund],
)
agent = sl.attach(agent, version="v1", breaker=sl.Breaker(), effects={"get_*": "read"})


async def shadow_entry(turn: sl.Turn) -> str:
    """As a candidate: `entry = "llama_index_agent:shadow_entry"`."""
    return str(await agent.run(turn.message, chat_history=turn.as_llama_index_messages()))


async def main() -> None:
    print(await agent.run("Order A17 never came. Please refund it."))


if __name__ == "__main__":
    sl.configure()
    asyncio.run(main())
