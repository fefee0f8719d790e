"""The one pod's rendered command, environment and configuration, as a real process."""

import json
import re
import socket

import httpx
import pytest

from tests.support import otlp
from tests.support.chart import Rendered
from tests.support.chats import transcript
from tests.support.pods import Pod, bearer, generated_secrets
from tests.support.processes import eventually
from tests.support.shadowed import WRITE
from tests.support.workspace import Workspace


def test_with_no_values_it_takes_a_run_and_shows_it_at_its_services_names(tmp_path):
    rendered = Rendered()
    secrets = generated_secrets(rendered)
    tokens = secrets["shadowloop-tokens"]
    run = otlp.request(otlp.span(1, None, 0, 2, otlp.agent("billing")))

    def ask(path, key, host="shadowloop.agents.svc:4318", **body):
        headers = {"Host": host, **bearer(tokens[key])}
        return pod.client.request("POST" if body else "GET", path, headers=headers, **body)

    with Pod(rendered, "all", tmp_path, secrets) as pod:
        pod.wait_until_ready()
        socket.create_connection(("127.0.0.1", pod.ports["grpc"])).close()

        assert ask("/v1/traces", "send", "shadowloop-ingest:4318", json=run).status_code == 200
        eventually(lambda: "billing" in ask("/api/v1/runs", "read").raise_for_status().text)
        assert ask("/api/v1/runs", "gate").status_code == 403
        assert ask("/api/v1/runs", "read", "elsewhere.example").status_code == 400
    assert list((tmp_path / "all/data/store").rglob("*.parquet"))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's pod, on a store in which `mini` has earned a promotion and `bad` a rejection."""
    folder = tmp_path_factory.mktemp("pod")
    rendered = Rendered("one-pod", values={"tokens": {"rotating": ["read"]}})
    secrets = {**generated_secrets(rendered), "openai": {"api-key": "sk-unused"}}
    secrets["shadowloop-tokens"]["old-read"] = "the-former-read-token"
    pod = Pod(rendered, "all", folder, secrets, {"https://api.openai.com": "http://127.0.0.1:1"})
    Workspace(folder / "all/data").add_transcripts(
        *(transcript(WRITE, case=n, version=name) for name in ("v1", "mini") for n in range(300)),
        *(transcript(case=n, version="bad+1") for n in range(30)),
    )
    with pod:
        pod.wait_until_ready()
        yield rendered, pod, secrets


def post(pod, url, **request):
    """The service's name stays in the Host header, and a password in the URL is sent as Go does."""
    url = httpx.URL(url)
    headers = {"Host": url.netloc.decode(), **request.pop("headers", {})}
    here = url.copy_with(host="127.0.0.1", port=pod.ports["http"])
    return pod.client.post(here, headers=headers, **request)


@pytest.mark.parametrize(
    ("candidate", "met"),
    [("mini", ["successCondition"]), ("bad+1", ["failureCondition"]), ("absent", [])],
)
def test_argo_s_measurement_meets_the_condition_of_the_verdict(example, candidate, met):
    rendered, pod, secrets = example
    template = rendered.one("AnalysisTemplate")["spec"]
    arguments = {"agent": "support", "candidate": candidate}
    for argument in template["args"]:
        arguments.setdefault(argument["name"], argument.get("value"))
        if key := argument.get("valueFrom", {}).get("secretKeyRef"):
            arguments[argument["name"]] = secrets[key["name"]][key["key"]]
    text = json.dumps(template["metrics"])
    [metric] = json.loads(re.sub(r"{{ args\.(\w+) }}", lambda found: arguments[found[1]], text))
    web = metric["provider"]["web"]
    headers = {header["key"]: header["value"] for header in web["headers"]}

    answer = post(pod, web["url"], headers=headers, json=web["jsonBody"])

    assert (web["method"], answer.status_code) == ("POST", 200)
    result = answer.json()[re.fullmatch(r"{\$\.(\w+)}", web["jsonPath"])[1]]
    assert [name for name, value in metric.items() if value == f'result == "{result}"'] == met
    assert metric["inconclusiveLimit"] == metric["count"] - 1


@pytest.mark.parametrize(
    ("other", "statuses"),
    [
        ({}, {"confirm-rollout": 200, "confirm-promotion": 412, "rollback": 412}),
        (
            {"candidate": "bad+1"},
            {"confirm-rollout": 412, "confirm-promotion": 412, "rollback": 200},
        ),
        (
            {"candidate": "absent"},
            {"confirm-rollout": 412, "confirm-promotion": 412, "rollback": 412},
        ),
    ],
    ids=["promote", "reject", "hold"],
)
def test_each_of_flagger_s_hooks_succeeds_on_its_own_verdict(example, other, statuses):
    rendered, pod, _ = example
    canary = {"name": "support", "namespace": "agents", "phase": "Waiting"}

    answers = {
        hook["type"]: post(pod, hook["url"], json={**canary, "metadata": hook["metadata"] | other})
        for hook in rendered.one("Canary")["spec"]["analysis"]["webhooks"]
    }

    assert {kind: answer.status_code for kind, answer in answers.items()} == statuses


def test_the_service_monitor_s_token_opens_the_metrics(example):
    assert "shadowloop_assembly_lag_seconds" in example[1].scrape()


def test_the_ingress_s_host_is_served_to_the_new_token_and_to_the_former_one(example):
    rendered, pod, secrets = example
    [rule] = rendered.one("Ingress")["spec"]["rules"]

    for key in "read", "old-read":
        headers = {"Host": rule["host"], **bearer(secrets["shadowloop-tokens"][key])}
        assert pod.client.get("/api/v1/runs", headers=headers).status_code == 200
