"""Consuming OTLP from Kafka.

An offset is committed only when the store has all that lies before it.
"""

import codecs
import logging
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
from shadowloop.server.metrics.meters import Meters
from shadowloop.server.receivers.intake import Admission, facts_of
from shadowloop.server.receivers.kafka.dead_letters import DeadLetter, DeadLetterTopic
from shadowloop.server.receivers.kafka.member import GroupMember, Message
from shadowloop.server.receivers.kafka.monitoring import (
    DEAD_LETTER,
    STORED,
    BrokerMonitor,
    FaultLog,
    KafkaGauges,
)
from shadowloop.server.storage.fact_writer import Committer

_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_FIRST_FIELD = b"\n"  # how every request begins in protobuf


def read_message(body: bytes, kind: type[SpanBatch]) -> SpanBatch:
    """`kind` is what its topic holds. Raises `InputError` where nothing of it can be used."""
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
        if body.startswith(_FIRST_FIELD):  # and its length, in protobuf, reads as a brace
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


log = logging.getLogger(__name__)

_RETRY_S = 1.0
_FINISH_S = 10.0
_LONGEST_CAUSE = 500


@contextmanager
def consuming(
    settings: KafkaSettings,
    committer: Committer,
    masker: Masker,
    meters: Meters,
    admission: Admission,
) -> Iterator[None]:
    """Waits for no broker and no topic: their absence is logged, and shows in the metrics."""
    check_tls_files(settings)
    stop, connections = threading.Event(), FaultLog()
    gauges = KafkaGauges(meters.registry, (settings.topic, settings.logs_topic))
    survey = BrokerMonitor(settings, gauges, connections, stop)
    consumer = _Consumer(settings, committer, masker, meters, admission, gauges, connections, stop)
    threading.Thread(target=survey.run, name="kafka-survey", daemon=True).start()
    thread = threading.Thread(target=consumer.run, args=(survey,), name="kafka", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_FINISH_S)  # what is left unfinished was not committed, and is read again


class _Stopped(Exception):
    """The process stops, and the batch cannot be finished."""


class _Consumer:
    def __init__(
        self,
        settings: KafkaSettings,
        committer: Committer,
        masker: Masker,
        meters: Meters,
        admission: Admission,
        gauges: KafkaGauges,
        connections: FaultLog,
        stop: threading.Event,
    ) -> None:
        self._settings = settings
        self._committer = committer
        self._masker = masker
        self._meters = meters
        self._admission = admission
        self._gauges = gauges
        self._connections = connections
        self._stop = stop
        self._trouble = FaultLog()
        self._dead_letters = DeadLetterTopic(settings, connections.note)
        self._storing: Future[None] | None = None

    def run(self, survey: BrokerMonitor) -> None:
        with closing(self._dead_letters):
            while not self._stop.wait(0.05):
                # A store that hangs must not be handed one more batch by each new membership.
                if not survey.topics or (self._storing and not self._storing.done()):
                    continue
                try:
                    self._consume(survey)
                except _Stopped:
                    return
                except Exception as error:  # noqa: BLE001 (the committed offsets are always safe)
                    self._trouble.note(f"cannot read from Kafka, and will try again: {error!r}")
                    self._stop.wait(_RETRY_S)

    def _consume(self, survey: BrokerMonitor) -> None:
        """Until the topics change. The client can hang if its subscription does."""
        topics = survey.topics
        with closing(GroupMember(self._settings, self._gauges, self._connections.note)) as member:
            member.join(topics)
            while survey.topics == topics and not self._stop.is_set():
                waiting = deque(member.take())
                while waiting:
                    self._settle(member, waiting)
                member.commit()

    def _settle(self, member: GroupMember, waiting: deque[Message]) -> None:
        """The first of these messages, up to about as many spans as a request may have."""
        while self._admission.wait_s():
            self._hold(member)
        messages, facts, batches, letters = self._read(waiting)
        if facts:
            self._insist(member, lambda: self._store(member, facts))
        if letters:
            self._insist(member, lambda: self._set_aside(member, letters))
        self._trouble.over("Kafka's messages are being stored again")
        for batch in batches:
            self._meters.count_spans(batch)
            self._admission.count_stored(batch)
        dead = {id(letter.message) for letter in letters}
        for message in messages:
            member.settle(message, DEAD_LETTER if id(message) in dead else STORED)

    def _read(
        self, waiting: deque[Message]
    ) -> tuple[list[Message], list[Fact], list[SpanBatch], list[DeadLetter]]:
        facts: list[Fact] = []
        messages, batches, letters = [], [], []
        while waiting and len(facts) < MAX_REQUEST_SPANS:
            messages.append(message := waiting.popleft())
            body = message.value or b""
            kind = LogBatch if message.topic == self._settings.logs_topic else SpanBatch
            try:
                batch = read_message(body, kind)
                self._admission.trim(batch)
                facts += facts_of(batch, body, self._masker)
                batches.append(batch)
            except Exception as error:  # noqa: BLE001 (it would fail again, and stop its partition)
                cause = str(error) if isinstance(error, InputError) else type(error).__name__
                letters.append(DeadLetter(message, self._masker.text(cause)[:_LONGEST_CAUSE]))
                facts.append(letters[-1].as_fact())
        return messages, facts, batches, letters

    def _insist(self, member: GroupMember, attempt: Callable[[], str | None]) -> None:
        """`attempt` returns why it failed. Meanwhile the group keeps us, and nothing is taken."""
        while fault := attempt():
            self._trouble.note(f"{fault}. Messages wait in Kafka until that is mended")
            again_at = time.monotonic() + _RETRY_S
            while time.monotonic() < again_at:
                self._hold(member)

    def _hold(self, member: GroupMember) -> None:
        if self._stop.is_set():
            raise _Stopped
        member.hold()

    def _store(self, member: GroupMember, facts: Sequence[Fact]) -> str | None:
        storing = self._storing = self._meters.timed(self._committer.submit(facts))
        # A rebalance that ends between two polls is begun again, so then there is no pause.
        while not wait([storing], timeout=0 if member.is_rebalancing else 2).done:
            self._hold(member)
        error, self._storing = storing.exception(), None
        return f"cannot write to the store: {error}" if error else None

    def _set_aside(self, member: GroupMember, letters: Sequence[DeadLetter]) -> str | None:
        topic = self._settings.dead_letter_topic
        ours = [letter for letter in letters if member.owns(letter.message)]
        try:
            self._dead_letters.send(ours)
        except KafkaError as error:
            return (
                f"cannot write to the dead-letter topic {topic}, which must exist and take this "
                f"user's messages ({type(error).__name__})"
            )
        if ours:
            more = f" and {len(ours) - 1} more" if len(ours) > 1 else ""
            log.warning("message %s%s went to %s: %s", ours[0].origin, more, topic, ours[0].cause)
        return None
