"""A LangGraph support agent. Set OPENAI_API_KEY, start `shadowloop serve`, and run this file."""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

import shadowloop as sl

ORDERS = {"A17": {"item": "kettle", "status": "lost in the post", "total": 30.0}}


def get_order(order_id: str) -> dict:
    """Look an order up."""
    return ORDERS.get(order_id, {"error": "no such order"})


def refund(order_id: str, amount: float) -> str:
    """Pay an amount back to the customer."""
    return f"Refunded {amount:.2f} on {order_id}."


agent = sl.attach(
    create_agent(
        ChatOpenAI(model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini")),
        tools=[get_order, refund],
        system_prompt="You are a shop's support agent. Refund orders that were lost.",
        checkpointer=InMemorySaver(),  # in production, one that has a database
    ),
    name="support",
    version="v1",
    breaker=sl.Breaker(fallback="I am stuck, so a colleague will take over."),
    effects={"get_*": "read"},  # any other tool is a write
)


def shadow_entry(turn: sl.Turn) -> str:
    """As a candidate: `entry = "langgraph_agent:shadow_entry"`."""
    graph = agent.copy({"checkpointer": InMemorySaver()})  # never the live one
    question = {"messages": [*turn.history, ("user", turn.message)]}
    state = graph.invoke(question, {"configurable": {"thread_id": "shadow"}})
    return state["messages"][-1].text


if __name__ == "__main__":
    sl.configure()
    question = {"messages": [("user", "Order A17 never came.")]}
    state = agent.invoke(question, {"configurable": {"thread_id": "chat-1"}})
    print(state["messages"][-1].text)
