"""This file is also the program that is tested, on a small file system in its own namespace."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import httpx
import pytest

from shadowloop.records.errors import StoreError
from shadowloop.server.app.serve import run_server
from shadowloop.server.config.root import parse_config
from shadowloop.server.pipeline import assembler
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store
from tests.support import otlp
from tests.support.processes import eventually
from tests.support.removal import facts_of, turn_spans
from tests.support.workspace import unchecked


def test_a_disk_that_fills_up_and_one_that_is_read_only(confinement, tmp_path):
    done = subprocess.run(
        ["unshare", "-Urm", sys.executable, "-m", __name__, tmp_path],
        cwd=Path(__file__).parents[4],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert "cannot write to the store: [Errno 28] No space left on device" in done.stderr


def tables(disk, **settings):
    return Warehouse(Store.open(disk / "store"), parse_config(settings))


def chats(warehouse):
    catch_up(warehouse)
    return sorted(
        run["case_id"] for run in unchecked(warehouse).look_up("runs", "source", ["live"])
    )


def a_full_disk_is_a_refusal_with_its_cause_until_there_is_room(disk):
    warehouse = tables(disk)
    with run_server(warehouse, 0, roles=frozenset({"ingest"})) as url:

        def send(chat):
            return httpx.post(f"{url}/v1/traces", json=otlp.request(*turn_spans(chat)), timeout=60)

        def health():
            return httpx.get(f"{url}/healthz", timeout=60).text

        assert send("before").status_code == 200
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(2**21))
        refusal = send("refused")
        with pytest.raises(OSError, match=f"No space left on device: '{disk}/store"):
            catch_up(warehouse)

        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        for said in (refusal.text, health()):
            assert "No space left on device" in said
        assert str(disk) not in health()

        (disk / "filler").unlink()
        assert send("after").status_code == 200
        assert chats(warehouse) == ["after", "before"]
        eventually(lambda: health() == "ok\n")
    assert warehouse.missing() == list(disk.rglob(".*")) == []


def a_reader_fails_while_the_assembler_of_another_process_has_no_room(disk):
    served, filler = tables(disk), disk / "filler"
    with FactWriter(served.store) as writer:
        writer.commit(facts_of(*turn_spans("unassembled")))
    with contextlib.suppress(OSError):
        filler.write_bytes(bytes(2**21))
    os.truncate(filler, filler.stat().st_size - 4096)  # too little for a segment
    with (
        Assembler(served),
        mock.patch.object(assembler, "AFTER_ERROR_S", 0),
        pytest.raises(OSError, match="is full, so new facts are not assembled"),
    ):
        chats(tables(disk))
    filler.unlink()
    assert chats(tables(disk)) == ["after", "before", "unassembled"]


def a_read_only_store_is_read_if_its_tables_are_current_and_else_says_why_not(disk):
    assert chats(tables(disk)) == ["after", "before", "unassembled"]
    with pytest.raises(StoreError, match=r"cannot be written.*Read-only.*Use a copy"):
        catch_up(tables(disk, agents={"support": {"read_tools": ["refund"]}}))


if __name__ == "__main__":
    mounted = Path(sys.argv[1])
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", mounted], check=True)
    Store.create(mounted / "store")
    a_full_disk_is_a_refusal_with_its_cause_until_there_is_room(mounted)
    a_reader_fails_while_the_assembler_of_another_process_has_no_room(mounted)
    subprocess.run(["mount", "-o", "remount,ro", mounted], check=True)
    a_read_only_store_is_read_if_its_tables_are_current_and_else_says_why_not(mounted)
