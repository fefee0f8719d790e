"""The real Gemini and Bedrock clients: recorded, mirrored, and run as candidates."""

import asyncio
import json

import pydantic
import pytest
from google.genai import types

import shadowloop as sl
from shadowloop.formats.gemini_contents import camel_case
from shadowloop.server.shadowing.backfill import backfill
from tests.support import gemini_server
from tests.support.chats import says, user
from tests.support.commands import output_of
from tests.support.gemini_server import GeminiServer, call, results_in
from tests.support.workspace import NO_DEFAULTS

MODEL = "gemini-3-flash-preview"
NOVA = "amazon.nova-pro-v1:0"
# At $0.50 a million tokens of input, $0.05 of cached input, and $3 of output with the thoughts.
STEP = (1000, 100, pytest.approx(600 * 0.5e-6 + 400 * 0.05e-6 + 100 * 3e-6))
STEPS = "SELECT context_tokens, output_tokens, cost_usd FROM steps ORDER BY step"
CALLS = "SELECT step, tool, arguments, result, effect FROM tool_calls ORDER BY position"


@pytest.fixture
def gemini():
    with GeminiServer() as server:
        yield server
    assert not server.refusals


@pytest.fixture
def mirror(workspace, gemini):
    def mirror(settings="", model=MODEL, url=None):
        workspace.configure(
            f'{NO_DEFAULTS}[agents.support.candidates.v2]\nmodel = "{model}"\nconcurrency = 1\n'
            f'base_url = "{url or gemini.url}"\n{settings}'
        )
        gemini.requests.clear()
        backfill(workspace.warehouse, "support", "v2")
        return gemini.requests

    return mirror


def in_run(work, **options):
    return sl.agent(work, name="support", **options)()


def canonical(value):
    """The client sends some fields in snake_case, and bytes in either alphabet of base64."""
    if isinstance(value, list):
        return [canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    found = {camel_case(name): canonical(item) for name, item in value.items() if item != {}}
    return found | (
        {"data": found["data"].replace("-", "+").replace("_", "/")} if "data" in found else {}
    )


@sl.tool(effect="read")
def get_order(order_id: str) -> dict:
    """Look up an order."""
    return {"total": 111}


def refund(order_id: str, amount: float) -> str:
    """Pay money back."""
    return "done"


def support(body):
    if not results_in(body):
        thought = {"text": "Let me look.", "thought": True}
        return [thought, call("get_order", order_id="A"), call("get_order", order_id="B")]
    if results_in(body)[0] == {"result": "done"}:
        return [{"text": "Refunded in full."}]
    return [call("refund", order_id="A", amount=111)]


def chat_of(client):
    return client.chats.create(model=MODEL, config={"tools": [get_order, refund]})


async def joined(pending):
    return "".join([text_of(chunk) async for chunk in await pending])


def text_of(chunk):
    return "".join(part.text or "" for part in chunk.parts if not part.thought)


ASKED = {"model": MODEL, "contents": "Refund A", "config": {"tools": [get_order, refund]}}
WAYS = {
    "plain": lambda client: sl.model(client.models.generate_content)(**ASKED).text,
    "stream": lambda client: "".join(
        map(text_of, sl.model(client.models.generate_content_stream)(**ASKED))
    ),
    "async": lambda client: asyncio.run(sl.model(client.aio.models.generate_content)(**ASKED)).text,
    "async chat stream": lambda client: asyncio.run(
        joined(sl.model(chat_of(client.aio).send_message_stream)("Refund A"))
    ),
    "own function": lambda client: sl.model(lambda: client.models.generate_content(**ASKED).text)(),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_request_of_automatic_function_calling_is_a_step(recording, gemini, mirror, way):
    gemini.answer, client = support, gemini.client()

    assert in_run(lambda: WAYS[way](client)) == "Refunded in full."

    assert recording.rows(STEPS) == [STEP] * 3
    assert recording.rows(CALLS) == [
        (1, "get_order", '{"order_id":"A"}', '{"total":111}', "read"),
        (1, "get_order", '{"order_id":"B"}', '{"total":111}', "read"),
        (2, "refund", '{"order_id":"A","amount":111}', "done", "write"),
    ]
    if way in ("own function", "async chat stream"):
        sent, again = list(gemini.requests), mirror()
        # A chat keeps each chunk of a stream as a content, and those are sent again joined.
        assert "stream" in way or canonical(again) == canonical(sent)
        assert recording.rows("SELECT kind FROM comparisons") == [("same",)] * 3


def test_a_breaker_stops_the_clients_own_loop(recording, gemini):
    gemini.answer, client = lambda body: [call("get_order", order_id="A")], gemini.client()
    breaker = sl.Breaker(max_steps=2, fallback="stopped")

    assert in_run(lambda: WAYS["stream"](client), breaker=breaker) == "stopped"
    assert len(gemini.requests) == 2

    gemini.answer = support
    assert in_run(lambda: client.models.generate_content(**ASKED).text) == "Refunded in full."
    assert len(recording.spans("chat")) == 2  # A call that is not wrapped is left alone.


class Answer(pydantic.BaseModel):
    order_id: str
    note: str | None = None


def test_a_request_is_sent_again_as_the_client_sent_it(recording, gemini, mirror, models):
    size = {"type": "INTEGER", "enum": ["1", "2"], "nullable": True}
    schema = {"type": "OBJECT", "properties": {"size": size}, "required": ["size"]}
    config = types.GenerateContentConfig(
        system_instruction=["Be brief.", "Be kind."],
        temperature=0.2,
        top_k=5,
        max_output_tokens=500,
        stop_sequences=["END"],
        response_mime_type="application/json",
        response_schema=Answer,
        thinking_config={"thinking_level": "LOW", "include_thoughts": True},
        safety_settings=[{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}],
        tools=[{"function_declarations": [{"name": "pick", "parameters": schema}]}],
        tool_config={"function_calling_config": {"mode": "VALIDATED"}},
    )
    image = types.Part.from_bytes(data=b"\xfb\xff\xfe", mime_type="image/png")
    client = gemini.client()
    ask = sl.model(client.models.generate_content)
    in_run(lambda: ask(model=MODEL, contents=["What is this?", image], config=config))
    [sent] = gemini.requests
    recording.store()

    assert canonical(mirror()) == [canonical(sent)]
    assert recording.rows("SELECT left_out FROM shadow_steps") == [([],)]

    mirror('api = "chat"', "gpt-4.1", models.url)
    [chat] = models.requests
    assert chat["messages"][1]["content"][1]["image_url"]["url"] == "data:image/png;base64,+//+"
    assert chat["tools"][0]["function"]["parameters"]["properties"] == {
        "size": {"type": ["integer", "null"], "enum": [1, 2, None]}
    }
    newest = "SELECT left_out FROM shadow_steps ORDER BY started_at DESC LIMIT 1"
    assert recording.workspace.value(newest) == [
        "generationConfig.thinkingConfig.includeThoughts",
        "generationConfig.topK",
        "safetySettings",
        "the enforcement of the reply's schema",
        "toolConfig.functionCallingConfig.mode",
    ]


def test_hosted_tools_and_cached_content_bar_mirroring(recording, gemini, mirror):
    client = gemini.client()
    ask = sl.model(client.models.generate_content)
    for config in ({"tools": [{"google_search": {}}]}, {"cached_content": "cachedContents/a"}):
        in_run(lambda config=config: ask(model=MODEL, contents="hi", config=config))
    recording.store()

    assert mirror() == []
    assert recording.rows("SELECT result FROM shadow_steps") == [("skipped",)] * 2


def test_a_blocked_or_malformed_answer_is_the_candidates_failure(recording, gemini, mirror):
    client = gemini.client()
    for _ in range(2):
        in_run(lambda: sl.model(client.models.generate_content)(model=MODEL, contents="hi"))
    recording.store()
    answers = [
        {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}},
        {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]},
    ]
    gemini.answer = lambda body: answers.pop()

    mirror()

    assert recording.rows("SELECT result, reason FROM shadow_steps ORDER BY reason") == [
        ("failed", "the reply is empty (finish reason: content_filter)"),
        ("failed", "the reply is empty (finish reason: malformed_function_call)"),
    ]


def test_a_refused_signature_is_marked_as_skipped(recording, gemini, mirror, monkeypatch):
    gemini.answer, client = support, gemini.client()
    in_run(lambda: WAYS["plain"](client))
    recording.store()
    monkeypatch.setattr(gemini_server, "SIGNATURE", b"of another account")

    mirror()

    assert gemini.refusals.pop() == gemini.refusals.pop() == "Corrupted thought signature."
    assert recording.rows("SELECT result, left_out FROM shadow_steps ORDER BY step") == [
        ("answered", []),
        *[("answered", ["the reasoning of earlier steps"])] * 2,
    ]


def test_gemini_answers_and_judges_for_a_reference_on_another_api(recording, gemini, models):
    models.answer = lambda body: says("Your parcel left our warehouse on Monday.")
    ask = sl.model(models.openai().chat.completions.create)
    in_run(lambda: ask(model="gpt-4.1", messages=[user("Where is my parcel?")]))

    def answer(body):
        schema = body.get("generationConfig", {}).get("responseJsonSchema")
        if schema is None:
            return [{"text": "It is on its way, and should be with you soon."}]
        choices = {name: one.get("enum", ["so"])[0] for name, one in schema["properties"].items()}
        return [{"text": "Hm.", "thought": True}, {"text": json.dumps(choices)}]

    gemini.answer, table = answer, f'model = "{MODEL}"\nbase_url = "{gemini.url}/v1beta"\n'
    recording.store().configure(
        f"[agents.support]\ncontrol = false\n[agents.support.judge]\n{table}"
        f"[agents.support.candidates.v2]\n{table}"
    )

    backfill(recording.workspace.warehouse, "support", "v2")

    assert recording.rows("SELECT result FROM shadow_steps") == [("answered",)]
    assert recording.rows("SELECT kind, judge_model FROM comparisons") == [("same", MODEL)]


def converse_loop(converse, streamed):
    spec = {"name": "get_order", "inputSchema": {"json": {"type": "object"}}}
    messages = [{"role": "user", "content": [{"text": "Where is A?"}]}]
    asked = {"modelId": NOVA, "messages": messages, "toolConfig": {"tools": [{"toolSpec": spec}]}}
    first = converse(**asked, system=[{"text": "Be brief."}])
    events = list(first["stream"]) if streamed else []
    result = {"toolUseId": "t1", "content": [{"json": get_order("A")}]}
    messages.append({"role": "assistant", "content": [bedrock_support({"messages": []})]})
    messages.append({"role": "user", "content": [{"toolResult": result}]})
    second = converse(**asked, system=[{"text": "Be brief."}])
    return events + list(second["stream"]) if streamed else second["output"]


def bedrock_support(body):
    use = {"toolUseId": "t1", "name": "get_order", "input": {"order_id": "A"}}
    return {"text": "On its way."} if body["messages"][1:] else {"toolUse": use}


@pytest.mark.parametrize("method", ["converse", "converse_stream"])
def test_converse_is_recorded_and_mirrored(recording, gemini, mirror, method):
    gemini.answer, converse = bedrock_support, getattr(gemini.boto3(), method)
    streamed = method == "converse_stream"
    unwrapped = converse_loop(converse, streamed)
    sent = list(gemini.requests)

    assert in_run(lambda: converse_loop(sl.model(converse), streamed)) == unwrapped

    # Nova Pro costs $0.80 a million tokens of input, and $3.20 of output.
    assert recording.rows(STEPS) == [(1000, 100, pytest.approx(0.00112))] * 2
    assert recording.rows(CALLS) == [
        (
            1,
            "get_order",
            '{"order_id": "A"}' if streamed else '{"order_id":"A"}',
            '{"total":111}',
            "read",
        )
    ]
    assert recording.spans("chat")[0].attributes["gen_ai.provider.name"] == "aws.bedrock"
    assert mirror(model=NOVA) == sent
    assert recording.rows("SELECT DISTINCT kind FROM comparisons") == [("same",)]


def test_doctor_says_what_sl_model_could_not_read(recording):
    in_run(lambda: sl.model(lambda question: "Noon.")("What time is it?"))
    in_run(lambda: sl.model(lambda messages: object())([user("hi")]))

    advice = " ".join(output_of("doctor", *recording.store().options).split())

    assert "found no messages in the function's arguments: wrap the client's own" in advice
    assert "could not read what the function returned: wrap the client's own" in advice
    assert "capture_content" not in advice


AGENT = """
    import boto3
    from google import genai
    import shadowloop as sl

    client = genai.Client(api_key="key", http_options={{"base_url": "{url}"}})
    login = {{"aws_access_key_id": "test-id", "aws_secret_access_key": "test-secret"}}
    bedrock = boto3.client("bedrock-runtime", "us-east-1", endpoint_url="{url}", **login)
    is_live = False

    def get_order(order_id: str) -> dict:
        assert is_live
        return {{"total": 111}}

    def refund(order_id: str, amount: float) -> str:
        assert is_live
        return "done"

    def chat(history=(), tools=(get_order, refund)):
        return client.chats.create(model="{model}", history=[*history], config={{"tools": [*tools]}})

    @sl.agent(name="support")
    def live(message):
        return sl.model(chat().send_message)(message).text

    def entry(turn):
        if turn.message == "hosted":
            chat(tools=[{{"url_context": {{}}}}]).send_message("hi")
        if turn.message == "cache":
            client.caches.create(model="{model}", config={{"contents": "hi"}})
        messages = [*turn.as_bedrock_messages(), {{"role": "user", "content": [{{"text": "hi"}}]}}]
        if turn.message == "hosted on bedrock":
            fields = {{"mcp_servers": [{{"name": "billing"}}]}}
            bedrock.converse(modelId="m", messages=messages, additionalModelRequestFields=fields)
        while turn.message == "loop":
            list(bedrock.converse_stream(modelId="{nova}", messages=messages)["stream"])
        stream = chat(turn.as_gemini_contents()).send_message_stream(turn.message)
        return "".join(part.text or "" for chunk in stream for part in chunk.parts)
"""


def test_in_run_mode_the_clients_are_metered_and_run_no_tool(run_mode, gemini):
    gemini.answer = lambda body: support(body) if "contents" in body else {"text": "Once more."}
    agent = run_mode.load("native", AGENT.format(url=gemini.url, model=MODEL, nova=NOVA))
    agent.is_live = True
    for message in ("Refund A", "hosted", "cache", "hosted on bedrock", "loop"):
        agent.live(message)
    run_mode.recording.store()
    run_mode.workspace.configure(
        f'{NO_DEFAULTS}[agents.support.candidates.v2]\nentry = "native:entry"\n'
        f'allow = ["{gemini.url}"]\nconcurrency = 1\nmax_steps = 4'
    )
    gemini.requests.clear()

    backfill(run_mode.workspace.warehouse, "support", "v2")

    turns = run_mode.rows(
        "SELECT steps, input_tokens, (SELECT min(rule) FROM findings WHERE run_id = runs.run_id) "
        "FROM runs WHERE mirrored_run_id IS NOT NULL ORDER BY ALL"
    )
    assert turns == [
        (0, None, "blocked_connection"),
        *[(0, None, "hosted_tool")] * 2,
        (3, 3000, None),
        (4, 4000, "max_steps"),
    ]
    assert len(gemini.requests) == 3 + 4
    assert run_mode.shadow_calls() == [("get_order", "recorded")] * 2 + [("refund", "recorded")]
    assert "error" not in json.dumps(gemini.requests)
