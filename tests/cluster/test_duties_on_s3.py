"""Replicas on a real S3 server, one of which loses touch with it."""

import httpx

from shadowloop.server.app.serve import run_server
from shadowloop.server.storage.store import Store
from tests.support.model_server import ModelServer, Raw
from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.support.replicas import Replicas, samples, send_runs


def test_a_replica_that_is_cut_off_stays_alive_and_its_duties_pass_on(workspace, s3, monkeypatch):
    own = {"SHADOWLOOP_CACHE": str(workspace.folder / "cache"), "SHADOWLOOP_LEASE_S": "3"}
    for name, value in {**s3.environment, **own}.items():
        monkeypatch.setenv(name, value)
    workspace.store = Store.create(s3.new_place())

    with ModelServer() as hook, Relay(s3.port) as relay, Replicas(workspace) as replicas:
        hook.answer = lambda body: Raw(200)
        workspace.configure(f"""
            [alerts.channels]
            hook = {{ kind = "webhook", url = "{hook.url}", rules = ["seen"] }}
            [alerts.sql.seen]
            query = "SELECT conversation_id AS question FROM runs WHERE source = 'live'"
            every_s = 1
        """)
        first = replicas.start("web", AWS_ENDPOINT_URL=relay.url)
        with run_server(workspace.warehouse, 0) as url:
            assert not samples([url], "alerts")
            relay.cut()
            send_runs(url, "a")
            eventually(lambda: hook.requests and samples([url], "runs_total"), 120, 0.5)
            assert httpx.get(f"{first.url}/livez").status_code == 200
            eventually(lambda: "counting for /metrics stops in this process" in first.log)
            relay.restore()
            assert not samples([first.url], "alerts")
        eventually(lambda: samples([first.url], "alerts"), pause_s=0.5)

    assert len(hook.requests) == 1
