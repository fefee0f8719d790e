"""The support conversation under the LangSmith and Langfuse SDKs: `python -m ...`.

All the ways of recording share one process, since the imports take most of the time. Each is an
agent named for its way, and asks a model of that name. The variables say where the servers are.
"""

import json

import anthropic
import langfuse
import langsmith
import openai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langfuse.langchain import CallbackHandler
from langsmith.wrappers import wrap_anthropic, wrap_openai

SYSTEM, QUESTION = "Be brief.", "Where is A17? My password: hunter2hunter2"
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}}
FUNCTION = {"name": "get_order", "parameters": PARAMETERS}


def get_order(order_id: str) -> str:
    """Look an order up."""
    return f"{order_id} has shipped"


def chat_loop(name, client, tool, **options):
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION}]
    while True:
        reply = client.chat.completions.create(
            model=name, messages=history, tools=tools, temperature=0.5, **options
        )
        if options:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in reply:
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        message = reply.choices[0].message
        if not message.tool_calls:
            return
        history.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            answer = tool(**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": answer})


def streamed_loop(name, client, tool):
    chat_loop(name, client, tool, stream=True, stream_options={"include_usage": True})


def responses_loop(name, client, tool):
    history = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **FUNCTION}]
    while True:
        reply = client.responses.create(
            model=name, instructions=SYSTEM, input=history, tools=tools, temperature=0.5
        )
        calls = [item for item in reply.output if item.type == "function_call"]
        if not calls:
            return
        history += reply.output
        for call in calls:
            answer = tool(**json.loads(call.arguments))
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": answer}
            )


def anthropic_loop(name, create, tool):
    history = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "get_order", "input_schema": PARAMETERS}]
    while True:
        reply = create(model=name, system=SYSTEM, messages=history, tools=tools, max_tokens=99)
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": tool(**call.input)}
            for call in calls
        ]
        history += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


def graph(name, **config):
    model = ChatOpenAI(model=name, temperature=0.5)
    agent = create_agent(model, [get_order], system_prompt=SYSTEM, name=name)
    agent.invoke({"messages": [QUESTION]}, {"configurable": {"thread_id": name}, **config})


def under_langsmith():
    client = langsmith.Client(tracing_mode="otel")
    tool = langsmith.traceable(get_order, run_type="tool")
    with langsmith.tracing_context(enabled=True, client=client):
        for name, loop, model in (
            ("langsmith-chat", chat_loop, wrap_openai(openai.OpenAI())),
            ("langsmith-streamed", streamed_loop, wrap_openai(openai.OpenAI())),
            ("langsmith-responses", responses_loop, wrap_openai(openai.OpenAI())),
            ("langsmith-claude", anthropic_loop, wrap_anthropic(anthropic.Anthropic()).messages),
        ):
            metadata = {"session_id": name, "user_id": f"user of {name}", "revision_id": "v1"}
            traced = langsmith.traceable(
                loop, name=name, metadata=metadata, process_inputs=lambda inputs: {}
            )
            traced(name, getattr(model, "create", model), tool)
        name = "langsmith-graph"
        graph(name, metadata={"user_id": f"user of {name}", "revision_id": "v1"})
    client.flush()


def under_langfuse():
    from opentelemetry.sdk.trace import TracerProvider

    client = langfuse.Langfuse(
        public_key="pk", secret_key="sk", release="v1", tracer_provider=TracerProvider()
    )
    tool = langfuse.observe(get_order, as_type="tool")

    def run(name, loop, model, as_type="agent"):
        with (
            client.start_as_current_observation(name=name, as_type=as_type),
            langfuse.propagate_attributes(session_id=name, user_id=f"user of {name}"),
        ):
            loop(name, model, tool)

    def with_handler(name):
        metadata = {"langfuse_user_id": f"user of {name}"}
        graph(name, callbacks=[CallbackHandler()], metadata=metadata)

    with_handler("langfuse-graph")
    create = langfuse.observe(anthropic.Anthropic().messages.create, as_type="generation")
    run("langfuse-claude", anthropic_loop, create)

    from langfuse.openai import OpenAI  # This patches every client, for good.

    run("langfuse-chat", chat_loop, OpenAI())
    run("langfuse-streamed", streamed_loop, OpenAI(), as_type="span")
    run("langfuse-responses", responses_loop, OpenAI())
    with_handler("langfuse-graph-and-client")
    client.flush()


if __name__ == "__main__":
    under_langsmith()
    under_langfuse()
