"""A credential goes only to the place that it was given for."""

import asyncio
import base64
import json
import logging

import pytest

from shadowloop.records.errors import InputError
from shadowloop.records.messages import Prompt
from shadowloop.sandbox.entry import entry_environment
from shadowloop.sandbox.workers import check_entry
from shadowloop.server.candidates.credentials import credential_headers
from shadowloop.server.candidates.endpoint import ModelEndpoint
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.config.candidates import Candidate, EndpointSettings
from shadowloop.server.config.root import parse_config
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import says, transcript, user
from tests.support.model_server import ModelServer, Raw

VARIABLES = ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET")


@pytest.fixture(autouse=True)
def gateway(monkeypatch, tmp_path):
    """The environment is set up for this server, and everything in it says "secret"."""
    for name in VARIABLES:
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    custom = "X-Gateway: secret-header\nAuthorization: Bearer secret-token\nUser-Agent: secret"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom)
    monkeypatch.setenv("OWN_KEY", "own-key")
    (tmp_path / ".netrc").write_text("default login secret password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/")
        yield server


def send(url, **keys):
    async def run():
        endpoint = ModelEndpoint(EndpointSettings(model="m", base_url=url, **keys))
        attempt, _ = await endpoint.send(ModelQuestion(Prompt(()), "m").probe())
        await endpoint.close()
        return attempt

    return asyncio.run(run())


@pytest.mark.parametrize(("variable", "key"), [("OWN_KEY", "own-key"), (None, "none")])
def test_a_third_party_gets_its_own_key_and_nothing_of_the_gateways(models, variable, key):
    assert send(models.url, api_key_env=variable).error is None

    [headers] = models.headers
    assert headers.get_all("authorization") == [f"Bearer {key}"]
    assert "secret" not in str(headers)


@pytest.mark.parametrize(("variable", "key"), [("OWN_KEY", "own-key"), (None, "secret-token")])
def test_the_gateway_gets_the_headers_that_were_set_for_it(gateway, variable, key):
    send(gateway.url, api_key_env=variable)

    [headers] = gateway.headers
    assert headers.get_all("authorization") == [f"Bearer {key}"]
    assert (headers["x-gateway"], headers["openai-project"]) == (
        "secret-header",
        "secret-PROJECT_ID",
    )


def test_another_route_of_the_gateways_host_is_another_endpoint(gateway):
    send(f"{gateway.root}/other/v1")

    assert "secret" not in str(gateway.headers[0])


def test_openai_gets_the_custom_headers_only_without_a_gateway(monkeypatch):
    keys = EndpointSettings(model="m", api_key_env="OWN_KEY")
    assert "x-gateway" not in credential_headers(keys)

    monkeypatch.delenv("OPENAI_BASE_URL")
    assert credential_headers(keys)["x-gateway"] == "secret-header"


def test_a_redirect_is_followed_within_the_host_and_not_beyond(gateway, models):
    def moved(root):
        return Raw(307, b"", {"location": f"{root}/v2/chat/completions"})

    gateway.answer_in_turn(moved(gateway.root), says("here"), moved(models.root))

    assert send(gateway.url).reply.message.text == "here"
    assert "redirects to another address" in send(gateway.url).error
    assert models.requests == []


def test_an_error_or_a_log_does_not_quote_a_credential(gateway, caplog):
    caplog.set_level(logging.INFO)
    quoted = {"error": {"message": "not secret-header, nor hunter2"}}
    gateway.answer = lambda body: Raw(401, json.dumps(quoted).encode())

    attempt = send(gateway.url.replace("//", "//bob:hunter2@"))

    assert attempt.error == "HTTP 401: not [key], nor [key]"
    assert base64.b64decode(gateway.headers[0]["authorization"].split()[1]) == b"bob:hunter2"
    assert "hunter2" not in caplog.text


def test_a_candidates_key_goes_to_no_control_or_judge_elsewhere(workspace, models):
    workspace.add_transcripts(
        transcript(model="m", messages=[user("x"), says("It is on its way.")])
    )
    models.answer = lambda body: says("We sent the parcel off.")
    with ModelServer() as other:
        workspace.configure(
            f'[agents.support]\ncontrol = {{ base_url = "{other.url}" }}\n'
            f'judge = {{ model = "judge", base_url = "{other.url}" }}\n'
            f'candidates.mini = {{ model = "m", base_url = "{models.url}", api_key_env = "OWN_KEY" }}'
        )
        backfill(workspace.warehouse, "support", "mini")

    assert {request["model"] for request in other.requests} == {"m", "judge"}
    assert {headers["authorization"] for headers in other.headers} == {"Bearer none"}
    assert {headers["authorization"] for headers in models.headers} == {"Bearer own-key"}


@pytest.mark.parametrize(
    ("host", "passed"),
    [
        ("generativelanguage.googleapis.com:443", {"GEMINI_API_KEY"}),
        ("bedrock-runtime.eu-west-1.amazonaws.com:443", {"AWS_BEARER_TOKEN_BEDROCK"}),
        ("bedrock-runtime.example.com:443", set()),
    ],
)
def test_an_entry_gets_the_key_of_a_provider_that_it_may_reach(monkeypatch, host, passed):
    keys = {"GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "AWS_SECRET_ACCESS_KEY"}
    for name in keys:
        monkeypatch.setenv(name, "key")

    assert keys & entry_environment(Candidate(entry="a:b", allow=[host])).keys() == passed


def test_an_entry_that_may_reach_openai_is_not_handed_the_gateways_key():
    entry = Candidate(entry="agent:entry", allow=["api.openai.com:443"], unconfined=True)

    with pytest.raises(InputError, match="OPENAI_API_KEY is not passed on"):
        check_entry(entry)


@pytest.mark.parametrize(
    "table",
    [
        {"base_url": "htps://bob:hunter2@models.example/v1"},
        {"base_url": "models.example/v1?api-key=hunter2"},
        {"api_key_env": "sk-proj-hunter2"},
    ],
)
def test_a_mistake_in_the_configuration_is_told_without_its_credential(table):
    with pytest.raises(InputError, match=next(iter(table))) as raised:
        config = parse_config({"agents": {"a": {"candidates": {"c": {"model": "m", **table}}}}})
        credential_headers(config.agent("a").candidates["c"])

    assert "hunter2" not in str(raised.value)


def test_certificates_are_loaded_before_any_call_is_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(InputError, match="check SSL_CERT_FILE"):
        ModelEndpoint(Candidate(model="m", base_url="https://127.0.0.1:1"))
