"""Three conversations under the MLflow SDK: `python -m tests.support.mlflow_traced`.

It runs in a process of its own, since autologging patches the clients for good. The standard
variables say where the models and the collector are.
"""

import json

import anthropic
import mlflow
import openai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from mlflow.tracing import provider

SYSTEM, QUESTION = "Be brief.", {"role": "user", "content": "Where is A17?"}
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string", "pattern": "^A"}}}
CACHED = {"cache_control": {"type": "ephemeral"}}


@mlflow.trace(span_type="TOOL")
def get_order(order_id: str) -> str:
    """Find an order."""
    return f"{order_id} has shipped"


@mlflow.trace(span_type="AGENT", attributes={"session.id": "chat-1"})
def gpt():
    client, history = openai.OpenAI(), [{"role": "system", "content": SYSTEM}, QUESTION]
    for _ in range(2):
        reply = client.chat.completions.create(
            model="gpt-4o",
            messages=history,
            tools=[{"type": "function", "function": {"name": "get_order", "parameters": SCHEMA}}],
            top_p=openai.omit,
            extra_body={"top_k": 3},
            extra_headers={"x-api-key": "hunter2hunter2"},
        )
        history.append(reply.choices[0].message)
        for call in history[-1].tool_calls or ():
            result = get_order(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})


@mlflow.trace(span_type="AGENT")
def claude():
    mlflow.update_current_trace(tags={"session_id": "chat-2"})
    client, history = anthropic.Anthropic(), [QUESTION]
    for _ in range(2):
        reply = client.messages.create(
            model="claude-haiku-4-5",
            max_tokens=100,
            system=[{"type": "text", "text": SYSTEM, **CACHED}],
            messages=history,
            tools=[{"name": "get_order", "input_schema": SCHEMA}],
        )
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": get_order(**call.input)}
            for call in reply.content
            if call.type == "tool_use"
        ]
        history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


if __name__ == "__main__":
    for flavor in (mlflow.openai, mlflow.anthropic, mlflow.langchain):
        flavor.autolog()
    gpt()
    claude()
    graph = create_agent(
        ChatOpenAI(model="gpt-4o"), [get_order], system_prompt=SYSTEM, name="graph"
    )
    graph.invoke({"messages": [QUESTION]}, {"configurable": {"thread_id": "chat-3"}})
    provider.provider.get().force_flush()
