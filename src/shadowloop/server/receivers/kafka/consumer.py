"""Consuming OTLP messages from Kafka.

An offset is committed only when the store has every message before it.
"""

import codecs
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager

import orjson
from kafka.errors import KafkaError

from shadowloop.records.errors import InputError
from shadowloop.records.kafka import KafkaSettings
from shadowloop.rules.masking.masker import Masker
from shadowloop.sdk.export.kafka_clients import check_tls_files
from shadowloop.server.config.store import MAX_REQUEST_SPANS
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.limits import check_bytes, load_json
from shadowloop.server.ingest.otlp import LogBatch, SpanBatch, read_protobuf
from shadowloop.server.ingest.otlp_json import read_json_request, signal_of
from shadowloop.server.kafka.consumer import GroupConsumer, Message, OffsetAck
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.receivers.intake import Admission, facts_of
from shadowloop.server.receivers.kafka.dead_letters import DeadLetter, DeadLetterTopic
from shadowloop.server.receivers.kafka.monitoring import (
    DEAD_LETTER,
    STORED,
    BrokerMonitor,
    FaultLog,
    KafkaGauges,
)
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_FIRST_FIELD = b"\n"  # Every request in protobuf begins with this byte.

BATCH_BYTES = 16 * 2**20
_MESSAGE_OVERHEAD_BYTES = 1_000
_LINGER_S = 0.25
_RETRY_S = 1.0
_FINISH_S = 10.0
_MAX_CAUSE_LENGTH = 500

_Batch = deque[tuple[Message, OffsetAck]]


@contextmanager
def consuming(
    settings: KafkaSettings,
    committer: Committer,
    masker: Callable[[], Masker],
    meters: Meters,
    admission: Admission,
) -> Iterator[None]:
    """Store the messages of the span and log topics for as long as the block runs.

    It waits for no broker and no topic. Their absence is logged, and shows in the metrics.
    """
    check_tls_files(settings)
    stop, connection_faults = threading.Event(), FaultLog()
    gauges = KafkaGauges(meters.registry, (settings.topic, settings.logs_topic))
    monitor = BrokerMonitor(settings, gauges, connection_faults, stop)
    consumer = _SpanConsumer(
        settings, committer, masker, meters, admission, gauges, connection_faults, stop
    )
    threading.Thread(target=monitor.run, name="kafka-survey", daemon=True).start()
    thread = threading.Thread(target=consumer.run, args=(monitor,), name="kafka", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_FINISH_S)  # Unfinished work was not committed, and is read again.


class _Stopped(Exception):
    """The process stops, and the batch cannot be finished."""


class _SpanConsumer:
    """The loop that reads messages, stores their facts, and then commits their offsets."""

    def __init__(
        self,
        settings: KafkaSettings,
        committer: Committer,
        masker: Callable[[], Masker],
        meters: Meters,
        admission: Admission,
        gauges: KafkaGauges,
        connection_faults: FaultLog,
        stop: threading.Event,
    ) -> None:
        self._settings = settings
        self._committer = committer
        self._masker = masker
        self._meters = meters
        self._admission = admission
        self._gauges = gauges
        self._connection_faults = connection_faults
        self._stop = stop
        self._faults = FaultLog()
        self._dead_letters = DeadLetterTopic(settings, connection_faults.report)
        self._storing: Future[None] | None = None

    def run(self, monitor: BrokerMonitor) -> None:
        with closing(self._dead_letters):
            while not self._stop.wait(0.05):
                # A store that hangs must not be handed one more batch by each new membership.
                if not monitor.topics or (self._storing and not self._storing.done()):
                    continue
                try:
                    self._consume(monitor)
                except _Stopped:
                    return
                except Exception as error:  # noqa: BLE001 (the committed offsets are always safe)
                    self._faults.report(f"cannot read from Kafka, and will try again: {error!r}")
                    self._stop.wait(_RETRY_S)

    def _consume(self, monitor: BrokerMonitor) -> None:
        """Consume until the topics change. The client can hang if it changes its subscription."""
        topics, settings, gauges = monitor.topics, self._settings, self._gauges
        report = self._connection_faults.report
        with closing(
            GroupConsumer(
                settings, settings.group, report, gauges.count_messages, gauges.count_reset
            )
        ) as consumer:
            consumer.join(topics)
            while monitor.topics == topics and not self._stop.is_set():
                waiting = _take_batch(consumer)
                while waiting:
                    self._process_next(consumer, waiting)
                consumer.commit()

    def _process_next(self, consumer: GroupConsumer, waiting: _Batch) -> None:
        """Store and acknowledge the first messages, up to about as many spans as one request."""
        while self._admission.wait_s():
            self._idle(consumer)
        acks, facts, batches, letters = self._read(waiting)
        if facts:
            self._retry_until_done(consumer, lambda: self._store(consumer, facts))
        if letters:
            self._retry_until_done(consumer, lambda: self._send_dead_letters(letters))
        self._faults.resolve("Kafka's messages are being stored again")
        for batch in batches:
            self._meters.count_spans(batch)
            self._admission.count_stored(batch)
        for ack in acks:
            ack.close(DEAD_LETTER if ack in letters else STORED)

    def _read(
        self, waiting: _Batch
    ) -> tuple[list[OffsetAck], list[Fact], list[SpanBatch], dict[OffsetAck, DeadLetter]]:
        facts: list[Fact] = []
        acks, batches, letters = [], [], {}
        while waiting and len(facts) < MAX_REQUEST_SPANS:
            message, ack = waiting.popleft()
            acks.append(ack)
            body = message.value or b""
            kind = LogBatch if message.topic == self._settings.logs_topic else SpanBatch
            try:
                batch = read_message(body, kind)
                self._admission.trim(batch)
                facts += facts_of(batch, body, self._masker())
                batches.append(batch)
            except Exception as error:  # noqa: BLE001 (it would fail again, and stop its partition)
                cause = str(error) if isinstance(error, InputError) else type(error).__name__
                letters[ack] = DeadLetter(message, self._masker().text(cause)[:_MAX_CAUSE_LENGTH])
                facts.append(letters[ack].as_fact())
        return acks, facts, batches, letters

    def _retry_until_done(self, consumer: GroupConsumer, attempt: Callable[[], str | None]) -> None:
        """Repeat `attempt` while it returns a fault, staying in the group but reading nothing."""
        while fault := attempt():
            self._faults.report(f"{fault}. Messages wait in Kafka until that is mended")
            retry_at_s = time.monotonic() + _RETRY_S
            while time.monotonic() < retry_at_s:
                self._idle(consumer)

    def _idle(self, consumer: GroupConsumer) -> None:
        if self._stop.is_set():
            raise _Stopped
        consumer.idle()

    def _store(self, consumer: GroupConsumer, facts: Sequence[Fact]) -> str | None:
        storing = self._storing = self._meters.timed(self._committer.submit(facts))
        # A rebalance that ends between two polls is begun again, so then there is no pause.
        while not wait([storing], timeout=0 if consumer.is_rebalancing else 2).done:
            self._idle(consumer)
        error, self._storing = storing.exception(), None
        return f"cannot write to the store: {error}" if error else None

    def _send_dead_letters(self, letters: Mapping[OffsetAck, DeadLetter]) -> str | None:
        topic = self._settings.dead_letter_topic
        owned = [letter for ack, letter in letters.items() if ack.is_open]
        try:
            self._dead_letters.send(owned)
        except KafkaError as error:
            return (
                f"cannot write to the dead-letter topic {topic}, which must exist and take this "
                f"user's messages ({type(error).__name__})"
            )
        if owned:
            more = f" and {len(owned) - 1} more" if len(owned) > 1 else ""
            log.warning("message %s%s went to %s: %s", owned[0].origin, more, topic, owned[0].cause)
        return None


def _take_batch(consumer: GroupConsumer) -> _Batch:
    """Return the messages that arrive in a moment, up to about `BATCH_BYTES`."""
    batch: _Batch = deque()
    size, deadline = 0, time.monotonic() + _LINGER_S
    while size < BATCH_BYTES and (left_s := deadline - time.monotonic()) > 0:
        for message, ack in consumer.poll(left_s * 1000):
            batch.append((message, ack))
            size += _MESSAGE_OVERHEAD_BYTES + len(message.value or b"")
    return batch


def read_message(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    """Parse a message, in JSON or protobuf, from a topic that holds batches of this `kind`.

    Raises `InputError` if nothing in it can be used.
    """
    check_bytes(len(body))
    batch = _from_json(body, kind) if _JSON_OBJECT.match(body) else _from_protobuf(body, kind)
    if batch.kind == "span" and batch.rejected and not batch.accepted:
        [(reason, _)] = batch.rejected.most_common(1)
        raise InputError(f"none of its spans is valid: {reason}")
    return batch


def _from_json(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    try:
        document = load_json(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if body.startswith(_FIRST_FIELD):  # It is protobuf, whose length byte reads as a brace.
            return _from_protobuf(body, kind)
        raise InputError(f"the body is not valid JSON: {error}") from None
    signal = signal_of(document)
    if document and signal is None:
        raise InputError(f'the body is JSON without "{kind.json_keys[0][0]}"')
    return read_json_request(document, signal or kind)


def _from_protobuf(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    batch = read_protobuf(body, kind)
    # Much that is no request parses as one with unknown fields.
    if body and not (body.startswith(_FIRST_FIELD) or batch.accepted or batch.rejected):
        raise InputError("the body is not an OTLP export request in protobuf")
    return batch
