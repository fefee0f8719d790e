"""A support agent on Pydantic AI, recorded and under a breaker.

Set OPENAI_API_KEY (and OPENAI_BASE_URL for another server), and start `shadowloop serve`.
"""

from pydantic_ai import Agent

import shadowloop as sl

ORDERS = {"A17": {"status": "lost in transit", "total": 42.0}}


def get_order(order_id: str) -> dict:
    """Look up an order's status and total."""
    return ORDERS.get(order_id, {"status": "unknown"})


def refund(order_id: str) -> str:
    """Refund an order in full."""
    return f"Refunded order {order_id}."


agent = Agent(
    "openai-chat:gpt-5.4",
    name="support",
    instructions="You help a shop's customers. Look an order up before you refund it.",
    tools=[get_order, refund],
)
agent = sl.attach(agent, version="v1", breaker=sl.Breaker(), effects={"get_*": "read"})


async def shadow_entry(turn: sl.Turn) -> str:
    """As a candidate: `entry = "pydantic_ai_agent:shadow_entry"`."""
    result = await agent.run(turn.message, message_history=turn.as_pydantic_ai_messages())
    return result.output


if __name__ == "__main__":
    sl.configure()
    print(agent.run_sync("Order A17 never came. Please refund it.").output)
