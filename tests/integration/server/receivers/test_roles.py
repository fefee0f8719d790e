"""Roles in processes of their own, on one folder."""

import subprocess
import sys

import httpx
import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.access.policy import access_for
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.app.serve import run_server
from shadowloop.server.config.roles import parse_roles
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.storage.local import LocalBackend
from tests.support.model_server import Raw
from tests.support.processes import eventually
from tests.support.replicas import Replicas, questions, samples, send_runs
from tests.support.workspace import NO_DEFAULTS

ANSWERED = "SELECT count(*) FROM shadow_steps WHERE result = 'answered'"


def ingest(workspace):
    return run_server(workspace.warehouse, 0, roles=frozenset({"ingest", "assemble"}))


def test_one_shadow_works_at_a_time_and_no_run_is_missed_or_asked_twice(workspace, models):
    workspace.configure(f"""
        {NO_DEFAULTS}
        [agents.support.candidates.mini]
        model = "m"
        base_url = "{models.url}"
        api_key_env = "MINI_KEY"
        [alerts.channels]
        hook = {{ kind = "webhook", url_env = "HOOK_URL" }}
    """)
    with ingest(workspace) as url, Replicas(workspace) as replicas:
        send_runs(url, "before any shadow")
        first = replicas.start("shadow", MINI_KEY="key")
        second = replicas.start("shadow", MINI_KEY="key")
        send_runs(url, "with both")
        eventually(lambda: workspace.value(ANSWERED) == 2)
        assert "has passed" not in second.log
        assert httpx.post(f"{second.url}/v1/traces").status_code == 404
        for probe in ("livez", "healthz"):
            assert httpx.get(f"{second.url}/{probe}", headers={"Host": "pod"}).text == "ok\n"

        first.kill()
        send_runs(url, "after the kill")
        eventually(lambda: workspace.value(ANSWERED) == 3)

    assert questions(models) == ["after the kill", "before any shadow", "with both"]


def test_shadow_beside_a_replica_leaves_it_its_runs(workspace, models):
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    with ingest(workspace) as url:
        send_runs(url, "new")
        with workspace.store.lock("shadows"):
            tally = backfill(workspace.warehouse, "support", "mini")
        assert (tally.left_out, models.requests) == ({"`serve` is mirroring them": 1}, [])

        assert backfill(workspace.warehouse, "support", "mini").results == {"answered": 1}


def test_two_web_replicas_deliver_each_alert_once_and_count_each_run_once(workspace, models):
    workspace.configure("""
        [agents.support.candidates.mini]
        model = "m"
        api_key_env = "MINI_KEY"
        [alerts]
        group_s = 0
        [alerts.channels]
        hook = { kind = "webhook", url_env = "HOOK_URL", rules = ["seen"] }
        [alerts.sql.seen]
        query = "SELECT conversation_id AS question FROM runs"
        every_s = 1
    """)
    models.answer = lambda body: Raw(200)

    def delivered():
        alerts = [alert for alert in read_alerts(workspace.store) if alert.rule == "seen"]
        return sum(alert.delivery_status("hook") == "delivered" for alert in alerts)

    def counted(urls, runs):
        found = samples(urls, "runs_total")
        return found if sum(sample.value for sample in found) >= runs else None

    with ingest(workspace) as url, Replicas(workspace) as replicas:
        first, second = (replicas.start("web", HOOK_URL=models.url) for _ in range(2))
        send_runs(url, "a")
        eventually(lambda: delivered() == 1)
        [before] = eventually(lambda: counted([first.url, second.url], 1))
        assert len(samples([first.url, second.url], "alerts")) == 3  # one for each state

        first.kill()
        send_runs(url, "b")
        eventually(lambda: delivered() == 2)
        [after] = eventually(lambda: counted([second.url], 2))

    told = [alert["labels"]["question"] for body in models.requests for alert in body["alerts"]]
    assert told == ["a", "b"]
    assert (before.value, after.value) == (1, 2)
    assert before.labels["term"] != after.labels["term"]


def test_every_role_outlasts_a_store_that_is_away(workspace, models, monkeypatch):
    monkeypatch.setattr("shadowloop.server.storage.tasks.AFTER_ERROR_S", 0.1)
    monkeypatch.setattr("shadowloop.server.shadowing.scheduler.AFTER_ERROR_S", 0.1)
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    refused = []

    def away(*_, **__):
        refused.append(1)
        raise OSError(5, "Input/output error")

    with run_server(workspace.warehouse, 0) as url:
        with monkeypatch.context() as outage:
            for name in ("listing", "read", "write", "publish"):
                outage.setattr(LocalBackend, name, away)
            eventually(lambda: len(refused) > 20)
            assert httpx.get(f"{url}/livez").status_code == 200
            assert httpx.get(f"{url}/metrics", timeout=60).status_code == 200
        send_runs(url, "back")
        eventually(lambda: workspace.value(ANSWERED) == 1)


def test_ingest_loads_no_pages_and_no_clients(tmp_path):
    program = """if True:
        import sys
        from shadowloop.server.cli.options import open_warehouse
        from shadowloop.server.app.serve import run_server
        with run_server(open_warehouse("store", None, create=True), 0, roles=frozenset({"ingest"})):
            print(*{"fastapi", "openai", "kafka", "boto3", "dask", "scipy", "grpc"} & {*sys.modules})
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, []), done.stderr


def test_only_ingest_needs_a_token_for_sending():
    environment = {"SHADOWLOOP_READ_TOKENS": "r" * 16}
    assert access_for("0.0.0.0", (), None, environment, ingests=False).tokens.read
    with pytest.raises(InputError, match="Set SHADOWLOOP_SEND_TOKENS,"):
        access_for("0.0.0.0", (), None, environment)
    with pytest.raises(InputError, match="Set SHADOWLOOP_READ_TOKENS,"):
        access_for("0.0.0.0", (), None, {}, ingests=False)


def test_roles_are_named_in_lists_and_a_slip_is_explained():
    assert parse_roles(["Web, ingest", "web"]) == {"ingest", "web"}
    assert parse_roles([""]) is None
    with pytest.raises(InputError, match=r'"shadows" .* is not a role; did you mean "shadow"'):
        parse_roles(["shadows"])
