"""The support conversation in an agent framework, under somebody else's instrumentation.

`python -m tests.support.frameworks SCENARIO...` runs each scenario in a fork of one process, so
that the frameworks are imported once and no instrumentation outlives its scenario. A scenario is
`agent+instrumentation+...`, and `name_of` it is the name of the service and of the agent, and
the model's API key.
"""

import asyncio
import gc
import importlib
import json
import os
import re
import sys
import traceback

import openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.instrumented import INSTRUMENTORS, PARAMETERS, QUESTION, SYSTEM

REFUSAL = "the order is not paid"
THREAD = {"configurable": {"thread_id": "thread-1"}}


def name_of(scenario):
    return re.sub(r"\W", "_", scenario)


def own_name():
    return os.environ["OTEL_SERVICE_NAME"]


def get_order(order_id: str) -> str:
    """Looks an order up."""
    return f"{order_id} has shipped"


def refund(order_id: str) -> str:
    """Refunds an order."""
    raise ValueError(REFUSAL)


def responses_loop(chained=False):
    tools = {"get_order": get_order, "refund": refund}
    request = {
        "model": "gpt-4o",
        "instructions": SYSTEM,
        "input": [{"role": "user", "content": QUESTION}],
        "tools": [{"type": "function", "name": name, "parameters": PARAMETERS} for name in tools],
        "temperature": 0.5,
    }
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        while True:
            reply = openai.OpenAI().responses.create(**request)
            asked = [item for item in reply.output if item.type == "function_call"]
            if not asked:
                return
            if chained:
                request |= {"previous_response_id": reply.id, "input": []}
            else:
                request["input"] += [item.model_dump(exclude_none=True) for item in asked]
            for call in asked:
                try:
                    output = tools[call.name](**json.loads(call.arguments))
                except ValueError as error:
                    output = str(error)
                request["input"].append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": output}
                )


def hosted_tools_and_an_image():
    client = openai.OpenAI()
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        client.responses.create(model="gpt-4o", input=QUESTION, tools=[{"type": "web_search"}])
        client.images.generate(model="gpt-image-1", prompt="A parcel")


def langchain_with_hosted_tools():
    from langchain_openai import ChatOpenAI

    ChatOpenAI(model="gpt-4o").bind_tools([{"type": "web_search"}]).invoke(QUESTION)


def in_a_request(agent):
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        agent()


def graph_of_an_agent_and_a_node():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph

    model = ChatOpenAI(model="gpt-4o")
    graph = StateGraph(MessagesState)
    graph.add_node("clerk", create_agent(model, [get_order], name="clerk"))
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "clerk").add_edge("clerk", "agent")
    graph.compile().invoke({"messages": [("user", QUESTION)]})


def langgraph(approval=None, **model_options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command, interrupt

    def approved_refund(order_id: str) -> str:
        """Refunds an order once somebody has agreed."""
        if approval == "interrupt":
            interrupt(f"Refund {order_id}?")
        return "refunded"

    approved_refund.__name__ = "refund"
    middleware = {
        None: [ToolRetryMiddleware(max_retries=0)],
        "interrupt": [],
        "middleware": [HumanInTheLoopMiddleware({"refund": True})],
    }
    agent = create_agent(
        ChatOpenAI(model="gpt-4o", temperature=0.5, **model_options),
        [get_order, approved_refund if approval else refund],
        system_prompt=SYSTEM,
        name=own_name(),
        checkpointer=InMemorySaver(),
        middleware=middleware[approval],
    )
    agent.invoke({"messages": [("user", QUESTION)]}, THREAD)
    if approval:
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)


def agents_sdk(api="responses", **run_options):
    import agents

    agents.set_default_openai_api(api)
    agent = agents.Agent(
        own_name(),
        instructions=SYSTEM,
        model="gpt-4o",
        model_settings=agents.ModelSettings(temperature=0.5),
        tools=[agents.function_tool(get_order), agents.function_tool(refund)],
    )
    agents.Runner.run_sync(agent, QUESTION, **run_options)


def llama_index():
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def ask():
        model = OpenAI(model="gpt-4o", temperature=0.5, api_base=os.environ["OPENAI_BASE_URL"])
        await FunctionAgent(
            name=own_name(), llm=model, system_prompt=SYSTEM, tools=[get_order, refund]
        ).run(QUESTION)

    asyncio.run(ask())


def autogen():
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    agent = AssistantAgent(
        own_name(),
        OpenAIChatCompletionClient(model="gpt-4o", temperature=0.5),
        system_message=SYSTEM,
        tools=[get_order, refund],
        max_tool_iterations=5,
    )
    asyncio.run(agent.run(task=QUESTION))


def pydantic_ai():
    from pydantic_ai import Agent, ModelRetry

    def refund(order_id: str) -> str:
        """Refunds an order."""
        raise ModelRetry(REFUSAL)

    Agent(
        "openai-chat:gpt-4o",
        name=own_name(),
        instructions=SYSTEM,
        tools=[get_order, refund],
        model_settings={"temperature": 0.5},
    ).run_sync(QUESTION)


def pydantic_ai_with_approval():
    from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, RunContext

    def refund(context: RunContext, order_id: str) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "refunded"

    agent = Agent(
        "openai-chat:gpt-4o",
        name=own_name(),
        tools=[get_order, refund],
        output_type=[str, DeferredToolRequests],
    )
    paused = agent.run_sync(QUESTION, conversation_id="thread-1")
    agent.run_sync(
        message_history=paused.all_messages(),
        deferred_tool_results=paused.output.build_results(approve_all=True),
    )


# Each agent, with what it imports.
AGENTS = {
    "hosted": (hosted_tools_and_an_image, []),
    "responses": (responses_loop, []),
    "responses-chained": (lambda: responses_loop(chained=True), []),
    "langgraph": (langgraph, ["langchain.agents", "langchain_openai"]),
    "langgraph-responses": (lambda: langgraph(use_responses_api=True), []),
    "langgraph-streamed": (lambda: langgraph(streaming=True), []),
    "langgraph-request": (lambda: in_a_request(langgraph), []),
    "langgraph-interrupt": (lambda: langgraph(approval="interrupt"), []),
    "langgraph-middleware": (lambda: langgraph(approval="middleware"), []),
    "langgraph-hosted": (langchain_with_hosted_tools, []),
    "langgraph-nested": (graph_of_an_agent_and_a_node, []),
    "agents": (agents_sdk, ["agents"]),
    "agents-chat": (lambda: agents_sdk("chat_completions"), []),
    "agents-chained": (lambda: agents_sdk(auto_previous_response_id=True), []),
    "llama-request": (lambda: in_a_request(llama_index), []),
    "llama": (llama_index, ["llama_index.core.agent.workflow", "llama_index.llms.openai"]),
    "autogen": (autogen, ["autogen_agentchat.agents", "autogen_ext.models.openai"]),
    "pydantic": (pydantic_ai, ["pydantic_ai", "pydantic_ai.models.openai", "logfire"]),
    "pydantic-approval": (pydantic_ai_with_approval, []),
}
OPENINFERENCE = {
    "oi-langchain": ("langchain", "LangChainInstrumentor"),
    "oi-agents": ("openai_agents", "OpenAIAgentsInstrumentor"),
    "oi-llama": ("llama_index", "LlamaIndexInstrumentor"),
    "oi-autogen": ("autogen_agentchat", "AutogenAgentChatInstrumentor"),
}


def package_of(name):
    """Import an instrumentation's package, which patches nothing until it is asked to."""
    if name in OPENINFERENCE:
        return importlib.import_module(f"openinference.instrumentation.{OPENINFERENCE[name][0]}")
    return importlib.import_module(INSTRUMENTORS.get(name, "logfire"))


def instrument(name):
    package = package_of(name)
    if name in INSTRUMENTORS:
        package.OpenAIInstrumentor().instrument()
    elif name in OPENINFERENCE:
        getattr(package, OPENINFERENCE[name][1])().instrument()
    else:
        getattr(package, name.replace("logfire-", "instrument_"))()


def play(scenario):
    agent, *instrumentations = scenario.split("+")
    os.environ["OTEL_SERVICE_NAME"] = os.environ["OPENAI_API_KEY"] = name_of(scenario)
    if "logfire" in scenario:
        import logfire

        # It reads OTEL_EXPORTER_OTLP_ENDPOINT by itself.
        logfire.configure(send_to_logfire=False, console=False, metrics=False)
        shut_down = logfire.shutdown
    else:
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        shut_down = provider.shutdown
    if agent.startswith("agents"):
        import agents

        agents.set_trace_processors([])  # the default one uploads to OpenAI
    for name in instrumentations:
        instrument(name)
    AGENTS[agent][0]()
    shut_down()


def play_in_fork(scenario):
    """Returns whether it succeeded."""
    family = scenario.split("+")[0].split("-")[0]
    for module in ["openai.resources", *AGENTS[family][1]]:
        importlib.import_module(module)
    for name in scenario.split("+")[1:]:
        package_of(name)
    gc.freeze()  # A collection in the child would copy every page that it goes through.
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        play(scenario)
    except Exception:  # noqa: BLE001 (a child must never return into its parent's loop)
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    failed = [scenario for scenario in sys.argv[1:] if not play_in_fork(scenario)]
    sys.exit(f"failed: {failed}" if failed else 0)
