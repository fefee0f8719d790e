"""One support agent in each framework, as the source of a module that is live and a candidate.

Each defines `async def converse(history, message, attach, streams)`. `history` is a `sl.Turn` in a
shadow. Live, it is a dict in which the framework's own conversation is kept between turns.
"""

SHOP = '''
import asyncio, os
from dataclasses import dataclass
from datetime import date
from pathlib import Path
import shadowloop as sl

LEDGER, WORKERS = Path(__file__).with_name("ledger.txt"), Path(__file__).with_name("workers.txt")
Refusal = PermissionError

def note(file, line):
    with file.open("a") as lines:
        print(line, file=lines)

@dataclass
class Order:
    id: str
    placed: date

def get_order(order_id: str) -> Order:
    """Looks an order up."""
    note(LEDGER, "read")
    return Order(order_id, date(2025, 3, 1))

def refund(order_id: str, amount: int) -> dict:
    """Refunds an order."""
    note(LEDGER, f"refund {amount}")
    if amount > 30:
        raise Refusal("more than was paid")
    return {"refunded": amount, "final": True}

@sl.tool(stand_in="queued")
def send_mail(text: str) -> str:
    """Mails the customer."""
    note(LEDGER, "mail")
    return "sent"

TOOLS = [get_order, refund, send_mail]

def attached(agent):
    return sl.attach(agent, effects={"get_*": "read"})

@sl.agent(name="support", version="v1")
def live(history, message, conversation, **way):
    sl.annotate(conversation=conversation, context=way)
    return asyncio.run(converse(history, message, attached, way["streams"]))

def entry(turn):
    """Not async, so that nothing can cancel a framework which waits for a tool that raised."""
    note(WORKERS, os.getpid())
    attach = attached if turn.context["attaches"] else lambda agent: agent
    return asyncio.run(converse(turn, turn.message, attach, turn.context["streams"]))
'''

LANGCHAIN = '''
import httpx
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

HANDOFF = ("transfer_to_billing", {})

@tool
def transfer_to_billing(runtime: ToolRuntime) -> Command:
    """Hands over."""
    said = [*runtime.state["messages"], ToolMessage("Over.", tool_call_id=runtime.tool_call_id)]
    return Command(goto="billing", graph=Command.PARENT, update={"messages": said})

transfer_to_billing.metadata = {"__handoff_destination": "billing"}

async def converse(history, message, attach, streams):
    model = ChatOpenAI(model="gpt-4o", streaming=streams, http_async_client=httpx.AsyncClient())
    errors = [ToolRetryMiddleware(max_retries=0)]
    graph = StateGraph(MessagesState)
    graph.add_node("front", create_agent(model, [*TOOLS, transfer_to_billing], middleware=errors))
    graph.add_node("billing", create_agent(model, TOOLS, system_prompt="Billing."))
    agent = attach(graph.add_edge(START, "front").compile())
    kept = {"messages": history.history} if isinstance(history, sl.Turn) else history
    question = {"messages": [*kept.get("messages", ()), ("user", message)]}
    kept.update(await agent.ainvoke(question) if streams else agent.invoke(question))
    return kept["messages"][-1].text
'''

OPENAI_AGENTS = """
import agents, openai

agents.set_tracing_disabled(True)
HANDOFF = ("transfer_to_billing", {})

async def converse(history, message, attach, streams):
    model = agents.OpenAIResponsesModel("gpt-4o", openai.AsyncOpenAI())
    explain = {"failure_error_function": lambda context, error: f"Failed: {error!r}"}
    tools = [agents.function_tool(tool, **explain) for tool in TOOLS]
    billing = agents.Agent("billing", instructions="Billing.", model=model, tools=tools)
    agent = attach(agents.Agent("front", model=model, tools=tools, handoffs=[billing]))
    kept = {"items": history.as_responses_input()} if isinstance(history, sl.Turn) else history
    question = [*kept.get("items", ()), {"role": "user", "content": message}]
    if streams:
        result = agents.Runner.run_streamed(agent, question)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, question)
    kept["items"] = result.to_input_list()
    return result.final_output
"""

PYDANTIC_AI = """
import openai
from pydantic_ai import Agent, ModelRetry as Refusal
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

HANDOFF = None

async def converse(history, message, attach, streams):
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=openai.AsyncOpenAI()))
    agent = attach(Agent(model, tools=TOOLS, retries=3))
    kept = {"said": history.as_pydantic_ai_messages()} if isinstance(history, sl.Turn) else history

    async def read(context, events):
        async for _ in events:
            pass

    result = await agent.run(
        message, message_history=kept.get("said"), event_stream_handler=read if streams else None
    )
    kept["said"] = result.all_messages()
    return result.output
"""

LLAMA_INDEX = """
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.llms.openai import OpenAI

HANDOFF = ("handoff", {"to_agent": "billing", "reason": "money"})

async def converse(history, message, attach, streams):
    llm = OpenAI("gpt-4o", api_base=os.environ["OPENAI_BASE_URL"])
    shared = {"llm": llm, "tools": TOOLS, "streaming": streams}
    front = FunctionAgent(name="front", description="Greets.", **shared)
    billing = FunctionAgent(name="billing", description="Pays.", system_prompt="Billing.", **shared)
    agent = attach(AgentWorkflow([front, billing], root_agent="front"))
    if isinstance(history, sl.Turn):
        return str(await agent.run(message, chat_history=history.as_llama_index_messages()))
    memory = history.setdefault("memory", ChatMemoryBuffer.from_defaults(token_limit=9999))
    return str(await agent.run(message, memory=memory))
"""

AUTOGEN = """
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import SourceMatchTermination, TextMessageTermination
from autogen_agentchat.teams import Swarm
from autogen_core.model_context import UnboundedChatCompletionContext as Context
from autogen_ext.models.openai import OpenAIChatCompletionClient

HANDOFF = ("transfer_to_billing", {})

async def converse(history, message, attach, streams):
    shared = {"tools": TOOLS, "max_tool_iterations": 9, "model_client_stream": streams}
    client = OpenAIChatCompletionClient(model="gpt-4o")
    if isinstance(history, sl.Turn):
        history = {"context": Context(history.as_autogen_messages())}
    context = history.setdefault("context", Context())
    front = AssistantAgent("front", client, handoffs=["billing"], model_context=context, **shared)
    billing = AssistantAgent("billing", client, system_message="Billing.", **shared)
    done = TextMessageTermination("front") | SourceMatchTermination(["billing"])
    team = Swarm([attach(front), attach(billing)], termination_condition=done)
    return (await team.run(task=message)).messages[-1].to_text()
"""

CANDIDATES = {
    "langchain": SHOP + LANGCHAIN,
    "openai_agents": SHOP + OPENAI_AGENTS,
    "pydantic_ai": SHOP + PYDANTIC_AI,
    "llama_index": SHOP + LLAMA_INDEX,
    "autogen": SHOP + AUTOGEN,
}
