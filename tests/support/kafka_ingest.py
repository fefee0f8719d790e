"""Topics of a test's own, and consumers of them in the test's process."""

import json
import uuid
from contextlib import closing, contextmanager

from google.protobuf import json_format
from kafka import KafkaProducer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from shadowloop.records.kafka import KafkaSettings
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.ingest.otlp_json import _with_base64_ids
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.receivers.intake import Admission
from shadowloop.server.receivers.kafka.consumer import consuming
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from tests.support import otlp


def own_names(brokers, **more):
    """Variables that name topics and groups which no other test uses."""
    mark = uuid.uuid4().hex[:8]
    names = ("topic", "logs_topic", "dead_letter_topic", "shadow_topic", "group", "shadow_group")
    values = {"brokers": brokers, **{name: f"{name}-{mark}" for name in names}, **more}
    return {f"SHADOWLOOP_KAFKA_{name.upper()}": str(value) for name, value in values.items()}


def own_settings(brokers, **more):
    return KafkaSettings.from_environment(own_names(brokers, **more))


def run_span(number, **attributes):
    """A whole run, of the version `number`."""
    described = {**otlp.agent(version=str(number)), **attributes}
    return otlp.span(1, 0, 0, 1, described, trace=f"{number + 1:032x}")


def as_protobuf(*spans):
    request = otlp.request(*map(_with_base64_ids, spans))
    return json_format.ParseDict(request, ExportTraceServiceRequest()).SerializeToString()


def as_json(*spans):
    return json.dumps(otlp.request(*spans)).encode()


def produce(kafka, topic, bodies, partitions=1, headers=None, **options):
    """The bodies go to the partitions in turn."""
    producer = KafkaProducer(bootstrap_servers=kafka.brokers, enable_idempotence=False, **options)
    with closing(producer):
        sent = [
            producer.send(topic, body, b"key", headers, number % partitions)
            for number, body in enumerate(bodies)
        ]
        for message in sent:
            message.get(60)


def produce_runs(kafka, topic, numbers, partitions=1, **options):
    produce(kafka, topic, [as_protobuf(run_span(n)) for n in numbers], partitions, **options)


def committed(kafka, group):
    """The sum of the group's offsets."""
    with kafka.admin() as admin:
        return sum(
            committed.offset for committed in admin.list_group_offsets(group)[group].values()
        )


def stored_runs(workspace):
    return sorted(int(version) for (version,) in workspace.rows("SELECT version FROM runs"))


class Ingest:
    """`before_commit` is called with the facts of each commit, and may raise or wait."""

    def __init__(self, writer):
        self._writer = writer
        self.before_commit = lambda facts: None
        self.meters = Meters()
        self.facts = []

    def commit(self, facts):
        if facts:
            self.before_commit(facts)
        self._writer.commit(facts)
        self.facts += facts

    def metric(self, name, **labels):
        """The sum of the series that have these labels, or None where there is none."""
        values = [
            sample.value
            for family in self.meters.registry.collect()
            for sample in family.samples
            if sample.name == f"shadowloop_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def settled(self, result="stored"):
        return self.metric("kafka_messages_total", result=result)


@contextmanager
def ingesting(workspace, settings, before_commit=None, admission=None):
    with FactWriter(workspace.store) as writer:
        ingest = Ingest(writer)
        ingest.before_commit = before_commit or ingest.before_commit
        with (
            Committer(ingest) as committer,
            consuming(
                settings,
                committer,
                lambda: Masker(Privacy()),
                ingest.meters,
                admission or Admission(),
            ),
        ):
            yield ingest
