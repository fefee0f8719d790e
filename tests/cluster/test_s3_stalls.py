"""A write reaches S3 only after its process has lost its lease, and an erasure has ended.

The process is then killed, so nothing that it would do afterwards can be what saves the store.
"""

import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.state import edit_alert_state, read_alerts
from shadowloop.server.pipeline.assembler import Assembler
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.remover import open_remover
from shadowloop.server.storage.backend import LockLost
from shadowloop.server.storage.fact_writer import FULL_FILE_BYTES, FactWriter, rewriting
from shadowloop.server.storage.s3.bucket import Bucket
from tests.support.crashes import CONFIG
from tests.support.removal import assemble, facts_of, holding, trace_of, turn_spans
from tests.support.s3 import Buckets

CHATS = ("alice", "bob", "carol")


class Killed(BaseException):
    pass


class Stall:
    """Holds up one request of a store's, while `meanwhile` runs and the store's leases are old."""

    def __init__(self, store, monkeypatch, requests, key, meanwhile, *, then_killed=True):
        self._requests, self._key, self._meanwhile = requests, key, meanwhile
        self._monkeypatch, self._then_killed = monkeypatch, then_killed
        self._thread, self.has_happened = threading.current_thread(), False
        self._bucket = store.backend._bucket
        self._bucket._client.meta.events.register("before-send.s3", self._before_send)
        self._held = set()

    def _before_send(self, request, event_name, **_):
        if self.has_happened:
            if self._then_killed:
                raise Killed if threading.current_thread() is self._thread else OSError
        elif "/locks/" in request.url:
            self._held.add("locks/" + request.url.rpartition("/")[2])
        elif event_name.endswith(self._requests) and self._key in request.url:
            self.has_happened = True
            with self._leases_run_out():
                self._meanwhile()

    @contextmanager
    def _leases_run_out(self):
        get = Bucket.get

        @contextmanager
        def aged(bucket, name):
            with get(bucket, name) as got:
                is_old = name in self._held
                self._held.discard(name)
                yield replace(got, age_s=3600) if is_old else got

        with self._monkeypatch.context() as patch:
            patch.setattr(Bucket, "get", aged)
            patch.setattr("shadowloop.server.storage.s3.bucket._TRUSTED_SHARE", 0)
            yield
        self._monkeypatch.setattr("shadowloop.server.storage.s3.bucket._TRUSTED_SHARE", 0)


SENDING, COMPLETING = ("PutObject", "UploadPart"), ("PutObject", "CompleteMultipartUpload")


@pytest.fixture
def buckets(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_LEASE_S", "600")  # so that no renewal comes in between
    return Buckets(s3, tmp_path, monkeypatch)


@pytest.fixture
def other(buckets):
    """One commit has Alice and Bob, and a second one Carol. Each has a segment."""
    warehouse = Warehouse(buckets.new(), CONFIG)
    with FactWriter(warehouse.store) as writer:
        for chats in (CHATS[:2], CHATS[2:]):
            writer.commit(facts_of(*(span for chat in chats for span in turn_spans(chat))))
            assemble(warehouse)
    return warehouse


@pytest.fixture
def slow(buckets, other):
    return Warehouse(buckets.open(other.store.place), CONFIG)


def stored_chats(buckets, warehouse):
    files = buckets.files(warehouse.store)
    return [chat for chat in CHATS if holding(files, f"{chat}-secret")]


def merge_facts(warehouse):
    with rewriting(warehouse.store, "w0") as files:
        files.merge_small(FULL_FILE_BYTES)


def remove_bob(warehouse):
    with rewriting(warehouse.store, "w0") as files:
        files.remove([trace_of("bob")], [1], 2, later_too=False)


def merge_tables(warehouse):
    with Assembler(warehouse) as assembler:
        assembler.tidy(idle=True, grace_s=0)


def rebuild_tables(warehouse):
    with Assembler(warehouse) as assembler:
        assembler.rebuild()


@pytest.mark.parametrize(
    ("work", "requests", "key"),
    [
        (merge_facts, SENDING, ".parquet"),
        (merge_facts, ("CreateMultipartUpload",), ".parquet"),
        (remove_bob, COMPLETING, ".parquet"),
        (merge_tables, COMPLETING, ".tar"),
        (rebuild_tables, SENDING, ".tar"),
    ],
)
def test_a_stalled_file_never_appears(buckets, slow, other, monkeypatch, work, requests, key):
    def erase_alice():
        erase(other, conversations=["alice"])

    stall = Stall(slow.store, monkeypatch, requests, key, erase_alice)
    with suppress(Killed):
        work(slow)

    assert stall.has_happened
    assert stored_chats(buckets, other) == ["bob", "carol"]


def test_a_stalled_write_of_the_alerts_brings_back_none_that_was_erased(slow, other, monkeypatch):
    quoting = Alert(
        rule="refunds",
        summary="a refund to alice-secret",
        state="firing",
        severity="warning",
        since=datetime.now(UTC),
    )
    Stall(
        slow.store, monkeypatch, SENDING, "alerts/", lambda: erase(other, conversations=["alice"])
    )

    with suppress(Killed), edit_alert_state(slow.store) as memory:
        memory.alerts = (quoting,)

    assert read_alerts(other.store) == []


def test_a_stalled_erasure_does_not_undo_the_record_of_a_later_one(slow, other, monkeypatch):
    def erase_bob():
        erase(other, conversations=["bob"])

    Stall(slow.store, monkeypatch, COMPLETING, "erased.json", erase_bob)
    with suppress(Killed):
        erase(slow, conversations=["alice"])

    with FactWriter(other.store) as writer:
        assert writer.commit(facts_of(*turn_spans("alice"), *turn_spans("bob"))) == 0


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_stalled_commit_is_removed_by_its_writer_or_else_by_the_next_removal(
    buckets, slow, other, monkeypatch, is_killed
):
    def erase_and_merge_over_its_name():
        erase(other, conversations=["alice"])
        with FactWriter(other.store) as heir:
            heir.commit(facts_of(*turn_spans("bob", 1)))
            heir.tidy()

    meanwhile = erase_and_merge_over_its_name
    Stall(slow.store, monkeypatch, SENDING, ".parquet", meanwhile, then_killed=is_killed)
    with pytest.raises(Killed if is_killed else LockLost), FactWriter(slow.store) as writer:
        writer.commit(facts_of(*turn_spans("alice")))
    if is_killed:
        with open_remover(other):
            pass

    assert stored_chats(buckets, other) == ["bob", "carol"]
