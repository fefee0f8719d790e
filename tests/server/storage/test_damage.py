"""Each kind of file is cut, emptied, deleted and changed."""

import contextlib
import shutil

import pytest

from shadowloop.records.errors import DamageError, StoreError
from shadowloop.server.alerts.state import edit_alert_state, read_alert_state
from shadowloop.server.analytics.queries import with_views
from shadowloop.server.app.serve import run_server
from shadowloop.server.pipeline.assembler import Assembler, accept_missing_facts, rebuild
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention import expiry
from shadowloop.server.retention.erasure import erase
from shadowloop.server.storage import local
from shadowloop.server.storage.fact_file import FactFile
from shadowloop.server.storage.fact_writer import FactWriter, live_files
from shadowloop.server.storage.segments import DamagedTables
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store
from tests.support.removal import assemble, facts_of, turn_spans
from tests.support.workspace import unchecked

CHATS = "SELECT conversation_id, steps, tool_calls, input_tokens FROM runs ORDER BY 1"


def flipped(content, at, bit=1):
    return content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :]


def flip(path):
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 3))


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def empty(path):
    path.write_bytes(b"")


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def add(workspace, *chats):
    """A commit and a segment for each."""
    for chat in chats:
        workspace.commit(facts_of(*turn_spans(chat)))
        assemble(workspace.warehouse)


def whole(*chats):
    return [(chat, 1, 1, 9) for chat in chats]


@pytest.mark.parametrize("damage", [flip, cut, empty, delete])
@pytest.mark.parametrize("name", ["runs.parquet", "index.parquet", "state.json", "checksums.json"])
def test_damaged_tables_are_rebuilt(workspace, name, damage):
    add(workspace, "a", "b")
    damage(sorted(workspace.tables.glob(f"*/{name}"))[-1])

    assert workspace.rows(CHATS) == whole("a", "b")


@pytest.mark.parametrize("number", range(3))
def test_a_lost_segment_is_made_again(workspace, number):
    add(workspace, "a", "b", "c")
    delete(sorted(workspace.tables.glob("batch-*"))[number])

    assert workspace.rows(CHATS) == whole("a", "b", "c")


def test_a_merge_gives_damaged_rows_no_sound_checksum(workspace):
    add(workspace, "a", "b")
    first, second = sorted(workspace.tables.glob("*/runs.parquet"))
    shutil.copyfile(first, second)

    with Assembler(workspace.warehouse) as assembler, pytest.raises(StoreError, match="is damaged"):
        assembler.tidy(idle=True, grace_s=0)

    assert workspace.rows(CHATS) == whole("a", "b")


def test_a_server_rebuilds_the_tables_that_a_reader_finds_damaged(workspace, caplog):
    add(workspace, "a")
    with run_server(workspace.warehouse, 0, roles=frozenset({"assemble"})):
        [file] = workspace.tables.glob("*/runs.parquet")
        flip(file)

        assert workspace.rows(CHATS) == whole("a")
    assert f"{file.parent} is damaged: the checksum of runs.parquet" in caplog.text


def read_runs(segments):
    with contextlib.suppress(DamagedTables):
        segments.look_up("runs", "source", ["live"])


def sweep(segments):
    segments.sweep(grace_s=0)


def clear(segments):
    segments.clear()


@pytest.mark.parametrize("rival", [read_runs, sweep, clear])
def test_damage_is_mended_whatever_others_do_while_a_reader_marks_it(workspace, monkeypatch, rival):
    add(workspace, "a")
    flip(*workspace.tables.glob("*/runs.parquet"))
    segments, publish, rivals = unchecked(workspace.warehouse), local.publish, [rival]

    def publish_after_the_rival(path):
        if rivals:
            rivals.pop()(segments)
        publish(path)

    monkeypatch.setattr(local, "publish", publish_after_the_rival)
    read_runs(segments)

    assert (rivals, segments.state()) == ([], {})
    assert workspace.rows(CHATS) == whole("a")


@pytest.mark.parametrize("commits_redone", [0, 1])
def test_a_query_that_meets_a_rebuild_has_every_run(workspace, commits_redone):
    add(workspace, "a", "b")
    rebuilds = [{"w0": commits_redone}]

    class Turn(contextlib.nullcontext):
        def __enter__(self):
            if rebuilds:
                workspace.warehouse.segments.clear()
                with Assembler(workspace.warehouse) as assembler:
                    assembler.assemble(rebuilds.pop())

    found = with_views(workspace.warehouse, lambda views: views.sql(CHATS).fetchall(), Turn())

    assert (rebuilds, found) == ([], whole("a", "b"))


@pytest.mark.parametrize("damage", [flip, cut, empty])
def test_a_damaged_fact_file_is_not_merged_and_can_be_moved_out(workspace, damage):
    add(workspace, "a", "b", "c")
    files = sorted(workspace.facts.iterdir())
    damage(files[1])

    with pytest.raises(StoreError, match=f"{files[1]} is damaged.* move it out"):
        expiry.compact(workspace.warehouse)
    assert sorted(workspace.facts.iterdir()) == files

    files[1].unlink()
    add(workspace, "d")
    accept_missing_facts(workspace.warehouse)
    expiry.compact(workspace.warehouse)
    assert workspace.rows(CHATS) == whole("a", "c", "d")
    assert "missing: commits 2 to 2 of writer w0" in workspace.report()["notes"][0]


def test_no_change_to_a_fact_file_goes_unnamed(workspace):
    workspace.commit(facts_of(*turn_spans("a")))
    [path], [held] = workspace.facts.iterdir(), live_files(workspace.store, "w0")
    sound = path.read_bytes()

    for at in range(len(sound)):
        path.write_bytes(flipped(sound, at, 1 << at % 8))
        with pytest.raises(DamageError, match=f"{path.name} is damaged"):
            FactFile(workspace.store.backend, held)


def test_the_loss_of_the_newest_fact_file_is_named_too(workspace):
    add(workspace, "a", "b")
    max(workspace.facts.iterdir()).unlink()

    assert accept_missing_facts(workspace.warehouse) == ["2 to 2 of writer w0"]
    assert workspace.rows(CHATS) == whole("a")
    rebuild(workspace.warehouse)
    add(workspace, "c")
    assert workspace.warehouse.missing() == ["2 to 2 of writer w0"]


def test_who_waits_for_a_server_is_told_of_the_file_that_holds_it_up(workspace, monkeypatch):
    monkeypatch.setattr("shadowloop.server.storage.tasks.AFTER_ERROR_S", 0.05)
    for chat in "ab":
        workspace.commit(facts_of(*turn_spans(chat)))
    damaged = min(workspace.facts.iterdir())
    cut(damaged)
    served = Warehouse(Store.open(workspace.store.root), workspace.warehouse.config)

    with run_server(served, 0, roles=frozenset({"assemble"})):
        with pytest.raises(StoreError, match=f"{damaged} is damaged"):
            workspace.rows(CHATS)
        [said] = served.store.health.messages(served.store.place)
        assert said.startswith(f"assembly is held up: facts/{damaged.name} is damaged")


def test_no_change_to_a_note_passes_for_its_content(workspace):
    backend, path = workspace.store.backend, workspace.store.root / "note.json"
    write_state(backend, path.name, b'{"until":[12,"ab"]}')
    sound = path.read_bytes().rstrip()
    changed = [flipped(sound, at, 1 << bit) for at in range(len(sound)) for bit in range(8)]

    for content in [*changed, *(sound[:length] for length in range(len(sound)))]:
        path.write_bytes(content)
        with pytest.raises(StoreError, match=r"note\.json (is damaged\. Mend it|has format)"):
            read_state(backend, path.name, bytes, "Mend it.")


@pytest.mark.parametrize("pattern", ["erased.json", "first-seen-*"])
def test_a_damaged_note_of_removals_is_named_and_can_be_deleted(workspace, pattern):
    add(workspace, "a", "b")
    erase(workspace.warehouse, conversations=["a"])
    [note] = workspace.store.root.glob(f"removals/{pattern}")
    flip(note)
    delete(workspace.tables)
    workspace.configure("")

    with pytest.raises(DamageError, match=f"{note} is damaged.*[Dd]elete it"):
        workspace.rows(CHATS)
    note.unlink()
    assert workspace.rows(CHATS) == whole("b")


def test_the_alerts_of_a_later_release_are_refused_and_left_alone(workspace):
    later = b'{"format":2,"alerts":"in a form that is not known yet"}'
    workspace.store.backend.write("alerts/state.json", later)

    with pytest.raises(StoreError, match=r"state\.json has format 2.*upgrade"):
        read_alert_state(workspace.store)
    with pytest.raises(StoreError, match="has format 2"), edit_alert_state(workspace.store):
        pass
    assert workspace.store.backend.read("alerts/state.json") == later


def test_two_writers_do_not_share_a_name_once_the_locks_are_deleted(workspace):
    with FactWriter(workspace.store) as one:
        one.commit(facts_of(*turn_spans("a")))
        delete(workspace.store.root / "locks")
        with FactWriter(workspace.store) as other:
            other.commit(facts_of(*turn_spans("b")))
            one.commit(facts_of(*turn_spans("c")))

            assert one.name != other.name
    assert workspace.rows(CHATS) == whole("a", "b", "c")
