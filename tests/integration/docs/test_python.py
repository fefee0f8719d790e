"""Every Python example runs, given the reader's own code that it takes for granted."""

import ast
import asyncio
import contextlib
import inspect
import os
import runpy
import socket
from functools import partial
from types import SimpleNamespace

import fastapi
import openai
import pydantic
import pytest
from fastapi.responses import StreamingResponse

import shadowloop as sl
from tests.integration.integrations import drivers
from tests.support.chats import says, transcript, user
from tests.support.gemini_server import GeminiServer
from tests.support.manual import ROOT, examples

ANSWER = "It has shipped."
TURN = sl.Turn(
    history=[user("Hello"), says("Hello.")], message="Where is A17?", context={"customer": "c-1"}
)


@sl.tool(effect="read")
def get_order(order_id: str) -> str:
    """Look an order up."""
    return "delivered"


@sl.tool
def refund(order_id: str, amount: float) -> str:
    """Pay an order back."""
    return "refunded"


@sl.tool(effect="handoff")
def transfer_to_human() -> str:
    return "transferred"


@sl.agent(name="support")
def handle(message):
    get_order("7")
    for _ in range(3):
        with contextlib.suppress(OSError):
            return refund("7", 25)
    return transfer_to_human()


class Question(pydantic.BaseModel):
    text: str


def plain(models):
    def answer(messages, customer):
        reply = models.openai().chat.completions.create(model="gpt-5.4", messages=messages)
        return reply.choices[0].message.content

    return {
        **{
            definition.__name__: definition
            for definition in (handle, answer, Question, StreamingResponse)
        },
        "os": os,
        "app": fastapi.FastAPI(),
        "client": models.openai(),
        "anthropic_client": models.anthropic(),
        "NEW_PROMPT": {"role": "system", "content": "Be brief."},
        "SCHEMAS": [],
        "ticket": SimpleNamespace(id="ticket-17"),
        "other": SimpleNamespace(id="ticket-18"),
        "page_operator": print,
        "shadow_entry": lambda turn: answer([user(turn.message)], None),
    }


def service(models):
    return runpy.run_path(str(ROOT / "examples" / "fastapi_service.py"))


def langchain(models):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    model, tools = ChatOpenAI(model="gpt-4o", base_url=models.url), [drivers.get_order]
    return {
        **{definition.__name__: definition for definition in (create_agent, InMemorySaver)},
        **{"model": model, "tools": tools, "question": ("user", "Where is A17?")},
        "agent": create_agent(model, tools),
    }


def openai_agents(models):
    import agents

    agents.set_trace_processors([])
    model = agents.OpenAIChatCompletionsModel("gpt-4o", models.openai(openai.AsyncOpenAI))
    return {
        **{name: getattr(agents, name) for name in ("Runner", "RunConfig", "SQLiteSession")},
        "Agent": partial(agents.Agent, model=model),
        "agent": agents.Agent(name="support", model=model),
        "get_order": agents.function_tool(drivers.get_order),
        "refund": agents.function_tool(drivers.refund),
        "session": agents.SQLiteSession("live"),
    }


def autogen(models):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.teams import Swarm
    from autogen_core.model_context import UnboundedChatCompletionContext

    driver = drivers.AutoGen(models.url)
    return {
        **{
            definition.__name__: definition
            for definition in (AssistantAgent, Swarm, UnboundedChatCompletionContext)
        },
        "agent": driver.build(),
        "triage": driver.build(name="triage", handoffs=["billing"]),
        "billing": driver.build(name="billing"),
        "client": driver.model(),
        "tools": [drivers.get_order],
    }


# By the heading that an example stands under.
READERS_CODE = {
    "Use a framework": langchain,
    "LangChain and LangGraph": langchain,
    "OpenAI Agents SDK": openai_agents,
    "AutoGen": autogen,
    "Pydantic AI": lambda to: {"agent": drivers.PydanticAI(to.url).build()},
    "LlamaIndex": lambda to: {"agent": drivers.LlamaIndex(to.url).build()},
}


def finished(result):
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@pytest.fixture
def broker():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("example", examples("python"), ids=str)
def test_an_example_runs(example, recording, models, broker, monkeypatch, request):
    models.answer = lambda body: says(ANSWER)
    recording.workspace.add_transcripts(transcript(agent="support"))
    (recording.workspace.folder / ".shadowloop").symlink_to(recording.workspace.store.root)
    monkeypatch.setenv("OPENAI_BASE_URL", models.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("SHADOW_TOKEN", "0123456789abcdef")
    text = example.text.replace("kafka-1:9092,kafka-2:9092", broker)
    here = {"tracer_provider": recording.provider}
    if text == example.text:
        here["exporter"] = recording.exporter
    else:
        request.addfinalizer(recording.configure)  # which closes the producer
    monkeypatch.setattr(sl, "configure", partial(sl.configure, **here))
    make = service if "connect(" in text else READERS_CODE.get(example.heading, plain)
    names = {"sl": sl, **make(models)}
    if "genai_client" in text:
        gemini = GeminiServer().__enter__()
        request.addfinalizer(gemini.__exit__)
        names |= {"genai_client": gemini.client(), "bedrock_client": gemini.boto3()}
        names |= {"get_order": get_order, "refund": refund, "question": TURN.message}

    finished(eval(compile(text, str(example), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))

    if "def shadow_entry" in text:
        assert finished(names["shadow_entry"](TURN)) == ANSWER
        asked = [message["role"] for message in models.requests[-1]["messages"]]
        assert asked[-3:] == ["user", "assistant", "user"]
    elif models.requests:
        assert len(recording.spans("invoke_agent")) == len(recording.spans("chat")) == 1
    for test in (names[name] for name in names if name.startswith("test_")):
        test(*map(request.getfixturevalue, inspect.signature(test).parameters))
