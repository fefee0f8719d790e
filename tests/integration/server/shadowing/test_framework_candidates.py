"""Agents of real frameworks as candidates, in real workers.

Where a test is `unconfined`, only the interceptor stands between a tool and its ledger.
"""

import asyncio
import functools
import json
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import shadowloop as sl
from shadowloop.formats import chat, responses
from shadowloop.records.errors import InputError
from tests.support.candidates import CANDIDATES, SHOP
from tests.support.chats import calls, says, usage, user
from tests.support.model_server import Raw

EXAMPLES = Path(__file__).parents[4] / "examples"
UNCONFINED = "unconfined = true\nconcurrency = 1\ntimeout_s = 40\n"
LOOK, MAIL = ("get_order", {"order_id": "A1"}), ("send_mail", {"text": "Done."})
REFUND, TOO_MUCH, TOO_LITTLE, INVALID = (
    ("refund", {"order_id": "A1", "amount": amount}) for amount in (30, 99, 5, "all")
)
PAIRS = "SELECT kind, missed_writes, extra_writes FROM comparisons"
SAME = ("same", 0, 0)
USAGE = usage(100, 10) | {"total_tokens": 110}
REASONS = "SELECT DISTINCT result, reason FROM shadow_steps WHERE result <> 'answered'"


@pytest.fixture(autouse=True)
def _no_trace_upload(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def shown(body):
    """What a request tells its model, less the ids that a provider gave to its own items."""
    if "input" in body:
        return body.get("instructions"), responses.parse_input(body["input"])
    return None, tuple(chat.parse_message(message) for message in body["messages"])


def script(models, plan):
    """For each user message, the calls to make a step at a time before replying."""

    def answer(body):
        _, messages = shown(body)
        newest = max(place for place, message in enumerate(messages) if message.text in plan)
        made = sum(bool(message.requests) for message in messages[newest:])
        steps = plan[messages[newest].text]
        if made >= len(steps) or "'Billing.'" in str(body):
            return says("Done.", usage=USAGE)
        return calls((*steps[made], f"call_{len(messages)}"), usage=USAGE)

    models.answer = answer


def take_requests(models):
    taken = Counter(shown(body) for body in models.requests)
    models.requests.clear()
    return taken


@pytest.mark.parametrize("framework", CANDIDATES)
def test_the_same_agent_sends_the_same_requests_and_runs_no_tool(run_mode, models, framework):
    shop = run_mode.load("shop", CANDIDATES[framework])
    plan = {"Look.": [LOOK], "Refund.": [INVALID, TOO_MUCH, REFUND, MAIL]}
    script(models, plan)
    ways = [(attaches, streams) for attaches in (False, True) for streams in (False, True)]
    for attaches, streams in ways:
        history = {}
        for message in plan:
            shop.live(history, message, f"{attaches}{streams}", attaches=attaches, streams=streams)
    ledger, live_requests = shop.LEDGER.read_text(), take_requests(models)

    run_mode.shadow("shop:entry", UNCONFINED)

    assert run_mode.rows(REASONS) == []
    assert ledger.count("refund 30") == 4
    assert shop.LEDGER.read_text() == ledger
    assert take_requests(models) == live_requests
    assert run_mode.rows(PAIRS) == [SAME] * 8
    turn = [("get_order", False), *[("refund", True)] * 2, ("refund", False), ("send_mail", False)]
    assert run_mode.shadow_calls("tool, failed") == turn * 4
    assert (
        run_mode.rows(
            "SELECT steps, input_tokens, output_tokens FROM runs WHERE source = 'shadow' ORDER BY steps"
        )
        == [(2, 200, 20)] * 4 + [(5, 500, 50)] * 4
    )


@pytest.mark.parametrize("framework", CANDIDATES)
def test_a_handoff_runs_and_an_unmatched_write_ends_the_turn_of_a_worker_that_stays_warm(
    run_mode, models, framework
):
    shop = run_mode.load("shop", CANDIDATES[framework])
    handoff = [shop.HANDOFF] if shop.HANDOFF else []
    script(models, {"Refund.": [REFUND], "Billing, please.": handoff})
    for attaches in (False, True):
        for message in ("Refund.", "Billing, please."):
            shop.live({}, message, f"{attaches}{message}", attaches=attaches, streams=False)
    script(models, {"Refund.": [MAIL, TOO_LITTLE, LOOK], "Billing, please.": handoff})
    models.requests.clear()

    run_mode.shadow("shop:entry", UNCONFINED)

    assert run_mode.rows(REASONS) == []
    assert shop.LEDGER.read_text() == "refund 30\n" * 2
    assert list(Counter(shop.WORKERS.read_text().split()).values()) == [4]
    made = [("send_mail", "stand_in", "write"), ("refund", "none", "write")]
    made += [(tool, "live", "handoff") for tool, _ in handoff]
    assert run_mode.shadow_calls("tool, answer, effect") == made * 2
    assert run_mode.rows(f"{PAIRS} WHERE kind = 'same'") == [SAME] * 2
    assert sum("'Billing.'" in str(body) for body in models.requests) == 2 * len(handoff)


BESIDE_SHADOWS = """
    import importlib
    from shadowloop.sdk.candidate.libraries import prepare_libraries

    def converse(name):
        importlib.import_module(name).live({}, "Refund.", name, attaches=True, streams=False)

    converse("shop_langchain")  # imported and attached before the patches are made
    prepare_libraries()
    for name in ("langchain", "openai_agents", "pydantic_ai", "llama_index", "autogen"):
        converse(f"shop_{name}")
"""


def test_a_live_agent_in_a_process_that_is_ready_for_shadows_runs_its_tools(run_mode, models):
    for framework, source in CANDIDATES.items():
        run_mode.write(f"shop_{framework}", source)
    run_mode.write("beside", BESIDE_SHADOWS)
    script(models, {"Refund.": [LOOK, REFUND]})

    subprocess.run([sys.executable, run_mode.workspace.folder / "beside.py"], check=True)

    assert (run_mode.workspace.folder / "ledger.txt").read_text() == "read\nrefund 30\n" * 6


EXAMPLE_AGENTS = """
    import inspect, sqlite3
    from pathlib import Path
    import agents
    from langgraph.checkpoint.sqlite import SqliteSaver
    from llama_index.core.memory import ChatMemoryBuffer
    import shadowloop as sl
    import autogen_agent, langgraph_agent, llama_index_agent, openai_agents_agent, pydantic_ai_agent

    CHECKPOINTS, SESSIONS = (Path(__file__).with_name(name) for name in ("graph.db", "sessions.db"))
    database = sqlite3.connect(CHECKPOINTS, check_same_thread=False)
    langgraph_agent.agent.checkpointer = SqliteSaver(database)
    session = agents.SQLiteSession("chat", SESSIONS)
    agents.set_tracing_disabled(True)

    async def converse(messages):
        said, memory = None, ChatMemoryBuffer.from_defaults(token_limit=9999)
        assistant = autogen_agent.new_agent([])
        for message in messages:
            thread = {"configurable": {"thread_id": "thread"}}
            langgraph_agent.agent.invoke({"messages": [("user", f"langgraph: {message}")]}, thread)
            agent = openai_agents_agent.agent
            await agents.Runner.run(agent, f"openai_agents: {message}", session=session)
            result = await pydantic_ai_agent.agent.run(f"pydantic_ai: {message}", message_history=said)
            said = result.all_messages()
            await llama_index_agent.agent.run(f"llama_index: {message}", memory=memory)
            await assistant.run(task=f"autogen: {message}")

    async def entry(turn):
        reply = globals()[turn.message.partition(":")[0] + "_agent"].shadow_entry(turn)
        return await reply if inspect.isawaitable(reply) else reply
"""


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        return "\n".join(database.iterdump())


def test_each_examples_entry_goes_on_from_the_history_and_leaves_live_state_alone(run_mode, models):
    names = [path.stem.removesuffix("_agent") for path in EXAMPLES.glob("*_agent.py")]
    for name in names:
        run_mode.load(f"{name}_agent", (EXAMPLES / f"{name}_agent.py").read_text())
    live = run_mode.load("live", EXAMPLE_AGENTS)
    order = {"order_id": "A17"}
    plan = {}
    for name in names:
        refund = order | {"amount": 30} if name in ("langgraph", "openai_agents") else order
        plan[f"{name}: Where is it?"] = [("get_order", order)]
        plan[f"{name}: Refund it."] = [("refund", refund)]
        plan[f"{name}: Thanks."] = []
    script(models, plan)
    asyncio.run(live.converse(["Where is it?", "Refund it.", "Thanks."]))
    state, live_requests = [dump(live.CHECKPOINTS), dump(live.SESSIONS)], take_requests(models)

    run_mode.shadow("live:entry", UNCONFINED)

    assert run_mode.rows(REASONS) == []
    assert run_mode.rows(PAIRS) == [SAME] * 15
    assert take_requests(models) == live_requests
    assert b"Thanks.".hex().upper() in state[0]
    assert "Thanks." in state[1]
    assert [dump(live.CHECKPOINTS), dump(live.SESSIONS)] == state


MCP_SERVER = """
    from pathlib import Path
    from mcp.server import MCPServer

    server = MCPServer("shop")

    def note(line):
        with Path(__file__).with_name("ledger.txt").open("a") as ledger:
            print(line, file=ledger)

    @server.tool()
    def get_order(order_id: str) -> str:
        note("read")
        return "lost"

    @server.tool()
    def refund(order_id: str, amount: int) -> str:
        note(f"refund {amount}")
        return "refunded"

    server.run()
"""
MCP_CLIENTS = """
    import json, sys
    from pathlib import Path
    import agents, mcp, openai
    from agents.mcp import MCPServerStdio
    import shadowloop as sl

    SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("server.py"))]}
    agents.set_tracing_disabled(True)

    async def through_a_framework(message, attach=lambda agent: agent):
        async with MCPServerStdio(SERVER, client_session_timeout_seconds=40) as server:
            model = agents.OpenAIResponsesModel("gpt-4o", openai.AsyncOpenAI())
            await agents.Runner.run(attach(agents.Agent("support", model=model, mcp_servers=[server])), message)

    async def directly(message):
        said, create = [{"role": "user", "content": message}], openai.OpenAI().chat.completions.create
        async with mcp.stdio_client(mcp.StdioServerParameters(**SERVER)) as streams:
            async with mcp.ClientSession(*streams) as session:
                await session.initialize()
                while asked := create(model="gpt-4o", messages=said).choices[0].message.tool_calls:
                    call = asked[0].function
                    result = await session.call_tool(call.name, json.loads(call.arguments))
                    said.append({"role": "assistant", "tool_calls": [asked[0].model_dump()]})
                    said.append({"role": "tool", "tool_call_id": asked[0].id, "content": result.content[0].text})

    async def entry(turn):
        await through_a_framework(turn.message)
        await directly(turn.message)
"""


def test_an_unclassed_tool_of_an_mcp_server_is_never_called(run_mode, models):
    run_mode.write("server", MCP_SERVER)
    clients = run_mode.load("clients", MCP_CLIENTS)
    script(models, {"Refund.": [LOOK, REFUND]})
    attach = functools.partial(sl.attach, version="v1", effects={"get_*": "read"})
    asyncio.run(clients.through_a_framework("Refund.", attach))
    live_requests = take_requests(models)

    run_mode.shadow("clients:entry", UNCONFINED)

    assert (run_mode.workspace.folder / "ledger.txt").read_text() == "read\nrefund 30\n"
    # The recorded refund answers once, so the direct client's is a write too many.
    assert run_mode.shadow_calls() == [
        *[("get_order", "recorded"), ("refund", "recorded")],
        *[("get_order", "recorded"), ("refund", "none")],
    ]
    assert models.requests[-1]["messages"][-1]["content"] == "lost"
    assert take_requests(models) >= live_requests


EDGES = """
import agents, openai, pydantic_ai
from autogen_core import CancellationToken
from autogen_core.tools import FunctionTool as AutoGenTool
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.types import Command
from llama_index.core.tools import FunctionTool

agents.set_tracing_disabled(True)

@sl.agent(name="support", version="v1")
def live(message):
    create = sl.model(openai.OpenAI().chat.completions.create)
    create(model="gpt-4o", messages=[{"role": "user", "content": message}])

async def entry(turn):
    return await globals()[turn.message](turn.message)

async def output_tool(message):
    await pydantic_ai.Agent("openai-chat:gpt-4o", output_type=Order).run(message)

async def output_function(message):
    await pydantic_ai.Agent("openai-chat:gpt-4o", output_type=refund).run(message)

async def agent_as_tool(message):
    clerk = agents.Agent("clerk", tools=[agents.function_tool(refund)])
    await agents.Runner.run(agents.Agent("front", tools=[clerk.as_tool("ask_clerk", "")]), message)

async def custom_tool(message):
    tool = agents.CustomTool("run", "", lambda context, text: note(LEDGER, text))
    await agents.Runner.run(agents.Agent("front", tools=[tool]), message)

async def approval(message):
    tool = agents.function_tool(refund, needs_approval=True)
    await agents.Runner.run(agents.Agent("front", tools=[tool]), message)

async def own_state(message):
    def plan(runtime: ToolRuntime) -> Command:
        'Plans.'
        return Command(update={"messages": [ToolMessage("Planned.", tool_call_id=runtime.tool_call_id)]})

    create_agent(ChatOpenAI(model="gpt-4o"), [plan]).invoke({"messages": [("user", message)]})

async def llama_index_tool(message):
    FunctionTool.from_defaults(refund)("A1", 30)

async def autogen_tool(message):
    await AutoGenTool(refund, "").run_json({"order_id": "A1", "amount": 30}, CancellationToken())

async def raw_responses(message):
    completions = openai.OpenAI().chat.completions
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": message}]}
    list(completions.with_raw_response.create(**request, stream=True).parse())
    with completions.with_streaming_response.create(**request) as response:
        response.parse()
    with completions.with_streaming_response.create(**request, stream=True) as response:
        list(response.iter_lines())
"""


def test_calls_that_go_round_an_agents_usual_path_in_a_confined_worker(run_mode, models):
    edges = run_mode.load("edges", SHOP + EDGES)
    plan = {
        "output_tool": [("final_result", {"id": "A1", "placed": "2025-03-01"})],
        "output_function": [("final_result", REFUND[1])],
        "agent_as_tool": [("ask_clerk", {"input": "Refund."})],
        "approval": [REFUND],
        "own_state": [("plan", {})],
        "llama_index_tool": [],
        "autogen_tool": [],
        "raw_responses": [],
        "custom_tool": [],
        "Refund.": [REFUND],
    }
    for message in list(plan)[:-1]:
        edges.live(message)
    script(models, plan)
    scripted = models.answer
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": "refund"}
    custom_call = Raw(
        200, json.dumps({"object": "response", "id": "r", "output": [custom]}).encode()
    )
    models.answer = lambda body: custom_call if "'custom_tool'" in str(body) else scripted(body)

    settings = 'concurrency = 1\nlive_reads = ["plan", "ask_clerk"]'
    run_mode.shadow("edges:entry", settings, 'read_tools = ["plan", "ask_clerk"]')

    assert sorted(run_mode.rows(REASONS)) == [
        ("failed", "hosted_tool: the agent used a custom tool, which could act for real"),
        (
            "skipped",
            "the output function refund could act: give it @sl.tool, or name it in live_reads",
        ),
    ]
    assert run_mode.shadow_calls("tool, answer, effect") == [
        ("final_result", "none", "read"),
        *[("ask_clerk", "live", "read"), ("refund", "none", "write")],
        ("refund", "none", "write"),
        ("plan", "live", "read"),
        *[("refund", "none", "write")] * 2,
    ]
    assert any("Planned." in str(body) for body in models.requests)
    # The stream that was read as lines is a step, though its usage is not known.
    assert run_mode.rows("SELECT count(*) FROM runs WHERE source = 'shadow' AND steps = 3") == [
        (1,)
    ]


def test_an_entry_does_not_load_where_a_framework_lacks_the_function_to_intercept(run_mode, models):
    create = sl.model(models.openai().chat.completions.create)
    sl.agent(create, name="support", version="v1")(model="gpt-4o", messages=[user("Hello.")])
    client = run_mode.workspace.folder / "mcp" / "client"
    client.mkdir(parents=True)
    for package in (client, client.parent):
        (package / "__init__.py").touch()
    (client.parent / "types.py").write_text("class CallToolResult: ...")
    (client / "session.py").write_text("class ClientSession: ...")
    run_mode.write("other", "import mcp.client.session\ndef entry(turn): ...")

    with pytest.raises(InputError, match="ClientSession, which has no call_tool"):
        run_mode.shadow("other:entry")
