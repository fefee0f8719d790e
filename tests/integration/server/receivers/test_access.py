import os
import re
import shutil
import socket
import ssl
import subprocess
from types import SimpleNamespace

import grpc
import httpx
import pytest
from google.rpc import code_pb2, status_pb2
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from playwright.sync_api import sync_playwright

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.access.policy import access_for, checked_tls
from shadowloop.server.app.serve import run_server
from shadowloop.server.app.sessions import SESSION_S, Sessions
from tests.conftest import skip_without
from tests.support import otlp
from tests.support.processes import Serve, shadowloop
from tests.support.recording import stop_exporting
from tests.support.workspace import Workspace

SEND, OLD_SEND, READ, GATE = (f"{name}-0123456789abcdef" for name in ("s", "old", "r", "g"))
TOKENS = {
    "SHADOWLOOP_SEND_TOKENS": f"{SEND}, {OLD_SEND}",
    "SHADOWLOOP_READ_TOKENS": READ,
    "SHADOWLOOP_GATE_TOKENS": GATE,
}
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
VERDICT = "/gate?agent=support&candidate=mini"
DECISION = {"agent": "support", "case": "17", "tool": "refund"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def grpc_address(server):
    return "127.0.0.1:" + re.search(r"gRPC on port (\d+)", server.log)[1]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("guarded"))
    options = ["--grpc-port", 0, "--allow-host", "loop.example", "--allow-host", "*.svc"]
    with Serve(workspace.store.root, *options, env=os.environ | TOKENS) as server:
        yield SimpleNamespace(server=server, url=server.url, workspace=workspace)
    assert "0123456789abcdef" not in server.log


@pytest.fixture
def client(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.mark.parametrize(
    ("method", "path", "body", "statuses"),
    [
        ("POST", "/v1/traces", {}, [401, 401, 200, 200, 403, 403]),
        ("POST", "/v1/logs", {}, [401, 401, 200, 200, 403, 403]),
        ("POST", "/v1/decisions", DECISION, [401, 401, 200, 200, 403, 403]),
        ("POST", "/api/v1/feedback", [], [401, 401, 200, 200, 403, 403]),
        ("GET", "/", None, [401, 401, 403, 403, 200, 403]),
        ("GET", "/metrics", None, [401, 401, 403, 403, 200, 403]),
        ("GET", "/api/openapi.json", None, [401, 401, 403, 403, 200, 403]),
        ("GET", "/no-such-page", None, [401, 401, 403, 403, 404, 403]),
        ("GET", VERDICT, None, [401, 401, 403, 403, 200, 200]),
        ("GET", "/healthz", None, [200] * 6),
    ],
)
def test_each_token_opens_only_what_it_is_for(client, method, path, body, statuses):
    offered = (None, READ[:-1], SEND, OLD_SEND, READ, GATE)
    answers = [
        client.request(method, path, json=body, headers=bearer(headers)) for headers in offered
    ]

    assert [answer.status_code for answer in answers] == statuses


def test_an_exporter_is_refused_in_its_own_format_and_nothing_is_stored(guarded, client):
    spans = otlp.request(otlp.span(1, None, 0, 1, otlp.agent("stranger")))
    as_json = client.post("/v1/traces", json=spans)
    as_protobuf = client.post("/v1/traces", headers={"content-type": "application/x-protobuf"})

    status = status_pb2.Status.FromString(as_protobuf.content)
    assert (status.code, as_json.json()["code"]) == (code_pb2.UNAUTHENTICATED,) * 2
    assert "OTEL_EXPORTER_OTLP_HEADERS" in status.message
    assert as_json.headers["www-authenticate"].startswith("Bearer")
    assert guarded.server.log.count("SHADOWLOOP_SEND_TOKENS") == 1
    assert guarded.workspace.rows("FROM runs WHERE agent = 'stranger'") == []


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_the_standard_variable_carries_the_token(guarded, monkeypatch, transport):
    def send(case, timeout_s=60):
        address = grpc_address(guarded.server)
        exporter = OTLPSpanExporter(address, insecure=True) if transport == "grpc" else None
        provider = TracerProvider(shutdown_on_exit=False)
        sl.configure(endpoint=guarded.url, exporter=exporter, tracer_provider=provider)
        sl.agent(lambda: sl.annotate(case=case), name=transport)()
        sl.decision(agent=transport, case=case, tool="refund")
        return sl.flush(timeout_s)

    assert not send("without", 0.5)
    stop_exporting()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization=Bearer%20{SEND}")
    assert send("with")

    stored = f"SELECT case_id, source FROM runs WHERE agent = '{transport}' ORDER BY ALL"
    assert guarded.workspace.rows(stored) == [("with", "human"), ("with", "live")]


def test_grpc_refuses_a_token_for_reading(guarded):
    with (
        grpc.insecure_channel(grpc_address(guarded.server)) as channel,
        pytest.raises(grpc.RpcError) as refusal,
    ):
        channel.unary_unary(EXPORT)(b"", metadata=[("authorization", f"Bearer {READ}")])

    assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED


def test_flagger_gives_its_token_as_the_password_in_its_url(guarded):
    url = guarded.url.replace("://", f"://flagger:{GATE}@") + "/gate/promote"
    hook = {"metadata": {"agent": "support", "candidate": "mini"}}

    answer = httpx.post(url, json=hook, headers={"Host": "loop.shop.svc:4318"}, trust_env=False)

    assert (answer.status_code, answer.json()["verdict"]) == (412, "hold")


@pytest.mark.parametrize("header", [b"Bearer", b"Basic !", b"Basic /w==", b"Bearer \xe9", b"x"])
def test_garbled_credentials_are_no_credentials(client, header):
    port = client.base_url.port
    headers = {b"Authorization": header, b"Cookie": b"shadowloop_session_%d=\xe9.\xe9" % port}

    assert client.get("/", headers=headers).status_code == 401


def test_only_the_servers_own_names_are_answered(client):
    own = ["localhost:80", "LOOP.example.", "a.b.svc", "10.1.2.3:4318", "[::1]:4318"]
    foreign = ["other.example", "loop.example.org", "127.0.0.1.example", "svc", "a@localhost"]

    answers = {
        name: client.get(VERDICT, headers={"Host": name, **bearer(READ)}) for name in own + foreign
    }

    assert [name for name, answer in answers.items() if answer.status_code == 200] == own
    assert "--allow-host other.example" in answers["other.example"].json()["error"]
    assert client.get("/healthz", headers={"Host": "other.example"}).status_code == 200


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {}, 200),
        ("POST", {"Sec-Fetch-Site": "same-origin"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 403),
        ("POST", {"Sec-Fetch-Site": "cross-site"}, 403),
        ("POST", {"Origin": "http://localhost:1", "Host": "localhost:1"}, 200),
        ("POST", {"Origin": "http://localhost:2", "Host": "localhost:1"}, 403),
        ("POST", {"Origin": "https://loop.example"}, 200),
        ("POST", {"Origin": "http://neighbour.svc"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
def test_another_site_may_only_link_here(client, method, headers, status):
    assert client.request(method, VERDICT, headers=headers | bearer(READ)).status_code == status


def test_with_no_tokens_other_sites_are_still_refused(workspace):
    with run_server(workspace.warehouse, 0) as url, httpx.Client(base_url=url) as client:
        for headers, status in [
            ({"Origin": "https://a.example"}, 403),
            ({"Host": "a.example"}, 400),
        ]:
            assert (
                client.post("/v1/decisions", json=DECISION, headers=headers).status_code == status
            )
        assert client.post("/v1/traces", data={"a": "b"}).status_code == 415
        assert client.get("/").status_code == 200

    assert workspace.rows("FROM runs") == []


def test_the_name_in_alerts_links_is_the_servers_own(workspace):
    workspace.configure('[alerts]\nbase_url = "https://Loop.example:8443/"')
    with run_server(workspace.warehouse, 0) as url:
        assert httpx.get(url + VERDICT, headers={"Host": "loop.example:8443"}).status_code == 200


def test_a_person_follows_a_link_signs_in_and_arrives_there(guarded, chromium):
    link = f"{guarded.url}{VERDICT}&note=%22%3E%3Cb%3E"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        visited = []
        page.on("request", lambda request: visited.append(request.url))

        def follow_link():
            page.goto(f'data:text/html,<a href="{link.replace("%", "%25")}">alert</a>')
            page.click("a")
            page.wait_for_url(link)

        follow_link()
        for token in (SEND, READ):
            page.get_by_label("Token for reading").fill(token)
            with page.expect_navigation():
                page.get_by_role("button", name="Sign in").click()
            assert page.get_by_role("alert").count() == (token == SEND)
        assert page.url == link
        follow_link()
        assert '"verdict":"hold"' in page.content()
        [cookie] = page.context.cookies()
        assert cookie["httpOnly"]
        assert READ not in cookie["value"] + "".join(visited)
        assert page.request.post(f"{guarded.url}/v1/decisions", data=DECISION).status == 401

        for path in ("/sign-in", "/", "/nowhere", "/report"):
            page.goto(guarded.url + path)
            assert page.get_by_role("button", name="Sign out").count() == 1
        assert "Sign out" not in httpx.get(guarded.url, headers=bearer(READ), timeout=60).text
        with page.expect_navigation():
            page.get_by_role("button", name="Sign out").click()
        assert page.goto(link).status == 401


@pytest.mark.parametrize(
    "wanted", ["//a.example", "/\\a.example", "https://a.example", "/\t/a", ""]
)
def test_signing_in_leads_to_no_other_site(client, wanted):
    answer = client.post("/sign-in", data={"token": READ, "next": wanted})

    assert (answer.status_code, answer.headers["location"]) == (303, "/")


def test_signing_out_ends_every_copy_of_that_cookie_and_no_other(guarded, client):
    def sign_in():
        client.cookies.clear()
        client.post("/sign-in", data={"token": READ})
        [(name, value)] = client.cookies.items()
        return name, value

    def status(name, value):
        return httpx.get(guarded.url + VERDICT, cookies={name: value}, timeout=60).status_code

    colleague, copy = sign_in(), sign_in()
    client.post("/sign-in", data={"token": READ})
    assert status(*copy) == 200

    client.post("/sign-out")

    assert (status(*copy), status(*colleague)) == (401, 200)
    another_server = Sessions(guarded.workspace.store.backend, [READ])
    assert (another_server.is_open(copy[1]), another_server.is_open(colleague[1])) == (False, True)


def test_a_sign_out_that_cannot_be_stored_says_so_and_old_ones_are_deleted(workspace):
    folder = workspace.store.root / "signed-out"
    long_ago = Sessions(workspace.store.backend, [READ], lambda: 0)
    long_ago.end(long_ago.start(READ))
    [old] = folder.iterdir()
    access = access_for("127.0.0.1", [], None, TOKENS)
    with (
        run_server(workspace.warehouse, 0, access=access) as url,
        httpx.Client(base_url=url) as client,
    ):
        client.post("/sign-in", data={"token": READ})
        [cookie] = client.cookies.values()
        in_the_way = folder / f"{cookie.partition('.')[0]}.txt"
        in_the_way.mkdir()
        assert "Signing out failed" in client.post("/sign-out").text
        assert client.get(VERDICT).status_code == 503
        in_the_way.rmdir()

        assert client.post("/sign-out").status_code == 303

    assert not old.exists()


@given(now_s=st.integers(0, 2**33), other=st.text())
def test_a_session_ends_with_its_time_or_its_token_and_cannot_be_made_up(guarded, now_s, other):
    def sessions(tokens, later_s=0):
        return Sessions(guarded.workspace.store.backend, tokens, lambda: now_s + later_s)

    cookie = sessions([READ]).start(READ)

    assert sessions([GATE, READ], SESSION_S - 1).is_open(cookie)
    assert not sessions([READ], SESSION_S).is_open(cookie)
    assert not sessions([GATE]).is_open(cookie)
    for made_up in (other, f"{cookie.partition('.')[0]}.{other}", f"1{cookie}"):
        assert not sessions([READ]).is_open(made_up)


def test_an_address_that_others_can_reach_is_refused_before_anything_is_made(tmp_path):
    env = os.environ | {"SHADOWLOOP_SEND_TOKENS": SEND}

    said = shadowloop("serve", "--host", "0.0.0.0", "--port", 0, env=env, status=2).stderr

    assert "Set SHADOWLOOP_READ_TOKENS," in said
    assert list(tmp_path.iterdir()) == []


def test_tokens_come_from_files_too_and_open_any_address(tmp_path, caplog):
    (tmp_path / "read").write_text(f"{READ}\n{GATE}\n")
    environment = {"SHADOWLOOP_SEND_TOKENS": SEND, "SHADOWLOOP_READ_TOKENS_FILE": "read"}

    access = access_for("0.0.0.0", [], None, environment)

    assert (access.address, access.tokens.read) == ("0.0.0.0", [READ, GATE])
    assert access.url(80) == f"http://{socket.gethostname().lower()}:80"
    assert "in the clear" in caplog.text
    assert SEND not in repr(access)
    assert access_for("[::1]", [], None, {}).url(80) == "http://[::1]:80"


@pytest.mark.parametrize(
    ("environment", "names", "said"),
    [
        ({"SHADOWLOOP_READ_TOKENS": " "}, [], "holds no token"),
        ({"SHADOWLOOP_READ_TOKENS": f"{READ},short"}, [], "token 2 of SHADOWLOOP_READ_TOKENS"),
        ({"SHADOWLOOP_READ_TOKENS_FILE": READ}, [], "cannot read the file"),
        (TOKENS | {"SHADOWLOOP_READ_TOKENS": SEND}, [], "in both"),
        ({}, ["https://loop.example"], "no scheme or port"),
    ],
)
def test_a_bad_setting_is_explained_without_its_token(environment, names, said):
    with pytest.raises(InputError, match=said) as refusal:
        access_for("127.0.0.1", names, None, environment)

    assert "0123456789" not in str(refusal.value)


def test_both_ports_speak_tls_with_a_certificate(workspace, tmp_path):
    openssl = shutil.which("openssl") or skip_without("openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split()], check=True, capture_output=True)
    for certificate, key in [("cert", None), ("cert", "cert"), ("absent", "key")]:
        with pytest.raises(InputError, match="--tls-key"):
            checked_tls(tmp_path / certificate, key and tmp_path / key)

    options = ["--tls-cert", "cert", "--tls-key", "key", "--grpc-port", 0]
    with Serve(workspace.store.root, *options, env=os.environ | TOKENS) as server:
        trusting = ssl.create_default_context(cafile="cert")
        signed_in = httpx.post(f"{server.url}/sign-in", data={"token": READ}, verify=trusting)
        trusted = grpc.ssl_channel_credentials((tmp_path / "cert").read_bytes())
        with grpc.secure_channel(grpc_address(server), trusted) as channel:
            answer = channel.unary_unary(EXPORT)(
                b"", metadata=[("authorization", f"Bearer {SEND}")]
            )

    assert server.url.startswith("https://")
    assert "Secure" in signed_in.headers["set-cookie"]
    assert answer == b""
