"""What a worker imports, sends and spends, checked without starting one."""

import asyncio
import contextlib
import importlib
import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.sandbox import supervisor
from shadowloop.sdk.candidate import entry_source, outbound
from shadowloop.sdk.candidate.tool_replay import ToolReplayer, TurnOver
from shadowloop.sdk.candidate.worker import EntryCall
from shadowloop.sdk.tracing.interceptor import interceptor
from shadowloop.server.candidates.turns import turn_request_for
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config

QUESTION = {"model": "gpt-4o", "messages": [{"role": "user", "content": "word " * 800}]}


def turn_request(**keys):
    config = Config()
    turn = {"history": [], "message": "Hi.", "context": None, "instructions": None}
    return turn_request_for(
        Candidate(entry="a:b", **keys),
        config.agent("a"),
        config,
        (),
        recorded=[],
        live_ids=["conv_live"],
        effects={},
        **turn,
    )


def ask_at_once(count, *, is_nested=False, **keys):
    """Return how many of the calls were sent, and what came of the turn."""
    sent = []

    @sl.model
    async def ask(model, messages):
        sent.append(model)
        await asyncio.sleep(0)
        return {"role": "assistant", "content": "OK."}

    async def ask_all(model, messages):
        calls = (ask(model, messages) for _ in range(count))
        return (await asyncio.gather(*calls, return_exceptions=True))[0]

    playing = EntryCall(turn_request(**keys))
    outer = sl.model(ask_all) if is_nested else ask_all
    asyncio.run(playing.finish(playing.start(lambda turn: outer(**QUESTION))))
    return len(sent), playing.build_result()


@given(st.integers(1, 8), st.integers(1, 8), st.booleans())
def test_calls_made_at_once_never_pass_max_steps(count, limit, is_nested):
    sent, played = ask_at_once(count, is_nested=is_nested, max_steps=limit)

    assert sent == min(count, limit)
    assert played.result == ("failed" if count > limit else "answered")


def test_prompts_in_flight_count_against_max_cost():
    # Each prompt is about 1,000 tokens at $2.50 a million, so the fifth finds $0.01 spent.
    sent, played = ask_at_once(50, max_cost_usd=0.009)

    assert (sent, played.play.findings[0].rule) == (4, "max_cost_usd")
    assert played.charged_usd == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("request_line", "body", "rule"),
    [
        ("POST https://api.openai.com/v1/chat/completions", QUESTION, None),
        ("POST https://api.openai.com/v1/responses", {"prompt": {"id": "p"}}, None),
        ("POST https://api.openai.com/v1/embeddings", {"model": "m"}, None),
        ("POST https://api.openai.com/v1/conversations", {}, None),
        ("GET https://api.openai.com/v1/batches", None, None),
        ("POST https://api.openai.com/v1/conversations/conv_live/items", {}, "hosted_tool"),
        ("POST https://api.openai.com/v1/threads/t/messages", {}, "blocked_connection"),
        ("DELETE https://api.openai.com/v1/responses/r", None, "blocked_connection"),
        ("POST https://api.anthropic.com/v1/messages/batches", {}, "blocked_connection"),
        ("POST http://a.test/v1/messages", {**QUESTION, "mcp_servers": [{}]}, "hosted_tool"),
        ("POST http://a.test/m:generateContent", {"tools": [{"mcpServers": []}]}, "hosted_tool"),
        ("POST http://a.test/m:generateContent", {"tools": [{"functionDeclarations": []}]}, None),
        ("POST http://a.test/messages", {"model": "X5", "tools": [{"type": "jack"}]}, None),
        ("POST http://a.test/search", {"tools": [{"type": "hammer"}]}, None),
    ],
)
def test_a_provider_is_only_asked(request_line, body, rule):
    replayer = ToolReplayer(turn_request())
    token = interceptor.set(replayer)
    with contextlib.suppress(TurnOver):
        outbound.check_http_request(*request_line.split(), json.dumps(body))
    interceptor.reset(token)

    assert [finding.rule for finding in replayer.build_result().play.findings] == (
        [rule] if rule else []
    )


MODULE = """
import functools, sys
from shadowloop.sdk.candidate.entry_source import locate

def named(turn, word="named"):
    return word

class Agent:
    def run(self, turn):
        return "method"

def create(word):
    return locate(lambda turn: word, sys._getframe())

def later():
    return locate(lambda turn: named(turn, "lambda"), None)

SOURCES = [locate(function, sys._getframe()) for function in (named, Agent().run, functools.partial(named, word="partial"))]
SOURCES += [create("closure"), create("second closure")]
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """The sources that a service found. Its module is then forgotten, as it is in a worker."""
    (tmp_path / "mounting.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(entry_source, "_is_worker", False)
    module = importlib.import_module("mounting")
    found = [*module.SOURCES, module.later()]
    del sys.modules["mounting"]
    yield found
    sys.modules.pop("mounting", None)


def test_a_worker_finds_every_kind_of_entry(sources):
    replies = [entry_source.load(source)(None) for source in sources]

    assert replies == ["named", "method", "partial", "closure", "second closure", "lambda"]


def test_a_worker_does_not_play_other_code_than_the_service_started_with(sources, tmp_path):
    (tmp_path / "mounting.py").write_text(MODULE + "# edited")

    with pytest.raises(ImportError, match="has changed since the service started"):
        entry_source.load(sources[0])


def settings(**given):
    defaults = {"allow": None, "env": None, "unconfined": False, "token_variables": ["TOKEN"]}
    return json.dumps({"source": ["a:b"], "path": [], "argv": [], **defaults, **given})


@pytest.mark.parametrize(
    ("given", "cause"),
    [({}, "this is macOS.* pass unconfined=True"), ({"allow": "a.test:1"}, "allow")],
)
def test_a_service_that_cannot_confine_refuses_turns(given, cause, monkeypatch):
    monkeypatch.setattr(supervisor, "why_unavailable", lambda: "this is macOS.")

    _, hello = asyncio.run(supervisor.Supervisor(settings(**given)).answer(b"GET", b""))

    assert re.search(cause, json.loads(hello)["error"])


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({}, {"TOKEN", "OPENAI_API_KEY", "PAYMENTS_KEY"}),
        ({"unconfined": True}, {"TOKEN", "OPENAI_API_KEY", "HTTPS_PROXY"}),
        ({"env": []}, {"TOKEN"}),
    ],
)
def test_only_a_confined_worker_gets_the_services_keys(given, names):
    environment = dict.fromkeys(["TOKEN", "OPENAI_API_KEY", "PAYMENTS_KEY", "HTTPS_PROXY"], "x")
    chosen = supervisor.ServiceSettings.model_validate_json(settings(**given))

    assert supervisor.worker_variables(chosen, environment).keys() == names


LIGHT = """
import sys, threading
import shadowloop as sl
start = threading.Thread.start
sl.shadow_app(print)
assert threading.Thread.start is start and "shadowloop.sdk.candidate.tool_replay" not in sys.modules
import shadowloop.sandbox.supervisor, shadowloop.sdk.candidate.worker
print(*{"duckdb", "pyarrow", "pandas", "numpy", "fastapi", "starlette", "grpc"} & {*sys.modules})
"""


def test_a_service_is_not_patched_and_none_of_its_processes_loads_the_server():
    assert subprocess.check_output([sys.executable, "-c", LIGHT]).split() == []
