"""Candidates and judges on Anthropic's API and Bedrock's, beside the real clients."""

import asyncio
import json
import time

import anthropic
import pydantic
import pytest
from botocore.auth import SigV4Auth

import shadowloop as sl
from shadowloop.formats.requests import EARLIER_REASONING
from shadowloop.server.candidates.credentials import AwsSigner
from shadowloop.server.candidates.endpoint import ModelEndpoint
from shadowloop.server.candidates.model_client import _question
from shadowloop.server.candidates.requests import KEPT_ELSEWHERE
from shadowloop.server.candidates.turns import turn_request_for
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.replay.runners import runner_for
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, schema, user
from tests.support.claude_server import AWS_LOGIN, ClaudeServer, text, tool_use
from tests.support.workspace import NO_DEFAULTS

CLAUDE, ON_BEDROCK = "claude-sonnet-4-6", "us.anthropic.claude-sonnet-4-6"
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1b2"
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOL = {"name": "get", "description": "Gets it.", "input_schema": SCHEMA}
THINKING = {"type": "enabled", "budget_tokens": 1024}
POLICY = "Follow the shop's policy. " * 400


@pytest.fixture
def claude(monkeypatch):
    for name, value in AWS_LOGIN.items():
        monkeypatch.setenv(name, value)
    with ClaudeServer() as server:
        yield server


@pytest.fixture
def mirror(recording, claude):
    def mirror(model=CLAUDE, settings="concurrency = 1"):
        workspace = recording.store()
        workspace.configure(
            f'{NO_DEFAULTS}[agents.support.candidates.new]\nmodel = "{model}"\n'
            f'base_url = "{claude.url}"\n{settings}'
        )
        claude.forget()
        backfill(workspace.warehouse, "support", "new")
        return claude.requests

    return mirror


def looks_up(times, *thoughts):
    def answer(body):
        step = len(body["messages"]) // 2
        return (
            [*thoughts, tool_use("get", f"toolu_{step}", id=str(step))]
            if step < times
            else [text("Done.")]
        )

    return answer


def thought(content="hm"):
    return {"type": "thinking", "thinking": content}


def run_agent(create, *, marks=False, threaded=False, **request):
    """Run a tool loop as its users write it, with a cache point on the newest message if `marks`."""

    @sl.agent(name="support")
    def agent():
        history, fields = [], {"model": CLAUDE, "max_tokens": 2000, "tools": [TOOL]} | request
        block = text("Where is it?")
        while True:
            newest = user([block | {"cache_control": MARK} if marks else block])
            reply = sl.model(create)(messages=[*history, newest], **fields)
            if reply.stop_reason != "tool_use":
                return
            history += [user([block]), says([one.to_dict() for one in reply.content])]
            block = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "found"}
            if threaded:
                thread = {"type": "continue", "previous_message_id": reply.id}
                history, fields = [], {"model": CLAUDE, "max_tokens": 2000, "thread": thread}

    agent()


def left_out(recording):
    return recording.workspace.value(
        "SELECT left_out FROM shadow_steps ORDER BY started_at DESC LIMIT 1"
    )


def results(recording):
    return recording.workspace.rows("SELECT result, count(*) FROM shadow_steps GROUP BY ALL")


def test_an_anthropic_request_is_sent_again_as_the_client_sent_it(recording, claude, mirror):
    claude.answer = looks_up(2, thought(), {"type": "redacted_thinking", "data": "c2VhbGVk"})
    run_agent(
        claude.anthropic().beta.messages.create,
        marks=True,
        system=[text("Be brief.", cache_control=HOUR), text("It is Monday.")],
        tools=[TOOL | {"cache_control": HOUR}],
        cache_control=MARK,
        thinking=THINKING,
        output_config={"effort": "low"},
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]},
        speed="fast",
        stop_sequences=["END"],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        betas=["context-management-2025-06-27"],
    )
    sent, version = json.loads(json.dumps(claude.requests)), claude.headers[0]["anthropic-version"]
    for request in sent[1:]:  # The API takes one plain block of text and a string as the same.
        request["messages"][0]["content"] = "Where is it?"

    assert mirror() == sent and claude.headers[0]["anthropic-version"] == version
    assert claude.headers[0]["anthropic-beta"] == "context-management-2025-06-27"
    assert left_out(recording) == []

    *_, converse = mirror(ON_BEDROCK, 'api = "bedrock"\nconcurrency = 1')
    assert converse["system"][1] == {"cachePoint": {"type": "default", "ttl": "1h"}}
    assert converse["messages"][-1]["content"][-1] == {"cachePoint": {"type": "default"}}
    lost = ["betas", "context_management", "parallel_tool_calls", "speed", EARLIER_REASONING]
    assert left_out(recording) == [*lost, "thinking"] and not claude.refusals


def test_a_converse_request_is_sent_again_as_boto3_sent_it(recording, claude, mirror):
    point, client = {"cachePoint": {"type": "default"}}, claude.boto3()
    claude.answer = looks_up(1, thought(), {"type": "redacted_thinking", "data": "c2VhbGVk"})
    spec = {"name": "get", "inputSchema": {"json": SCHEMA}}
    request = {
        "modelId": ARN,
        "system": [{"text": "Be brief."}, point],
        "toolConfig": {"tools": [{"toolSpec": spec}, point], "toolChoice": {"auto": {}}},
        "inferenceConfig": {"maxTokens": 2000, "stopSequences": ["END"]},
        "additionalModelRequestFields": {"thinking": THINKING, "anthropic_beta": ["context-1m"]},
        "guardrailConfig": {"guardrailIdentifier": "g1", "guardrailVersion": "1"},
        "performanceConfig": {"latency": "optimized"},
    }

    @sl.agent(name="support")
    def agent():
        converse = sl.model(client.converse)
        opening = user(
            [{"text": "This?"}, {"image": {"format": "png", "source": {"bytes": b"png"}}}]
        )
        reply = converse(messages=[opening], **request)["output"]["message"]
        result = {"toolUseId": "toolu_0", "content": [{"json": {"code": 4}}], "status": "error"}
        converse(messages=[opening, reply, user([{"toolResult": result}, point])], **request)

    agent()
    sent, paths = list(claude.requests), list(claude.paths)

    assert mirror(ARN) == sent and claude.paths == paths
    assert left_out(recording) == []

    _, second = mirror(settings='api = "anthropic"\nconcurrency = 1')
    assert second["system"] == [text("Be brief.", cache_control=MARK)]
    assert second["messages"][-1]["content"][0]["cache_control"] == MARK and not claude.refusals


def test_a_request_is_signed_as_boto3_signs_it(claude, monkeypatch):
    add_auth = SigV4Auth._modify_request_before_signing

    def at_noon(self, request):
        request.context["timestamp"] = "20260101T120000Z"
        add_auth(self, request)

    monkeypatch.setattr(SigV4Auth, "_modify_request_before_signing", at_noon)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    claude.boto3().converse(modelId=ARN, messages=[user([{"text": "hi"}])])

    content = json.dumps(claude.requests[0]).encode()
    signed = AwsSigner(claude.url).sign(claude.url + claude.paths[0], content)

    assert signed["authorization"] == claude.headers[0]["authorization"]


def cost_ratio(recording):
    cost = "SELECT sum(cost_usd) FROM runs WHERE (mirrored_run_id IS NULL) = {}"
    return recording.workspace.value(cost.format("false")) / recording.workspace.value(
        cost.format("true")
    )


def test_a_caching_agent_costs_the_same_against_its_own_model(recording, claude, mirror):
    answer = looks_up(5)
    claude.answer = lambda body: time.sleep(0.01) or answer(body)
    system = [text(POLICY, cache_control=MARK)]
    run_agent(claude.anthropic().messages.create, marks=True, system=system)

    mirror(settings="concurrency = 8")
    assert cost_ratio(recording) == pytest.approx(1)

    *_, last = mirror(settings='system_prompt = "Be kind."')
    assert last["system"] == [text("Be kind.", cache_control=MARK)]
    assert last["messages"][-1]["content"][0]["cache_control"] == MARK


@pytest.mark.parametrize(
    ("api", "model"), [("anthropic", "claude-opus-5"), ("bedrock", ON_BEDROCK)]
)
def test_a_reference_on_chat_is_translated_and_cached(
    recording, models, claude, mirror, api, model
):
    usage = {"prompt_tokens": 2600, "completion_tokens": 5}
    cached = usage | {"prompt_tokens_details": {"cached_tokens": 2048}}
    models.answer_in_turn(
        calls(("shop.get", {"id": "1"}), usage=usage), says("Done.", usage=cached)
    )

    @sl.agent(name="support")
    def agent():
        history = [{"role": "system", "content": POLICY}, user("Where is it?")]
        request = {"model": "gpt-4o", "tools": [schema("shop.get", "id")], "temperature": 0}
        chat = sl.model(models.openai().chat.completions.create)
        reply = chat(messages=history, **request).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "found"}
        chat(messages=[*history, reply, result], **request)

    agent()
    claude.answer = lambda body: [tool_use(body["tools"][0]["name"], id="1")]
    mirror(model, f'api = "{api}"')

    assert results(recording) == [("answered", 2)]
    assert left_out(recording) == (["temperature"] if api == "anthropic" else [])
    shadow = "run_id IN (SELECT run_id FROM runs WHERE mirrored_run_id IS NOT NULL)"
    assert recording.workspace.rows(f"SELECT DISTINCT tool FROM tool_calls WHERE {shadow}") == [
        ("shop.get",)
    ]
    read = recording.workspace.value(f"SELECT max(cached_tokens) FROM steps WHERE {shadow}")
    assert read > len(POLICY) / 4


@pytest.mark.parametrize(
    ("content", "settings", "refusals"),
    [("The password: hunter2x9!", "", 0), ("hm", 'system_prompt = "Be kind."', 1)],
)
def test_reasoning_that_lost_its_signature_is_named_and_fails_no_step(
    recording, claude, mirror, content, settings, refusals
):
    claude.answer = looks_up(1, thought(content))
    run_agent(claude.anthropic().messages.create, thinking=THINKING)

    requests = mirror(settings=f"concurrency = 1\n{settings}")

    assert results(recording) == [("answered", 2)] and len(claude.refusals) == refusals
    assert left_out(recording) == [EARLIER_REASONING, "thinking"]
    assert "hunter2" not in json.dumps(requests)


def test_the_history_of_a_streamed_thread_is_rebuilt(recording, claude, mirror):
    def create(**request):
        with claude.anthropic().beta.messages.stream(**request) as stream:
            return stream.get_final_message()

    claude.answer = looks_up(2, thought())
    run_agent(create, threaded=True, system="Be brief.", thread={"type": "create"})

    *_, last = mirror()

    assert results(recording) == [("answered", 3)]
    assert (last["system"], last["tools"], len(last["messages"])) == ("Be brief.", [TOOL], 5)
    assert last["messages"][3]["content"][0]["type"] == "thinking"
    assert "thread" not in last and "msg_" not in json.dumps(last)


def test_a_thread_that_began_before_the_recording_is_skipped(recording, claude, mirror):
    create = claude.anthropic().beta.messages.create
    first = create(model=CLAUDE, max_tokens=9, messages=[user("a")], thread={"type": "create"})
    thread = {"type": "continue", "previous_message_id": first.id}
    run_agent(create, thread=thread, tools=anthropic.omit)

    assert mirror() == []
    assert recording.workspace.value("SELECT reason FROM shadow_steps") == KEPT_ELSEWHERE


def test_a_class_and_sampling_are_asked_for_as_the_client_did(claude, mirror):
    class Answer(pydantic.BaseModel):
        count: int = pydantic.Field(ge=1)

    claude.answer = lambda body: [text('{"count": 1}')]
    older = {"extra_headers": {"anthropic-version": "2023-06-01"}, "extra_body": {"top_k": 5}}
    run_agent(claude.anthropic().messages.parse, output_format=Answer, **older)
    [sent] = claude.requests

    assert mirror() == [sent | {"messages": [user("Where is it?")]}] and not claude.refusals


def test_an_attached_agent_keeps_its_cache_points_and_streamed_thinking(claude, mirror):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    def get(id: str) -> str:
        return "found"

    async def drain(context, events):
        async for _ in events:
            pass

    provider = AnthropicProvider(anthropic_client=claude.anthropic(anthropic.AsyncAnthropic))
    settings = {"anthropic_cache_instructions": "1h", "anthropic_thinking": THINKING}
    model = AnthropicModel(CLAUDE, provider=provider, settings=settings)
    agent = Agent(model, name="support", instructions="Be brief.", tools=[get])
    claude.answer = looks_up(1, thought())
    asyncio.run(sl.attach(agent).run("Where is it?", event_stream_handler=drain))
    _, sent = claude.requests

    _, again = mirror()

    assert again["system"] == sent["system"] and again["system"][-1]["cache_control"] == HOUR
    assert (again["thinking"], again["messages"][1]) == (THINKING, sent["messages"][1])


def test_replays_loop_caches_and_gives_a_model_its_own_reasoning_back(claude, workspace):
    claude.answer = looks_up(1, thought())
    candidate, config = Candidate(model=CLAUDE, base_url=claude.url), workspace.warehouse.config
    turn = {"history": [], "message": "Where?", "context": None, "instructions": POLICY}
    turn |= {"recorded": [], "live_ids": [], "effects": {}, "improvises": True, "tools": [TOOL]}

    async def play():
        loop = runner_for(candidate, config)
        result = await loop.play(turn_request_for(candidate, config.agent("a"), config, (), **turn))
        await loop.close()
        return result

    assert asyncio.run(play()).result == "answered"
    last = claude.requests[-1]
    assert last["messages"][1]["content"][0]["type"] == "thinking" and not claude.refusals
    assert last["system"][0]["cache_control"] == MARK
    assert last["messages"][2]["content"][0]["cache_control"] == MARK


@pytest.mark.parametrize(
    ("api", "model", "is_enforced"),
    [
        ("anthropic", CLAUDE, True),
        ("anthropic", "claude-sonnet-4-20250514", False),
        ("bedrock", ON_BEDROCK, True),
        ("bedrock", "maker.legacy-v1:0", False),
    ],
)
def test_a_judge_gets_its_schema_on_any_model(claude, api, model, is_enforced):
    wanted = {"type": "object", "properties": {"score": {"type": "integer", "minimum": 1}}}
    base_url = claude.url + "/v1" * (api == "anthropic")

    async def ask():
        endpoint = ModelEndpoint(Candidate(model=model, api=api, base_url=base_url))
        attempt, _ = await endpoint.send(_question(model, [user("Judge.")], wanted))
        await endpoint.close()
        return attempt

    attempt = asyncio.run(ask())

    assert attempt.reply.message.text == "hello"
    assert attempt.left_out == (() if is_enforced else ("response_format",))
    assert ("score" in json.dumps(claude.requests[-1].get("system"))) != is_enforced
