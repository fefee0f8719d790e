import io
import json
import os
import random
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import ReadTimeoutError
from filelock import Timeout
from urllib3 import HTTPResponse

import shadowloop as sl
from shadowloop.records.errors import StoreError
from shadowloop.server.config.file import load_config
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.backend import LockLost
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.s3 import backend, bucket
from shadowloop.server.storage.s3.bucket import Bucket
from shadowloop.server.storage.store import Store
from tests.support.chats import transcript
from tests.support.processes import eventually, shadowloop
from tests.support.relay import Relay
from tests.support.workspace import unchecked


class Machines:
    """Opens one store as different machines would, each with its own copies."""

    def __init__(self, s3, folder, monkeypatch):
        self.place = s3.new_place()
        self.prefix = self.place.rpartition("/")[2]
        self._s3, self._folder, self._monkeypatch = s3, folder, monkeypatch

    def open(self, relay=None, lease_s=20):
        own = {
            "AWS_ENDPOINT_URL": (relay or self._s3).url,
            "SHADOWLOOP_CACHE": str(self._folder / f"cache-{time.time_ns()}"),
            "SHADOWLOOP_LEASE_S": str(lease_s),
        }
        for name, value in {**self._s3.environment, **own}.items():
            self._monkeypatch.setenv(name, value)
        return Store.create(self.place)

    def keys(self, folder):
        listed = self._s3.client.list_objects_v2(
            Bucket=self._s3.bucket, Prefix=f"{self.prefix}/{folder}/"
        )
        return [stored["Key"] for stored in listed.get("Contents", ())]

    def segments(self):
        return [key for key in self.keys("derived") if key.endswith(".tar")]


@pytest.fixture
def machines(s3, tmp_path, monkeypatch):
    return Machines(s3, tmp_path, monkeypatch)


@pytest.fixture
def relay(s3):
    with Relay(s3.port) as relay:
        yield relay


def fact(body):
    return Fact("span", "t", "t", 0, [body], b"envelope")


def bodies(store):
    reader = FactReader(store)
    return sorted(
        fact.body for _, facts in reader.new_files({}, reader.watermarks()) for fact in facts
    )


def is_taken_by(store, name):
    try:
        with store.lock(name).acquire(blocking=False):
            return True
    except Timeout:
        return False


def test_real_runs_give_the_report_of_a_folder_on_a_machine_that_never_saw_them(
    machines, workspace, data
):
    files = sorted(data.glob("*airline*.jsonl*"))
    assert files
    import_files(workspace.store, files)
    machines.open()
    shadowloop("import", *files, "--store", machines.place)

    machines.open()
    remote, local = sl.open(machines.place), sl.open(workspace.store.root)

    for view in ("steps", "tool_calls", "comparisons", "findings"):
        query = f"FROM {view} ORDER BY ALL"
        assert remote.sql(query).equals(local.sql(query))
    assert remote.report()["pass_k"].equals(local.report()["pass_k"])
    assert len(remote.runs()) >= 200


def test_readers_miss_nothing_while_writers_on_three_machines_commit_and_compact(machines):
    acknowledged = []

    def write(store):
        with FactWriter(store) as writer:
            for number in range(12):
                body = f"{writer.name} {number}".encode()
                writer.commit([fact(body)])
                acknowledged.append(body)
                writer.tidy()
            together.wait()

    stores, reader = [machines.open() for _ in range(3)], machines.open()
    together = threading.Barrier(3, timeout=120)
    with ThreadPoolExecutor() as pool:
        writing = [pool.submit(write, store) for store in stores]
        while not all(future.done() for future in writing):
            promised, seen = set(acknowledged), bodies(reader)
            assert promised <= set(seen)
            assert len(seen) == len(set(seen))
        for pending in writing:
            pending.result()

    assert len(set(bodies(reader))) == 36
    assert len(machines.keys("facts")) == 4  # a file for each writer, and the store's mark
    # A copy that was fetched a moment ago is dropped only by a later listing.
    eventually(lambda: bodies(reader) and len(list((reader.root / "facts").iterdir())) == 3)


def test_a_compaction_between_two_pages_of_a_listing_hides_nothing(machines, monkeypatch):
    monkeypatch.setattr(bucket, "_KEYS_A_PAGE", 3)
    written = [b"%d" % number for number in range(6)]
    reader = machines.open()
    with FactWriter(machines.open()) as writer:
        for body in written:
            writer.commit([fact(body)])
        events = reader.backend._bucket._client.meta.events
        events.register("after-call.s3.ListObjectsV2", lambda **_: writer.tidy())

        assert FactReader(reader).watermarks() == {"w0": 6}
        assert bodies(reader) == written


def test_only_so_many_bytes_of_facts_are_kept_on_disk(machines, monkeypatch):
    monkeypatch.setattr(backend, "_MAX_BYTES_OF_FILES", 13 * 2**20)
    written = [random.Random(seed).randbytes(6 * 2**20) for seed in range(3)]
    with FactWriter(machines.open()) as writer:
        for body in written:
            writer.commit([fact(body)])

    reader = machines.open()
    assert bodies(reader) == sorted(written)
    assert len(list((reader.root / "facts").iterdir())) == 2


def test_a_lock_has_one_holder_at_a_time(machines):
    def count(store):
        for _ in range(5):
            with store.lock("counter"):
                before = int(store.backend.read("counter.txt"))
                store.backend.write("counter.txt", str(before + 1).encode())

    stores = [machines.open() for _ in range(4)]
    stores[0].backend.write("counter.txt", b"0")
    with ThreadPoolExecutor() as pool:
        list(pool.map(count, stores))

    assert stores[0].backend.read("counter.txt") == b"20"


def test_a_lock_is_kept_while_it_is_renewed_and_through_an_outage_that_nobody_used(machines, relay):
    holder, other = machines.open(relay, lease_s=2), machines.open()
    with holder.lock("duty") as lock:
        time.sleep(4.5)
        assert not is_taken_by(other, "duty")

        relay.cut()
        time.sleep(2)
        with pytest.raises(OSError, match=machines.place) as unknown:
            lock.check()
        assert not isinstance(unknown.value, LockLost)

        relay.restore()
        lock.check()
        assert not is_taken_by(other, "duty")
    assert is_taken_by(other, "duty")


def test_a_commit_that_arrives_after_its_name_was_taken_is_not_acknowledged(
    machines, relay, monkeypatch
):
    slow, other = machines.open(relay, lease_s=1), machines.open()
    publish = slow.backend.publish

    def overtaken(name):
        relay.cut()
        eventually(lambda: is_taken_by(other, "w0"), pause_s=0.2)
        with FactWriter(other) as heir:
            heir.commit([fact(b"heir 1")])
            heir.commit([fact(b"heir 2")])
            heir.tidy()  # which frees the name of the file that is on its way
        relay.restore()
        publish(name)

    with FactWriter(slow) as writer:
        writer.commit([fact(b"first")])
        with monkeypatch.context() as patch:
            patch.setattr(slow.backend, "publish", overtaken)
            with pytest.raises(LockLost):
                writer.commit([fact(b"late")])
        writer.commit([fact(b"late")])

    assert bodies(other) == [b"first", b"heir 1", b"heir 2", b"late"]


def test_an_assembler_that_was_replaced_writes_nothing(machines, relay, workspace):
    slow, other = machines.open(relay, lease_s=1), machines.open()
    warehouse = Warehouse(slow, load_config(None))
    import_files(other, [workspace.write(transcript(case="a"))])

    with Assembler(warehouse) as assembler:
        relay.cut()
        assert list(sl.open(machines.place).runs()["case_id"]) == ["a"]
        import_files(other, [workspace.write(transcript(case="b"))])
        relay.restore()
        with pytest.raises(LockLost):
            assembler.assemble(FactReader(slow).watermarks())

    assert len(machines.segments()) == 1
    assert sorted(sl.open(machines.place).runs()["case_id"]) == ["a", "b"]


def test_a_commit_whose_answer_was_lost_does_not_block_the_next(machines, monkeypatch):
    store = machines.open()
    publish = store.backend.publish

    def unanswered(name):
        publish(name)
        raise TimeoutError

    with FactWriter(store) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(store.backend, "publish", unanswered)
            with pytest.raises(TimeoutError):
                writer.commit([fact(b"a")])
        writer.commit([fact(b"b")])

    assert bodies(store) == [b"a", b"b"]


def test_a_write_that_is_retried_into_its_own_first_attempt_succeeds(machines, monkeypatch):
    store, put = machines.open(), Bucket._put

    def twice(*arguments, **options):
        put(*arguments, **options)
        return put(*arguments, **options)

    monkeypatch.setattr(Bucket, "_put", twice)
    with store.lock("duty") as lock:
        lock.check()
        assert not is_taken_by(store, "duty")


def test_a_service_that_ignores_conditions_is_refused(machines, monkeypatch):
    put = Bucket._put
    monkeypatch.setattr(Bucket, "_put", lambda self, name, body, **_: put(self, name, body))

    with pytest.raises(StoreError, match="ignores conditional writes"):
        machines.open()


def test_a_folder_that_is_copied_into_a_bucket_opens_there(machines, s3, workspace):
    workspace.add_transcripts(transcript(case="a"))
    for file in [*workspace.facts.iterdir(), *(workspace.store.root / "locks").iterdir()]:
        key = f"{machines.prefix}/{file.parent.name}/{file.name}"
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=file.read_bytes())

    import_files(machines.open(), [workspace.write(transcript(case="b"))])

    assert sorted(sl.open(machines.place).runs()["case_id"]) == ["a", "b"]


def test_tables_with_a_segment_missing_are_rebuilt(machines, s3, workspace):
    store = machines.open()
    with Assembler(Warehouse(store, load_config(None))) as assembler:
        for case in "ab":
            import_files(store, [workspace.write(transcript(case=case))])
            assembler.assemble(FactReader(store).watermarks())
    first, _ = machines.segments()
    s3.client.delete_object(Bucket=s3.bucket, Key=first)

    assert sorted(sl.open(machines.place).runs()["case_id"]) == ["a", "b"]


def test_a_download_outlives_a_sweep_in_the_same_process(machines, workspace, monkeypatch):
    import_files(machines.open(), [workspace.write(transcript(case="a"))])
    assert len(sl.open(machines.place).runs()) == 1
    segments = unchecked(Warehouse(machines.open(), load_config(None)))
    keep = backend.LocalCopies.keep

    def swept_first(*arguments):
        segments.sweep(grace_s=0)
        keep(*arguments)

    monkeypatch.setattr(backend.LocalCopies, "keep", swept_first)

    assert segments.read(lambda tables: tables.sql("FROM stored.runs").shape[0]) == 1


def test_a_damaged_lease_is_lost_by_its_holder_and_free_after_a_term(machines):
    holder, other = machines.open(lease_s=1), machines.open(lease_s=1)
    with holder.lock("duty") as lock:
        other.backend.write("locks/duty.lock", b'{"holder": "half')

        eventually(lambda: is_taken_by(other, "duty"))
        with pytest.raises(LockLost):
            lock.check()


def test_a_damaged_segment_is_rebuilt_and_a_damaged_copy_is_fetched_again(machines, s3, workspace):
    import_files(machines.open(), [workspace.write(transcript())])
    sl.open(machines.place).runs()
    [key] = machines.segments()
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"not an archive")

    store = machines.open()
    assert len(sl.open(machines.place).runs()) == 1

    [copy] = store.root.glob("derived/*/*/runs.parquet")
    copy.write_bytes(b"")
    sound = s3.client.head_object(Bucket=s3.bucket, Key=key)["ETag"]
    assert len(sl.open(machines.place).runs()) == 1
    assert s3.client.head_object(Bucket=s3.bucket, Key=key)["ETag"] == sound


def test_a_damaged_object_is_named_by_its_address(machines, s3, workspace):
    import_files(machines.open(), [workspace.write(transcript())])
    key = machines.keys("facts")[-1]
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"not Parquet")

    with pytest.raises(StoreError, match=f"s3://{s3.bucket}/{key} is damaged"):
        sl.open(machines.place).runs()


@pytest.mark.parametrize(
    ("place", "variables", "said"),
    [
        ("s3://shadowloop/unused", {}, "there is no store at s3://shadowloop/unused"),
        ("s3://absent/x", {}, "cannot open the store at s3://absent/x: S3 answered NoSuchBucket"),
        ("s3://shadowloop/x", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://shadowloop/x", {"AWS_ENDPOINT_URL": "no address"}, "Invalid endpoint"),
        ("s3://shadowloop/x", {"SHADOWLOOP_LEASE_S": "soon"}, "takes a number of seconds"),
        ("s3://", {}, "is not s3://bucket/prefix"),
        ("gs://bucket/x", {}, "a folder or s3://bucket/prefix"),
    ],
)
def test_a_store_that_cannot_be_opened_says_why(machines, monkeypatch, place, variables, said):
    machines.open()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with pytest.raises(sl.ShadowloopError, match=said):
        sl.open(place)


def test_space_around_an_address_names_no_other_store(machines):
    machines.open()

    assert Store.open(f" {machines.place}/\r").place == machines.place


def test_the_gate_holds_while_s3_is_away(machines, relay):
    machines.open(relay)
    relay.cut()

    done = shadowloop(
        *("gate", "--agent", "a", "--candidate", "c", "--json"),
        env={**os.environ, "SHADOWLOOP_STORE": machines.place},
        status=3,
    )

    assert "Could not connect" in json.dumps(json.loads(done.stdout)["reasons"])


def test_a_write_that_meets_a_conflict_is_made_again(machines):
    store = machines.open()
    conflicts = [b"<Error><Code>ConditionalRequestConflict</Code></Error>"] * 2

    def conflict(request, **_):
        if conflicts and request.url.endswith(".parquet"):
            request.body.read()
            return AWSResponse(
                request.url,
                409,
                {},
                HTTPResponse(io.BytesIO(conflicts.pop()), preload_content=False),
            )
        return None

    store.backend._bucket._client.meta.events.register("before-send.s3.PutObject", conflict)
    with FactWriter(store) as writer:
        writer.commit([fact(b"kept")])

    assert (conflicts, bodies(machines.open())) == ([], [b"kept"])


def test_a_segment_is_unpacked_inside_its_own_folder(machines, s3):
    backend, packed = machines.open().backend, io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    key = f"{machines.prefix}/derived/odd/segment.tar"
    s3.client.put_object(Bucket=s3.bucket, Key=key, Body=packed.getvalue())

    [entry] = backend.listing("derived/odd")

    assert [backend.fetch(entry) / "outside"] == list(backend.root.rglob("outside"))


def test_a_query_of_tables_that_are_up_to_date_takes_two_listings(machines, workspace):
    import_files(machines.open(), [workspace.write(transcript())])
    catch_up(Warehouse(machines.open(), load_config(None)))
    warehouse, asked = Warehouse(machines.open(), load_config(None)), []
    catch_up(warehouse)
    events = warehouse.store.backend._bucket._client.meta.events
    events.register("after-call.s3", lambda model, **_: asked.append(model.name))

    catch_up(warehouse)

    assert asked == ["ListObjectsV2"] * 2


def test_copies_of_tables_that_are_no_longer_read_go_with_their_objects(machines, workspace):
    import_files(machines.open(), [workspace.write(transcript())])
    earlier = Warehouse(machines.open(), load_config(None))
    catch_up(earlier)
    copied = earlier.store.root / earlier.segments.folder
    assert list(copied.iterdir())
    for key in machines.keys(earlier.segments.folder):
        machines._s3.client.delete_object(Bucket=machines._s3.bucket, Key=key)
    time.sleep(0.1)  # the very newest copies are spared

    FactReader(Store.open(machines.place)).watermarks()

    assert list(copied.iterdir()) == []


def test_an_upload_that_timed_out_cannot_arrive_later(machines, monkeypatch):
    backend, delayed = machines.open().backend, []
    client = backend._bucket._client
    complete = client.complete_multipart_upload

    def time_out(**request):
        delayed.append(request)
        raise ReadTimeoutError(endpoint_url="")

    monkeypatch.setattr(client, "complete_multipart_upload", time_out)
    with backend.lock("notes") as lock, pytest.raises(OSError, match="timeout"):
        backend.write("notes/late.txt", b"late", lock)

    with pytest.raises(client.exceptions.NoSuchUpload):
        complete(**delayed[0])
    assert machines.keys("notes") == []


def test_an_upload_that_is_retried_into_its_own_first_attempt_succeeds(machines, monkeypatch):
    backend = machines.open().backend
    client = backend._bucket._client
    complete = client.complete_multipart_upload
    monkeypatch.setattr(
        client, "complete_multipart_upload", lambda **asked: complete(**asked) and complete(**asked)
    )

    with backend.lock("notes") as lock:
        backend.draft("notes/once.txt").write_bytes(b"once")
        backend.publish("notes/once.txt", lock=lock)

    assert backend.read("notes/once.txt") == b"once"
