"""A team's deployment and a laptop's single process, both fed by one real Collector.

agent ─ Collector ─┬─ Kafka ─ 2 ingest ─ S3 ─ assemble, 2 shadow, web
                   └─ `serve` on a folder
"""

import json
import os
import uuid
import zlib
from contextlib import ExitStack

import httpx
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

import shadowloop as sl
from tests.support.chats import calls
from tests.support.model_server import ModelServer
from tests.support.otel_collector import OtelCollector
from tests.support.playback import as_sent, player, recorded_model
from tests.support.processes import COMMAND, eventually
from tests.support.relay import Relay
from tests.support.services import Daemon, free_port
from tests.support.workspace import without_defaults

LEASE_S = 8
PARTITIONS = 4
WRONG_WRITE = calls(("cancel_pending_order", {"order_id": "#W0", "reason": "no longer needed"}))
# The stand-in answers the two sides at different speeds, so the gate must not go by time.
CANDIDATE = """
[agents.retail.candidates.rash]
model = "rash"
base_url = "{url}"
api_key_env = "PROCESS_NAME"

[prices.rash]
input = 0
output = 0

[agents.retail.gate]
max_latency_ratio = false
"""


def steps_of(transcript):
    """Each step's context, and what was answered."""
    sent = [as_sent(message) for message in transcript["messages"]]
    return [
        (sent[:at], message) for at, message in enumerate(sent) if message["role"] == "assistant"
    ]


def question(context):
    return json.dumps(context, sort_keys=True)


def is_rash_at(context):
    """The candidate answers as the recording did, but for a wrong write at one step in eight."""
    return zlib.crc32(question(context).encode()) % 8 == 0


class Process(Daemon):
    """One `serve`. `s3` is its own way to the bucket."""

    def __init__(self, name, folder, environment, s3):
        self.name, self.s3, port = name, s3, free_port()
        self.url = f"http://127.0.0.1:{port}"
        own = {
            "PROCESS_NAME": name,
            "AWS_ENDPOINT_URL": s3.url,
            "SHADOWLOOP_CACHE": str(folder / f"{name}-cache"),
        }
        command = [*COMMAND, "serve", "--port", port]
        super().__init__(command, folder / f"{name}.log", {**os.environ, **environment, **own})

    def get(self, path, **query):
        return httpx.get(f"{self.url}{path}", params=query, timeout=120, trust_env=False)

    def is_ready(self):
        try:
            return self.get("/healthz").is_success
        except httpx.TransportError:
            return False

    def samples(self, name, **labels):
        return [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"shadowloop_{name}" and labels.items() <= sample.labels.items()
        ]


class Deployment(ExitStack):
    def __init__(self, folder, kafka, s3, settings, transcripts):
        super().__init__()
        self.kafka, self._s3, self._folder = kafka, s3, folder
        self._settings, self._unplayed = without_defaults(settings), list(transcripts)
        self.config_file = folder / "shadowloop.toml"
        self.place, self.single_place = s3.new_place(), folder / "store"
        self.played, self.processes = [], []

    def start(self):
        answers = {question(asked): said for run in self._unplayed for asked, said in steps_of(run)}
        self.candidate = self.enter_context(ModelServer())
        self.candidate.answer = lambda body: (
            WRONG_WRITE if is_rash_at(body["messages"]) else answers[question(body["messages"])]
        )
        self.config_file.write_text(self._settings + CANDIDATE.format(url=self.candidate.url))

        self.group = uuid.uuid4().hex
        self.topic, self.dead_letters = self.kafka.new_topic(PARTITIONS), self.kafka.new_topic()
        kafka = {
            "SHADOWLOOP_KAFKA_BROKERS": self.kafka.brokers,
            "SHADOWLOOP_KAFKA_TOPIC": self.topic,
            "SHADOWLOOP_KAFKA_LOGS_TOPIC": self.kafka.new_topic(),
            "SHADOWLOOP_KAFKA_DEAD_LETTER_TOPIC": self.dead_letters,
            "SHADOWLOOP_KAFKA_SHADOW_TOPIC": self.kafka.new_topic(PARTITIONS),
            "SHADOWLOOP_KAFKA_GROUP": self.group,
            "SHADOWLOOP_KAFKA_SHADOW_GROUP": f"{self.group}-shadow",
        }
        self._environment = {
            **kafka,
            **self._s3.environment,
            "SHADOWLOOP_STORE": self.place,
            "SHADOWLOOP_LEASE_S": str(LEASE_S),
        }
        self.single = self._launch("single", {"SHADOWLOOP_STORE": str(self.single_place)})
        self.add("ingest", "ingest", "assemble", "shadow", "shadow", "web")
        self.single.wait_until(self.single.is_ready)
        names = "beside.yaml", "kafka.yaml", "kafka-beside.yaml"
        self.collector = self.enter_context(
            OtelCollector(self._folder, *names, BACKEND_ENDPOINT=self.single.url, **kafka)
        )
        self.wait_until_shared()
        self.wait_until_shared(f"{self.group}-shadow", "shadow")

    def add(self, *roles):
        """All at once, as a cluster starts its pods."""
        added = []
        for role in roles:
            name = f"{role}-{len(self.processes)}"
            added.append(self._launch(name, self._environment | {"SHADOWLOOP_ROLES": role}))
            self.processes.append(added[-1])
        for process in added:
            process.wait_until(process.is_ready)
        return added

    def running(self, role=""):
        return [
            process
            for process in self.processes
            if process.name.startswith(role) and process.process.poll() is None
        ]

    def wait_until_shared(self, group=None, role="ingest"):
        """Until the group is at rest, with a member for each running process of the role."""
        group = group or self.group

        def is_shared():
            state = admin.describe_groups([group])[group]
            members = len(self.running(role))
            return state["group_state"] == "Stable" and len(state["members"]) == members

        with self.kafka.admin() as admin:
            eventually(is_shared, 120, pause_s=0.25)

    def play(self, count):
        """The agent makes that many more of the recorded runs, and the Collector takes them."""
        provider = TracerProvider(shutdown_on_exit=False)
        sl.configure(endpoint=self.collector.url, tracer_provider=provider)
        for _ in range(count):
            self.played.append(self._unplayed.pop(0))
            player(self.played[-1], recorded_model(self.played[-1]))()
        assert sl.flush(120)

    def asked(self):
        """(the process that asked, its question) for each request to the candidate."""
        pairs = zip(self.candidate.headers, self.candidate.requests, strict=True)
        return [
            (headers["authorization"].removeprefix("Bearer "), question(body["messages"]))
            for headers, body in pairs
        ]

    def _launch(self, name, environment):
        environment = {**environment, "SHADOWLOOP_CONFIG": str(self.config_file)}
        process = Process(name, self._folder, environment, self.enter_context(Relay(self._s3.port)))
        process.start()
        self.callback(process.kill)
        return process
