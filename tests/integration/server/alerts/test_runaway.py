"""The real SDK, `serve` and Alertmanager."""

import json

import httpx
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.alerts.service import AlertService
from shadowloop.server.alerts.state import read_alerts
from tests.support.alertmanager import run_away
from tests.support.model_server import Raw
from tests.support.processes import Serve, eventually, shadowloop


def test_a_runaway_is_heard_while_it_runs_outlives_a_kill_and_resolves(
    workspace, alertmanager, hook
):
    channels = f"""
        [alerts.channels]
        manager = {{ kind = "alertmanager", url = "{alertmanager.url}" }}
        hook = {{ kind = "webhook", url = "{hook.url}", rules = ["trip_rate"], timeout_s = 2 }}
    """
    workspace.configure(channels)
    hook.answer = lambda body: Raw(503)
    received, steps = [], iter(range(600))

    def is_heard():
        received[:] = alertmanager.active(alertname="runaway")
        return received or next(steps, None) is None

    with Serve(workspace.store.root, "--config", workspace.config_file) as serve:
        sl.configure(endpoint=serve.url, tracer_provider=TracerProvider(shutdown_on_exit=False))
        run_away("support", is_heard)
        assert sl.flush()
        [alert] = received
        assert "tripped repeated_call at step 5" in alert["annotations"]["summary"]
        assert (
            alert["generatorURL"]
            == f"{serve.url}/runs/{workspace.value('SELECT run_id FROM runs')}"
        )
        [tripped] = eventually(lambda: alertmanager.active(alertname="trip_rate", agent="support"))
        assert workspace.value("SELECT run_id FROM runs") in httpx.get(tripped["generatorURL"]).text
        eventually(lambda: hook.requests)
        serve.kill()

    [before] = [alert for alert in read_alerts(workspace.store) if alert.rule == "trip_rate"]
    taken = []
    hook.answer = lambda body: taken.append(body["state"]) or Raw(200)
    with AlertService(workspace.warehouse, serve.url):
        eventually(lambda: taken)
    workspace.configure(f"""{channels}
        [alerts.rules]
        trip_rate = {{ window_s = 1, keep_firing_s = 0 }}
        runaway = {{ keep_firing_s = 0 }}
    """)
    with AlertService(workspace.warehouse, serve.url):
        eventually(lambda: len(taken) == 2 and not alertmanager.active())
    assert taken == ["firing", "resolved"]

    listed = json.loads(shadowloop("alerts", "--json", *workspace.options).stdout)
    [after] = [alert for alert in listed if alert["rule"] == "trip_rate"]
    assert (after["state"], after["fired_at"]) == ("resolved", before.as_json()["fired_at"])
    assert "hook: delivered" in shadowloop("alerts", *workspace.options).stdout
