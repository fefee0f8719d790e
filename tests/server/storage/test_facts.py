import os
import random
import shutil
import tempfile
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.errors import StoreError
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.pipeline.assembler import accept_missing_facts
from shadowloop.server.storage import fact_file, fact_writer
from shadowloop.server.storage.fact_reader import FactLocation, FactReader
from shadowloop.server.storage.fact_writer import Committer, FactWriter
from shadowloop.server.storage.store import Store
from tests.support.chats import transcript
from tests.support.examples import example_count


def fact(body, trace="t", time_ns=0):
    return Fact("span", trace, trace, time_ns, split_body(body), b"envelope")


def bodies(store, done=None):
    reader = FactReader(store)
    files = reader.new_files(done or {}, reader.watermarks())
    return sorted(stored.body for _, facts in files for stored in facts)


BODY = st.lists(st.sampled_from([b"role", b"ro", b"le", b"\x00", b"text"]), max_size=6).map(
    b"".join
)
COMMIT = st.lists(st.tuples(BODY, st.sampled_from("abc")), min_size=1, max_size=4)


@settings(max_examples=example_count(30))
@given(st.lists(st.tuples(COMMIT, st.booleans()), min_size=1, max_size=6), st.integers(0, 6))
def test_compaction_changes_nothing_that_a_reader_sees(commits, done):
    with tempfile.TemporaryDirectory() as folder:
        store = Store.create(Path(folder))
        with FactWriter(store) as writer:
            for facts, compact in commits:
                writer.commit(fact(*fields) for fields in facts)
                if compact:
                    writer.tidy()

        assert bodies(store, {"w0": done}) == sorted(
            body for facts, _ in commits[done:] for body, _ in facts
        )
        places = [FactLocation("w0", number + 1) for number in range(len(commits))]
        assert sorted(
            stored.body for stored in FactReader(store).of_traces({"a": places})
        ) == sorted(body for facts, _ in commits for body, trace in facts if trace == "a")


def test_facts_survive_being_spread_over_row_groups(workspace, monkeypatch):
    monkeypatch.setattr(fact_file, "_ROW_GROUP_BYTES", 50)
    written = [fact(b"same role %d" % number, f"t{number // 3}") for number in range(60)]
    workspace.commit(written)

    assert pq.ParquetFile(next(workspace.facts.iterdir())).num_row_groups > 5
    assert bodies(workspace.store) == sorted(stored.body for stored in written)
    assert len(list(FactReader(workspace.store).of_traces({"t7": [FactLocation("w0", 1)]}))) == 3


def test_a_commit_is_synced_renamed_and_its_folder_synced_in_that_order(workspace, monkeypatch):
    synced = []
    real = os.fsync

    def fsync(descriptor):
        names = [path.name[0] for path in workspace.facts.iterdir()]
        synced.append((os.fstat(descriptor).st_ino == workspace.facts.stat().st_ino, names))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    workspace.commit([fact(b"x")])

    assert synced == [(False, ["."]), (True, ["w"])]


def test_a_crash_in_mid_compaction_leaves_each_fact_once(workspace, tmp_path):
    for body in (b"a", b"b"):
        workspace.commit([fact(body)])
    shutil.copytree(workspace.facts, tmp_path / "before")
    with FactWriter(workspace.store) as writer:
        writer.tidy()
    shutil.copytree(tmp_path / "before", workspace.facts, dirs_exist_ok=True)
    (workspace.store.root / "facts" / ".w0-0000000003-0000000003.parquet.draft").write_bytes(
        b"half"
    )

    assert bodies(workspace.store) == [b"a", b"b"]
    workspace.commit([fact(b"c")])
    assert sorted(path.name for path in workspace.facts.iterdir()) == [
        "w0-0000000001-0000000002.parquet",
        "w0-0000000003-0000000003.parquet",
    ]


def test_readers_miss_nothing_while_two_writers_commit_and_compact(workspace):
    acknowledged = []

    def write(writer):
        with writer:
            for number in range(60):
                body = f"{writer.name} {number}".encode()
                writer.commit([fact(body)])
                acknowledged.append(body)
                writer.tidy()

    threads = [
        threading.Thread(target=write, args=(FactWriter(workspace.store),)) for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        promised, seen = set(acknowledged), bodies(workspace.store)
        assert promised <= set(seen)
        assert len(seen) == len(set(seen))
    assert len(bodies(workspace.store)) == 120


def test_a_failed_commit_is_reported_and_the_next_one_works(workspace, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with FactWriter(workspace.store) as writer, Committer(writer) as committer:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            assert isinstance(committer.submit([fact(b"lost")]).exception(), OSError)
        committer.submit([fact(b"kept")]).result()

    assert bodies(workspace.store) == [b"kept"]


def test_a_repeated_history_is_stored_once(workspace):
    chance = random.Random(0)
    messages = [
        b'{"role":"tool","content":"%s"},' % chance.randbytes(2_000).hex().encode()
        for _ in range(300)
    ]
    with FactWriter(workspace.store) as writer:
        for first in range(0, 300, 10):
            writer.commit(
                fact(b"".join(messages[: step + 1]), time_ns=step)
                for step in range(first, first + 10)
            )
        writer.tidy()

    random_bytes = 300 * 2_000
    assert sum(path.stat().st_size for path in workspace.facts.iterdir()) < 1.5 * random_bytes


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-30], lambda data: data[:20] + b"\xff" * 8 + data[28:]],
    ids=["cut", "flipped"],
)
def test_a_damaged_file_is_named(workspace, damage):
    workspace.add_transcripts(transcript())
    [path] = workspace.facts.iterdir()
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(StoreError, match=f"{path.name} is damaged"):
        workspace.rows("FROM runs")


def test_a_file_from_a_later_format_is_refused(workspace):
    workspace.add_transcripts(transcript())
    [path] = workspace.facts.iterdir()
    pq.write_table(pq.read_table(path).replace_schema_metadata({"shadowloop.format": "3"}), path)

    with pytest.raises(StoreError, match=r"format 3.*upgrade"):
        workspace.rows("FROM runs")


def test_the_views_follow_a_file_that_is_taken_out_and_put_back(workspace, tmp_path):
    workspace.add_transcripts(transcript(case="a"))
    assert workspace.rows("SELECT case_id FROM runs") == [("a",)]
    [path] = workspace.facts.iterdir()
    path.rename(tmp_path / "aside")

    workspace.add_transcripts(transcript(case="b"))
    accept_missing_facts(workspace.warehouse)
    assert workspace.rows("SELECT case_id FROM runs") == [("b",)]
    [note] = workspace.report()["notes"]
    assert note.startswith("fact files are missing: commits 1 to 1 of writer w0; ")

    (tmp_path / "aside").rename(path)
    assert workspace.rows("SELECT case_id FROM runs ORDER BY 1") == [("a",), ("b",)]


def test_files_too_large_to_hold_at_once_are_merged_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(fact_writer, "_MERGE_BYTES", 35_000)
    store = Store.create(tmp_path)
    sent = sorted(random.Random(number).randbytes(10_000) for number in range(7))
    with FactWriter(store) as writer:
        for body in sent:
            writer.commit([fact(body)])

        assert writer.compact(idle=True)
        held = [(file.first, file.last) for file in fact_writer.live_files(store, writer.name)]
        assert held == [(1, 3), (4, 6), (7, 7)]
        writer.tidy()

        assert len(fact_writer.live_files(store, writer.name)) == 1
    assert bodies(store) == sent
