"""What a candidate is sent, for steps that went through the real SDK and clients."""

import re

import pytest

import shadowloop as sl
from shadowloop.formats.apis import dump_request
from shadowloop.formats.chat import parse_message
from shadowloop.records.messages import Prompt
from shadowloop.server.shadowing.backfill import backfill
from tests.support import otlp
from tests.support.chats import calls, result, says, schema, transcript, user
from tests.support.loops import scripted
from tests.support.model_server import Raw
from tests.support.workspace import NO_DEFAULTS

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    user([{"type": "text", "text": "this one"}, IMAGE]),
    calls(("get_order", {"id": "A1"})),
    result("found"),
]
TOOLS = [schema("get_order", "id")]


@pytest.fixture
def mirror(workspace, models):
    def mirror(settings="", model="mini"):
        workspace.configure(
            NO_DEFAULTS
            + f'[agents.support.candidates.mini]\nmodel = "{model}"\nbase_url = "{models.url}"\n{settings}'
        )
        models.requests.clear()
        backfill(workspace.warehouse, "support", "mini")
        return models.requests

    return mirror


def record(recording, call):
    sl.agent(call, name="support")()
    recording.store()


def test_the_same_question_is_asked_with_allowed_fields_only(
    recording, models, mirror, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    monkeypatch.setenv("OPENAI_ORG_ID", "for-openai-only")
    chat = sl.model(models.openai().chat.completions.create)
    allowed = {
        "messages": HISTORY,
        "tools": TOOLS,
        "temperature": 0.2,
        "tool_choice": "auto",
        "stop": ["x"],
    }
    record(
        recording,
        lambda: list(
            chat(model="live", stream=True, store=True, user="u1", metadata={"a": "b"}, **allowed)
        ),
    )

    assert mirror() == [{"model": "mini", "store": False, **allowed}]
    assert "for-openai-only" not in str(models.headers[-1])


def test_a_candidate_changes_the_prompt_and_parameters(recording, models, mirror, monkeypatch):
    monkeypatch.setenv("ITS_KEY", "its-key")
    record(
        recording,
        lambda: scripted(says("x"))(HISTORY, tools=TOOLS, temperature=1, seed=3, max_tokens=5),
    )

    [request] = mirror(
        'system_prompt = "Be kind."\napi_key_env = "ITS_KEY"\ndrop_parameters = ["temperature", "store"]\n'
        "parameters = { max_completion_tokens = 9 }"
    )

    assert request == {
        "model": "mini",
        "messages": [{"role": "system", "content": "Be kind."}, *HISTORY[1:]],
        "tools": TOOLS,
        "seed": 3,
        "max_completion_tokens": 9,
    }
    assert models.headers[-1]["authorization"] == "Bearer its-key"


def test_anthropic_messages_are_translated(recording, models, mirror):
    chat = sl.model(models.anthropic().messages.create)
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    messages = [
        user(
            [
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
                }
            ]
        ),
        says(
            [thinking, {"type": "tool_use", "id": "t1", "name": "get_order", "input": {"id": "A1"}}]
        ),
        user(
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "t1",
                    "content": [{"type": "text", "text": "found"}],
                },
                {"type": "text", "text": "and?"},
            ]
        ),
    ]
    tools = [{"name": "get_order", "input_schema": TOOLS[0]["function"]["parameters"]}]
    record(
        recording,
        lambda: chat(
            model="claude",
            max_tokens=9,
            system="Be brief.",
            messages=messages,
            tools=tools,
            tool_choice={"type": "any"},
        ),
    )

    [request] = mirror('api = "chat"')

    call = {
        "id": "t1",
        "type": "function",
        "function": {"name": "get_order", "arguments": '{"id":"A1"}'},
    }
    assert request["messages"] == [
        HISTORY[0],
        user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        result("found", "t1"),
        user("and?"),
    ]
    assert (request["tools"], request["tool_choice"], request["max_tokens"]) == (
        TOOLS,
        "required",
        9,
    )
    assert recording.rows("SELECT DISTINCT turn FROM steps") == [(2,)]


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([user("x")], {"tools": [{"type": "mcp", "server_url": "x"}]}, "hosted tool (mcp)"),
        ([user("x")], {"previous_response_id": "resp_1"}, "its start is not in the store"),
        ([user("x")], {"container": "c_1"}, "used container"),
        ([result("found")], {}, "tool result without its call"),
        ([user([{"type": "input_audio"}])], {}, "cannot be sent again (input_audio)"),
        ([user("x" * 9_000_000)], {}, "had to cut"),
        (iter([]), {}, "no content was captured"),
    ],
    ids=range(7),
)
def test_a_question_that_cannot_be_repeated_is_not_asked_and_says_why(
    recording, mirror, messages, options, reason, caplog
):
    record(recording, lambda: scripted(says("x"))(messages, **options))

    assert mirror() == []

    [note] = recording.workspace.report()["notes"]
    assert note.startswith("1 step of support not mirrored to mini")
    assert reason in note
    assert reason in caplog.text
    assert recording.workspace.rows("FROM comparisons") == []


def test_steps_of_a_run_whose_tools_are_not_on_record_are_not_asked(workspace, mirror):
    workspace.add_transcripts(transcript(("refund", {}), tools=None))

    assert mirror() == []
    assert workspace.rows("SELECT reason, count(*) FROM shadow_steps GROUP BY 1") == [
        ("the tool definitions were not recorded", 2)
    ]


def test_other_instrumentations_spans_are_mirrored_unless_they_are_incomplete(workspace, mirror):
    whole = otlp.chat([otlp.text("user", "hi")], otlp.text("assistant", "hello"))
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, otlp.agent()),
        otlp.span(
            2,
            1,
            1,
            2,
            whole
            | {"gen_ai.input.messages": [otlp.text("user", "hi")], "gen_ai.request.top_p": 0.5},
        ),
        otlp.span(3, 1, 2, 3, whole, droppedAttributesCount=3),
        otlp.span(4, 1, 3, 4, whole | {"gen_ai.input.messages": '[{"role": "us'}),
        otlp.span(5, 1, 4, 5, whole, status={"code": 2}),
        otlp.span(
            6,
            1,
            5,
            6,
            whole | {"gen_ai.request.temperature": "NaN"} | {"gen_ai.output.messages": None},
        ),
    )

    assert mirror() == [{"model": "mini", "messages": [user("hi")], "top_p": 0.5, "store": False}]
    assert workspace.rows(
        "SELECT count(DISTINCT reason) FROM shadow_steps WHERE result = 'skipped'"
    ) == [(4,)]


@pytest.mark.parametrize(
    ("model", "rule", "kept"),
    [
        ("gpt-5-mini", ".{1,40}", [True, True, False, False]),
        ("openai/o3", ".{1,40}", [True, True, False, False]),
        ("claude-sonnet-4-5", "[A-Za-z0-9_-]+", [True, False, True, True]),
        ("Devstral-Small", "[A-Za-z0-9]{9}", [False] * 4),
        ("kimi-k2", ".+", [True] * 4),
    ],
)
def test_call_ids_that_the_model_would_refuse_are_replaced(workspace, mirror, model, rule, kept):
    ids = ["call_0", "functions.get:0", "x" * 40 + "1", "x" * 40 + "2"]
    asked = calls(*(("get_order", {}, call_id) for call_id in ids))
    messages = [user("hi"), asked, *(result(call_id, call_id) for call_id in ids), says("done")]
    workspace.add_transcripts(transcript(messages=messages, tools=TOOLS))

    _, asked, *results = max((request["messages"] for request in mirror(model=model)), key=len)

    sent = [call["id"] for call in asked["tool_calls"]]
    assert results == [result(old, new) for old, new in zip(ids, sent, strict=True)]
    assert len(set(sent)) == 4
    assert all(re.fullmatch(rule, call_id) for call_id in sent)
    assert [call_id in ids for call_id in sent] == kept


def test_models_that_want_their_reasoning_back_are_told_that_there_is_none():
    def call_as_built(model, host):
        prompt = Prompt(tuple(map(parse_message, HISTORY)))
        return dump_request("chat", prompt, model, host).body["messages"][2]

    [call] = call_as_built("gemini-3-flash", "generativelanguage.googleapis.com")["tool_calls"]
    assert call["extra_content"] == {
        "google": {"thought_signature": "skip_thought_signature_validator"}
    }
    assert call_as_built("deepseek-v4", "api.deepseek.com") == HISTORY[2] | {
        "reasoning_content": ""
    }
    assert call_as_built("deepseek-v4", "gateway.example") == HISTORY[2]


def test_a_refused_parameter_is_named_and_dropping_it_mends_the_candidate(
    recording, models, mirror, caplog
):
    record(recording, lambda: scripted(says("x"))(HISTORY, tools=TOOLS, reasoning_effort="low"))
    refusal = Raw(400, b'{"error": {"message": "Unsupported.", "param": "reasoning.effort"}}')
    models.answer = lambda body: refusal if "reasoning" in body else says("x")

    mirror('api = "responses"')
    assert 'add "reasoning" to drop' in recording.workspace.value("SELECT reason FROM shadow_steps")
    assert "HTTP 400; `shadowloop report` gives" in caplog.text
    assert "Unsupported" not in caplog.text

    for name in ("reasoning", "reasoning_effort"):
        [request] = mirror(f'api = "responses"\ndrop_parameters = ["{name}"]')
        assert "reasoning" not in request


def test_no_limit_on_a_reply_does_not_become_the_least_that_responses_allows(
    recording, models, mirror
):
    chat = sl.model(models.openai().chat.completions.create)
    hello = [{"role": "user", "content": "hi"}]
    record(recording, lambda: chat(model="m", messages=hello, max_tokens=-1))

    [request] = mirror('api = "responses"')
    assert not request.keys() & {"max_tokens", "max_output_tokens"}


def test_a_responses_request_comes_back_in_its_own_words(recording, models, mirror):
    respond = sl.model(models.openai().responses.create)
    tool = {"type": "function", "name": "now"}
    same = {
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [tool]},
        "text": {"verbosity": "low"},
    }
    record(
        recording, lambda: respond(model="m", input="hi", tools=[tool], max_output_tokens=1, **same)
    )

    [request] = mirror()
    assert same.items() <= request.items()
    assert request["tools"] == [tool | {"parameters": None}]
    assert request["max_output_tokens"] == 16

    [request] = mirror('api = "chat"', model="other")
    assert request["tool_choice"]["allowed_tools"] == {
        "mode": "auto",
        "tools": [{"type": "function", "function": {"name": "now"}}],
    }


def test_the_conventions_effort_is_asked_for_and_a_limit_only_once(workspace, mirror):
    asked = otlp.chat([otlp.text("user", "hi")], otlp.text("assistant", "hello")) | {
        "gen_ai.request.reasoning.level": "high",
        "gen_ai.request.max_tokens": 50,
        "shadowloop.request.parameters": '{"max_completion_tokens": 50}',
    }
    workspace.add_spans(otlp.span(1, 0, 0, 9, otlp.agent()), otlp.span(2, 1, 1, 2, asked))

    [request] = mirror()

    assert (request["reasoning_effort"], request["max_completion_tokens"]) == ("high", 50)
    assert "max_tokens" not in request
