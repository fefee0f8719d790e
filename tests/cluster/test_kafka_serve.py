"""The real command on Kafka, as Prometheus and the dashboard see it."""

import json
import math
import os
import re

import httpx

from shadowloop.records.kafka import KafkaSettings
from tests.integration.dashboards.test_dashboards import BOARDS, FOLDER, RULES, as_grafana_sends
from tests.support.kafka_ingest import own_names, produce, produce_runs, stored_runs
from tests.support.processes import Serve, eventually
from tests.support.prometheus import Prometheus
from tests.support.relay import Relay
from tests.support.workspace import Workspace


def test_serve_is_ready_before_the_broker_and_every_panel_then_has_data(kafka, tmp_path):
    workspace, relay = Workspace(tmp_path), Relay(int(kafka.brokers.rpartition(":")[2]))
    named = own_names(relay.address)
    settings = KafkaSettings.from_environment(named)
    produce_runs(kafka, kafka.create_topic(settings.topic, 2), range(4), partitions=2)
    produce(kafka, settings.topic, [b"poison"])
    panels = json.loads(BOARDS["kafka.json"])["panels"]
    queries = [as_grafana_sends(q["expr"]) for panel in panels for q in panel.get("targets", ())]

    with (
        Serve(workspace.store.place, "--role", "ingest", env=os.environ | named) as server,
        Prometheus(tmp_path, server.url, "unused", [RULES]) as prometheus,
    ):
        eventually(lambda: f"cannot connect to Kafka at {relay.address}" in server.log)
        assert httpx.get(f"{server.url}/healthz").status_code == 200
        assert "shadowloop_kafka_up 0.0" in httpx.get(f"{server.url}/metrics").text
        with relay:
            eventually(lambda: prometheus.values("topic:shadowloop_kafka_lag:sum") == [0])
        eventually(lambda: all(any(map(math.isfinite, prometheus.values(q))) for q in queries))
        assert prometheus.values("sum(shadowloop_kafka_messages_total)") == [5]
        known = {name for name in prometheus.get("/label/__name__/values") if "_kafka_" in name}

    assert stored_runs(workspace) == [0, 1, 2, 3]
    assert "kafka.net" not in server.log and "Bootstrap" not in server.log
    used = re.findall(r"(?<!:)shadowloop_kafka_\w+", RULES.read_text() + BOARDS["kafka.json"])
    manual = (FOLDER.parent / "docs" / "reference" / "metrics.md").read_text()
    assert set(used) <= known
    assert all(f"`{name.removeprefix('shadowloop_')}`" in manual for name in used)
