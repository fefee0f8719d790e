"""A real Kafka broker on loopback."""

import subprocess
import uuid
from contextlib import closing

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition

from tests.support.processes import eventually
from tests.support.services import Daemon, free_port, installed

CLUSTER_ID = "c2hhZG93bG9vcC10ZXN0cw"
# The quick compiler and the simple garbage collector halve the time that a start takes.
JAVA = ["java", "-Xmx384m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    # A broker that was killed is let back in only after its old session has run out.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
}


class Kafka:
    """`brokers` is the plain listener's address.

    `listeners` adds others, as {name: security protocol}; `addresses[name]` says where each is.
    `settings` are added to server.properties, and `format_options` to the storage tool's.
    """

    def __init__(self, folder, settings=None, listeners=None, format_options=()):
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"127.0.0.1:{free_port()}" for name in protocols}
        self.brokers = self.addresses["PLAINTEXT"]
        listening = ",".join(f"{name}://{at}" for name, at in self.addresses.items())
        settings = {
            **SETTINGS,
            "log.dirs": folder / "data",
            "listeners": listening,
            "advertised.listeners": listening,
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            **(settings or {}),
        }
        properties = folder / "server.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = [*JAVA, "-cp", installed("kafka") / "lib" / "*"]
        self._format = [*java, "kafka.tools.StorageTool", "format", "-t", CLUSTER_ID]
        self._format += ["-c", properties, *format_options]
        self._daemon = Daemon([*java, "kafka.Kafka", properties], folder / "kafka.log")

    def __enter__(self):
        done = subprocess.run(self._format, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._daemon.log

    def start(self):
        starts = self.log.count("Kafka Server started") if self._daemon.process else 0
        self._daemon.start()
        self._daemon.wait_until(lambda: self.log.count("Kafka Server started") > starts)

    def stop(self):
        self._daemon.stop()

    def kill(self):
        self._daemon.kill()

    def restart(self):
        self.stop()
        self.start()

    def admin(self):
        return closing(KafkaAdminClient(bootstrap_servers=self.brokers))

    def create_topic(self, name, partitions=1, settings=None):
        topic = {"num_partitions": partitions, "replication_factor": 1, "configs": settings or {}}
        with self.admin() as admin:
            admin.create_topics({name: topic}, wait_for_metadata=True)
        return name

    def new_topic(self, partitions=1, settings=None):
        return self.create_topic(f"topic-{uuid.uuid4().hex[:12]}", partitions, settings)

    def messages(self, topic):
        """All that the topic holds now."""
        with closing(KafkaConsumer(bootstrap_servers=self.brokers)) as consumer:
            numbers = eventually(lambda: consumer.partitions_for_topic(topic))
            partitions = [TopicPartition(topic, number) for number in numbers]
            consumer.assign(partitions)
            consumer.seek_to_beginning()
            ends, found = consumer.end_offsets(partitions), []

            def read_to_the_end():
                for records in consumer.poll(timeout_ms=100).values():
                    found.extend(records)
                return all(consumer.position(partition) >= end for partition, end in ends.items())

            eventually(read_to_the_end, pause_s=0)
            return found
