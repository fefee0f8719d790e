"""Which API a candidate is asked in, what its request keeps, and what is said of the rest."""

import json
from itertools import chain
from urllib.parse import parse_qsl, urlsplit

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shadowloop as sl
from shadowloop.formats.requests import with_call_ids
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, ToolRequest, ToolResult
from shadowloop.server.candidates.credentials import credential_headers
from shadowloop.server.candidates.provider_errors import is_missing_route
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.providers import apis_to_try
from shadowloop.server.facts.outcomes import TRUNCATED
from shadowloop.server.gate.query import read_gate
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import says, schema, transcript, user
from tests.support.commands import output_of
from tests.support.model_server import Raw
from tests.support.workspace import NO_DEFAULTS

TOOL = {"type": "function", "name": "now", "parameters": {"type": "object", "properties": {}}}


def refusal(message, status=400):
    return Raw(status, json.dumps({"error": {"message": message}}).encode())


@pytest.fixture
def mirror(workspace, models):
    def mirror(settings="", model="mini", url=None, **options):
        workspace.configure(
            f'{NO_DEFAULTS}[agents.support.gate]\nsettle_after_s = 0\n[prices."*"]\ninput = 0\noutput = 0\n'
            f'[agents.support.candidates.mini]\nmodel = "{model}"\nconcurrency = 1\n'
            f'base_url = "{url or models.url}"\n{settings}'
        )
        for received in (models.requests, models.paths, models.headers):
            received.clear()
        backfill(workspace.warehouse, "support", "mini", **options)
        return models.requests

    return mirror


def record(recording, method, times=1, **request):
    for _ in range(times):
        sl.agent(lambda: sl.model(method)(model="m", **request), name="support")()
    recording.store()


def left_out(workspace):
    return workspace.value("SELECT left_out FROM shadow_steps ORDER BY started_at DESC LIMIT 1")


def test_a_responses_request_is_sent_again_as_the_client_sent_it(recording, models, mirror):
    history = [
        user("hi"),
        {"role": "assistant", "content": "Looking.", "phase": "commentary"},
        {"role": "assistant", "content": "Noon.", "phase": "final_answer"},
        user("and now?"),
    ]
    settings = {"truncation": "auto", "reasoning": {"effort": "low", "context": "all_turns"}}
    record(recording, models.openai().responses.create, input=history, tools=[TOOL], **settings)
    [sent] = models.requests

    assert mirror(model="m") == [sent | {"store": False}]
    assert left_out(recording.workspace) == []

    mirror('api = "chat"')
    assert left_out(recording.workspace) == ["phase", "reasoning.context", "truncation"]
    reasons = read_gate(recording.workspace.warehouse, "support", "mini").reasons
    assert (
        "mini was asked without what could not be sent to it: phase (1 step), "
        "reasoning.context (1 step) and truncation (1 step)."
    ) in reasons
    assert "truncation (1 step)" in output_of("report", *recording.workspace.options)

    mirror('api = "chat"\ndrop_parameters = ["phase", "reasoning"]')
    assert left_out(recording.workspace) == ["truncation"]


class Answer(pydantic.BaseModel):
    text: str
    note: str | None = None


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_class_is_asked_for_with_the_strict_schema_that_the_client_made(
    recording, models, mirror, api
):
    models.answer = lambda body: says('{"text": "hi", "note": null}')
    client = models.openai()
    if api == "chat":
        record(
            recording, client.chat.completions.parse, messages=[user("hi")], response_format=Answer
        )
    else:
        record(recording, client.responses.parse, input="hi", text_format=Answer)
    [sent] = models.requests

    [request] = mirror()

    field = "response_format" if api == "chat" else "text"
    assert request[field] == sent[field] and '"strict": true' in json.dumps(request[field])


def test_a_servers_own_fields_are_sent_unless_refused_and_unknown_ones_are_only_named(
    recording, models, mirror
):
    known = {"top_k": 20, "chat_template_kwargs": {"enable_thinking": False}}
    extra = known | {"session_secret": "hunter2"}
    chat = models.openai().chat.completions.create
    record(recording, chat, 2, messages=[user("hi")], user="ann", extra_body=extra)

    request, _ = mirror()
    assert request == {"model": "mini", "messages": [user("hi")], "store": False, **known}
    assert left_out(recording.workspace) == ["session_secret"]

    strict = refusal("property 'top_k' is unsupported")
    models.answer = lambda body: strict if "top_k" in body else says("hello")
    assert ["top_k" in request for request in mirror(model="strict")] == [True, False, False]
    assert left_out(recording.workspace) == ["session_secret", "top_k"]


def test_an_endpoint_without_the_references_api_is_asked_through_chat(recording, models, mirror):
    record(recording, models.openai().responses.create, 2, input="hi")
    models.answer = lambda body: refusal("Not Found", 404) if "input" in body else says("hello")

    mirror()
    assert models.paths == ["/v1/responses", "/v1/chat/completions", "/v1/chat/completions"]

    mirror('api = "responses"')
    assert models.paths == ["/v1/responses"] * 2


def test_a_model_that_refuses_tools_on_chat_is_asked_through_responses(recording, models, mirror):
    chat = models.openai().chat.completions.create
    record(recording, chat, 2, messages=[user("hi")], tools=[schema("now")])
    moved = refusal("Function tools are not supported here. Please use /v1/responses instead.")
    models.answer = lambda body: moved if "messages" in body else says("hello")

    assert mirror()[-1]["tools"][0]["strict"] is False
    assert models.paths == ["/v1/chat/completions", "/v1/responses", "/v1/responses"]
    assert "needs Responses" in left_out(recording.workspace)[0]


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("gpt-5.4-mini", ["max_completion_tokens"] * 2),
        ("my-deployment", ["max_tokens", "max_completion_tokens", "max_completion_tokens"]),
    ],
)
def test_the_limit_gets_the_name_that_the_model_takes(recording, models, mirror, model, names):
    record(
        recording, models.openai().chat.completions.create, 2, messages=[user("hi")], max_tokens=9
    )
    old_name = refusal("Unsupported parameter: 'max_tokens' is not supported with this model.")
    models.answer = lambda body: old_name if "max_tokens" in body else says("hello")

    sent = [name for request in mirror(model=model) for name in request if request[name] == 9]

    assert sent == names


def test_headers_and_a_query_reach_the_endpoint_and_are_not_stored(
    workspace, models, mirror, monkeypatch
):
    monkeypatch.setenv("KEY", "hunter2")
    workspace.add_transcripts(transcript(messages=[user("hi"), says("hello")]))
    models.answer = lambda body: refusal("hunter2 may not ask this")

    mirror(
        'headers = { Api-Key = "${KEY}" }\nquery = { note = "a&b=c" }',
        url=f"{models.root}/deployments/x/?api-version=2024-10-21",
    )

    address = urlsplit(models.paths[0])
    assert address.path == "/deployments/x/chat/completions"
    assert parse_qsl(address.query) == [("api-version", "2024-10-21"), ("note", "a&b=c")]
    assert (models.headers[0]["api-key"], models.headers[0]["authorization"]) == ("hunter2", None)
    assert workspace.value("SELECT reason FROM shadow_steps") == "HTTP 400: [key] may not ask this"


def test_a_new_credential_starts_no_new_test_but_another_route_does():
    def definition(**keys):
        return Candidate(model="m", **keys).definition

    assert definition() == definition(api="chat") == definition(headers={"api-key": "new"})
    assert definition() != definition(headers={"x-route": "b"})


@pytest.mark.parametrize(
    ("model", "variable", "header", "elsewhere"),
    [
        ("claude-sonnet-5", "ANTHROPIC_API_KEY", "x-api-key", "ANTHROPIC_BASE_URL"),
        ("gemini-3-flash", "GEMINI_API_KEY", "x-goog-api-key", "GOOGLE_GEMINI_BASE_URL"),
    ],
)
def test_a_providers_key_goes_to_that_provider_alone(
    monkeypatch, model, variable, header, elsewhere
):
    for name in ("GOOGLE_API_KEY", elsewhere):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "secret")
    candidate = Candidate(model=model)
    [api] = apis_to_try(candidate.base_url, "responses", model)

    assert credential_headers(candidate, api) == {header: "secret"}
    assert credential_headers(Candidate(model=model, base_url="https://gateway.example"), api) == {}
    monkeypatch.setenv(elsewhere, "https://gateway.example")
    with pytest.raises(InputError, match=elsewhere):
        credential_headers(candidate, api)


def test_the_references_own_model_gets_no_credit_for_what_the_live_agent_cached(workspace, models):
    def answer(cached):
        usage = {"prompt_tokens": 1000, "completion_tokens": 0}
        return says("hello", usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}})

    workspace.add_transcripts(transcript(model="m", messages=[user("hi"), answer(500)]))
    workspace.configure(
        f'{NO_DEFAULTS}[prices."*"]\ninput = 10\noutput = 0\ncache_read = 1\n[agents.support.candidates]\n'
        + "\n".join(f'{name} = {{ model = "{name}", base_url = "{models.url}" }}' for name in "mn")
    )
    models.answer = lambda body: answer(1000)
    for name in "mn":
        backfill(workspace.warehouse, "support", name)

    costs = workspace.rows("SELECT cost_usd FROM runs WHERE source = 'shadow' ORDER BY version")
    assert costs == [(pytest.approx(0.0055),), (pytest.approx(0.001),)]


def counting(tokens_per_word, window, cuts_messages=False):
    """Answer as a server that counts by words, and keeps what fits its window."""

    def answer(body):
        sizes = [
            len(str(message["content"]).split()) * tokens_per_word for message in body["messages"]
        ]
        while cuts_messages and sum(sizes) > window:
            del sizes[1]
        usage = {"prompt_tokens": int(min(sum(sizes), window)), "completion_tokens": 1}
        return says("hello") | {"usage": usage}

    return answer


@pytest.fixture
def growing_chat(workspace):
    """Six steps, whose prompts have 1,500 words and then 1,000 more each."""
    turn = [user("abc " * 1000), says("hello")]
    workspace.add_transcripts(
        transcript(messages=[{"role": "system", "content": "abc " * 500}, *turn * 6])
    )


@pytest.mark.parametrize("cuts_messages", [False, True])
def test_a_prompt_that_the_endpoint_cut_is_not_held_against_the_model(
    workspace, models, mirror, growing_chat, cuts_messages
):
    def results():
        return workspace.rows("SELECT result, reason FROM shadow_steps ORDER BY step")

    models.answer = counting(1, 4096, cuts_messages)
    mirror()
    assert results() == [("answered", None)] * 3 + [("skipped", TRUNCATED)] * 3

    models.answer = counting(1, 32_768)
    assert len(mirror(retry_failed=True)) == 3
    assert results() == [("answered", None)] * 6


def test_a_thrifty_tokenizer_is_not_taken_for_a_cut(workspace, models, mirror, growing_chat):
    models.answer = counting(0.6, 32_768)

    assert len(mirror()) == 7
    assert workspace.rows("SELECT DISTINCT result FROM shadow_steps") == [("answered",)]


def test_doctor_tries_each_endpoint_as_shadowing_would_and_names_the_fix(recording, models):
    chat = models.openai().chat.completions.create
    record(recording, chat, messages=[user("private")], tools=[schema("now")], temperature=0)
    tables = {"good": "", "cold": "", "typo": "", "keyless": ', api_key_env = "NO_SUCH_KEY"'}
    recording.workspace.configure(
        "\n".join(
            f'agents.support.candidates.{name} = {{ model = "{name}", base_url = "{models.url}"{more} }}'
            for name, more in tables.items()
        )
    )
    errors = {
        "cold": refusal("Unsupported parameter: 'temperature'."),
        "typo": refusal("The model does not exist", 404),
    }
    models.answer = lambda body: errors.get(body["model"], says("OK"))
    models.requests.clear()

    lines = output_of("doctor", "--endpoints", *recording.workspace.options, status=1).splitlines()

    assert lines[0].startswith("support: good answered in ") and "(good, chat API" in lines[0]
    assert 'add "temperature" to drop_parameters' in lines[1]
    assert lines[2:6] == [
        "support: typo failed: HTTP 404: The model does not exist",
        "    fix: check model, base_url and api",
        "support: keyless failed: the environment variable NO_SUCH_KEY is not set",
        "    fix: set it, or name another in api_key_env",
    ]
    assert lines[6].startswith("support: the default control of good answered")
    assert len(models.requests) == 4 and "private" not in str(models.requests)


@pytest.mark.parametrize(
    ("model", "control"), [("gpt-5.4", "true"), ("gemini-2.5-pro", '{ api = "gemini" }')]
)
def test_doctor_names_the_control_that_has_the_references_model(workspace, models, model, control):
    workspace.add_transcripts(transcript(model=model, messages=[user("x"), says("y")]))
    workspace.configure(
        f'agents.support.candidates.m = {{ model = "m", base_url = "{models.url}" }}'
    )
    missing = refusal("The provided model identifier is invalid.")
    models.answer = lambda body: says("OK") if body["model"] == "m" else missing

    output = output_of("doctor", "--endpoints", *workspace.options, status=1)

    assert f"set control = {control} to ask" in output


@given(
    st.lists(
        st.lists(st.sampled_from([None, "a.b", "x" * 41, "abcdefghi"]), max_size=3), max_size=3
    ),
    st.sampled_from(["gpt-5", "claude-5", "mistral", "qwen"]),
)
def test_every_result_names_its_call_whatever_ids_were_recorded(steps, model):
    messages = []
    for ids in steps:
        messages.append(Message("assistant", tuple(ToolRequest(one, "now", "{}") for one in ids)))
        messages.append(Message("tool", tuple(ToolResult(one, "noon") for one in ids)))

    sent = list(with_call_ids(messages, model))

    called = [request.id for message in sent for request in message.requests]
    assert called == [result.id for message in sent for result in message.results]
    made_up = [new for old, new in zip(chain(*steps), called, strict=True) if old is None]
    assert all(called) and len(set(made_up)) == len(made_up)


@pytest.mark.parametrize(
    "body",
    ["{}", "404", "<UnknownOperationException/>", {"error": "not_found"}, "Unknown endpoint"],
)
def test_a_404_in_any_servers_words_is_about_the_path(body):
    assert is_missing_route(body)
