"""Masking from end to end: in the SDK, in the collector, on import and in shadow."""

import json

import httpx
import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.storage.fact_reader import FactReader
from tests.support.chats import calls, result, says, schema, usage, user
from tests.support.loops import loop, scripted
from tests.support.processes import Serve, shadowloop
from tests.support.workspace import NO_DEFAULTS

CARD, KEY, EMAIL = "4111111111111111", "sk-" + "Ab3dEf6hIj9lMn2pQr5tUv8x", "mia@example.com"


def stored(workspace):
    reader = FactReader(workspace.store)
    facts = [fact for _, facts in reader.new_files({}, reader.watermarks()) for fact in facts]
    assert facts
    return b"".join(fact.body + fact.envelope + fact.group.encode() for fact in facts).decode(
        "latin-1"
    )


def test_the_sdk_masks_every_span_that_it_exports_and_the_agent_sees_the_real_values(recording):
    seen = []

    @sl.tool
    def charge(card):
        seen.append(card)
        tracer = recording.provider.get_tracer("other")
        with tracer.start_as_current_span(f"POST /pay?key={KEY}") as span:
            span.set_attribute("http.request.header.authorization", ["HIDDEN"])
            span.set_attributes({"app.card": int(card), "app.cvv": 987654321})
            span.add_link(span.get_span_context(), {"card": card})
            raise ValueError(f"{card} was declined with {KEY}")

    chat = scripted(calls(("charge", {"card": CARD})))
    with pytest.raises(ValueError, match=CARD):
        sl.agent(loop)(chat, {"charge": charge}, message=f"My card is {CARD}.")

    exported = "".join(span.to_json() for span in recording.spans())
    assert seen == [CARD]
    assert not [value for value in (CARD, KEY, "HIDDEN", "987654321") if value in exported]
    assert recording.rows("SELECT arguments, result FROM tool_calls") == [
        ('{"card": "[masked:card]"}', "ValueError: [masked:card] was declined with [masked:secret]")
    ]


def test_another_back_end_on_the_same_provider_gets_our_spans_masked(recording):
    other = InMemorySpanExporter()
    recording.provider.add_span_processor(SimpleSpanProcessor(other))
    chat = scripted(calls(("charge", {"card": CARD})), says(f"Charged {CARD}."))

    sl.agent(loop)(chat, {"charge": sl.tool(lambda card: card, name="charge")}, message=CARD)

    exported = "".join(span.to_json() for span in other.get_finished_spans())
    assert "[masked:card]" in exported
    assert CARD not in exported


def test_without_its_key_the_sdk_still_masks_and_says_so(recording, caplog):
    recording.configure(privacy=sl.Privacy(emails=True))
    sl.agent(loop)(scripted(says("ok")), {}, message=f"I am {EMAIL}")

    assert "I am someone@masked.invalid" in recording.spans("chat")[0].to_json()
    assert "SHADOWLOOP_MASK_KEY is not set" in caplog.text


def test_the_collector_masks_other_peoples_spans_and_logs(workspace, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "key")
    workspace.configure("[privacy]\nemails = true")
    tool = {"type": "mcp", "server_url": "https://mcp.example", "headers": {"X-Shop": "HIDDEN"}}
    values = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": EMAIL,
        "gen_ai.tool.definitions": json.dumps([tool]),
        "gen_ai.input.messages": json.dumps(
            [{"role": "user", "parts": [{"type": "text", "content": f"pay with\n{CARD}"}]}]
        ),
    }
    attributes = [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]
    ids = {"traceId": "ab" * 16, "spanId": "cd" * 8}
    resource = {"attributes": [{"key": "process.command_line", "value": {"stringValue": KEY}}]}
    span = {**ids, "name": "chat", "attributes": attributes, "status": {"message": KEY}}
    body = {"kvlistValue": {"values": [{"key": "content", "value": {"stringValue": CARD}}]}}
    record = {**ids, "eventName": "gen_ai.user.message", "body": body}

    with Serve(workspace.store.root, "--config", workspace.config_file) as serve:
        traces = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]}
        logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}
        number = [{"key": "app.card", "value": {"intValue": CARD}}]
        other = {**ids, "spanId": "ef" * 8, "name": "pay", "attributes": number}
        traces["resourceSpans"].append({"scopeSpans": [{"spans": [other]}]})
        httpx.post(f"{serve.url}/v1/traces", json=traces).raise_for_status()
        httpx.post(f"{serve.url}/v1/logs", json=logs).raise_for_status()

    facts = stored(workspace)
    assert facts.count("[masked:card:") == 3
    assert not [value for value in (CARD, KEY, EMAIL, "HIDDEN") if value in facts]
    assert workspace.value("SELECT conversation_id FROM runs").endswith("@masked.invalid")


def lookup(email, **fields):
    messages = [
        user(f"I am {email}, at 90210"),
        calls(("find_user", {"email": email}), usage=usage(12345)),
        result("found"),
    ]
    return {"agent": "support", "tools": [schema("find_user")], "messages": messages, **fields}


def test_pseudonyms_keep_runs_comparable_and_leave_usage_alone(workspace, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "key")
    workspace.configure("[privacy]\nemails = true\npatterns = { zip = '\\b\\d{5}\\b' }")
    workspace.add_transcripts(
        lookup(EMAIL, case="1", version="v1"),
        lookup(EMAIL, case="1", version="same"),
        lookup("max@example.com", case="1", version="wrong"),
    )

    assert not [value for value in ("example.com", "90210") if value in stored(workspace)]
    assert workspace.rows("SELECT candidate, kind FROM comparisons ORDER BY 1") == [
        ("same", "same"),
        ("wrong", "arguments"),
    ]
    assert workspace.rows("SELECT DISTINCT input_tokens FROM runs") == [(12345,)]


def test_a_shadowed_step_says_that_its_context_was_masked(workspace, models):
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    login = calls(("log_in", {"password": "correct horse"}))
    workspace.add_transcripts(
        {
            "agent": "support",
            "tools": [schema("log_in")],
            "messages": [user("Use: correct horse"), login, result("ok"), says("Done.")],
        }
    )
    models.answer = lambda body: login if len(body["messages"]) == 1 else says("Done.")

    backfill(workspace.warehouse, "support", "mini")

    assert workspace.rows("SELECT masked FROM shadow_steps ORDER BY step") == [(False,), (True,)]
    assert workspace.rows("SELECT DISTINCT kind FROM comparisons") == [("same",)]
    assert workspace.report()["notes"] == [
        "in 1 step of support, mini saw masks where the reference saw the values"
    ]


def test_the_collector_refuses_to_start_without_the_key_for_its_pseudonyms(workspace):
    workspace.configure("[privacy]\nphones = true")
    assert "set SHADOWLOOP_MASK_KEY" in shadowloop("serve", *workspace.options, status=2).stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("email = true", 'did you mean "emails"'),
        ("patterns = { id = '(' }", 'the pattern "id": not a valid'),
        ("patterns = { id = 'x*' }", "matches empty text"),
    ],
)
def test_a_wrong_setting_is_named(workspace, setting, message):
    with pytest.raises(InputError, match=message):
        workspace.configure(f"[privacy]\n{setting}")
