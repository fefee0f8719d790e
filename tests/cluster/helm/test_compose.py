"""The Compose file, as Docker Compose reads it."""

import json
import subprocess
from pathlib import Path

from shadowloop.records.kafka import KafkaSettings
from tests.support.services import ROOT, installed


def services(*options):
    compose = [installed("kubernetes") / "bin" / "docker-compose", "-f", ROOT / "compose.yaml"]
    text = subprocess.check_output([*compose, *options, "config", "--format=json"], env={})
    return json.loads(text)["services"]


def test_one_container_starts_by_default():
    assert list(services()) == ["shadowloop"]


def test_the_cluster_publishes_on_loopback_and_on_ports_of_its_own():
    ports = [
        port
        for service in services("--profile=cluster").values()
        for port in service.get("ports", [])
    ]

    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports) == 5


def test_the_cluster_has_the_topics_and_the_collector_s_file_that_it_needs():
    cluster, kafka = services("--profile=cluster"), KafkaSettings(("kafka:9092",))

    created = cluster["topics"]["command"][-1].replace(";", " ").split()
    topics = {kafka.topic, kafka.logs_topic, kafka.shadow_topic, kafka.dead_letter_topic}
    assert topics <= set(created)
    [option], mount = cluster["collector"]["command"], cluster["collector"]["volumes"][0]
    assert Path(option.removeprefix("--config=").replace(mount["target"], mount["source"])).exists()
