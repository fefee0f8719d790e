"""An Agents SDK support agent. Set OPENAI_API_KEY, start `shadowloop serve`, and run this file."""

import os

from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool

import shadowloop as sl

ORDERS = {"A17": {"item": "kettle", "status": "lost in the post", "total": 30.0}}


@function_tool
def get_order(order_id: str) -> dict:
    """Look an order up."""
    return ORDERS.get(order_id, {"error": "no such order"})


@function_tool
def refund(order_id: str, amount: float) -> str:
    """Pay an amount back to the customer."""
    return f"Refunded {amount:.2f} on {order_id}."


agent = sl.attach(
    Agent(
        name="support",
        model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
        instructions="You are a shop's support agent. Refund orders that were lost.",
        tools=[get_order, refund],
    ),
    version="v1",
    breaker=sl.Breaker(fallback="I am stuck, so a colleague will take over."),
    effects={"get_*": "read"},  # any other tool is a write
)


async def shadow_entry(turn: sl.Turn) -> str:
    """As a candidate: `entry = "openai_agents_agent:shadow_entry"`."""
    session = SQLiteSession("shadow")  # in memory, never the live one
    await session.add_items(turn.as_responses_input())
    config = RunConfig(tracing_disabled=True)
    result = await Runner.run(agent, turn.message, session=session, run_config=config)
    return result.final_output


if __name__ == "__main__":
    sl.configure()
    config = RunConfig(group_id="chat-1", tracing_disabled=True)  # OpenAI's own trace upload
    print(Runner.run_sync(agent, "Order A17 never came.", run_config=config).final_output)
