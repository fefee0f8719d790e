"""What `serve` does to stay quick and small when its store is not."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest

from shadowloop.server.analytics.queries import SERVED_MB, limit_memory, with_tables
from shadowloop.server.retention.erasure import erase
from shadowloop.server.web import cache
from tests.support import shadowed
from tests.support.pages import served
from tests.support.processes import eventually

DATED = "This is the page as of"
KILLED_IN_A_QUERY = """
import os, pathlib, sys
from shadowloop.server.analytics.queries import SERVED_MB, limit_memory, with_tables
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.config.file import load_config
from shadowloop.server.storage.store import Store

def fill(connection):
    connection.execute("CREATE TEMP TABLE big AS FROM range(?)", [SERVED_MB * 150_000])
    os.kill(os.getpid(), 9)

warehouse = Warehouse(Store.create(pathlib.Path(sys.argv[1])), load_config(None))
limit_memory(warehouse)
with_tables(warehouse, ["runs"], fill)
"""


def add_chat(workspace, name):
    differs = shadowed.Turn((shadowed.WRITE,), shadowed.Answer(((f"tool_of_{name}", {}),)))
    shadowed.add_conversations(workspace, [[differs]], name=name)


def test_a_slow_page_is_shown_as_it_was_until_renewed_but_never_after_an_erasure(
    workspace, monkeypatch
):
    add_chat(workspace, "first")
    with served(workspace.warehouse) as client:

        def page():
            return client.get("/rollout?agent=support&candidate=v2").raise_for_status().text

        assert DATED not in page() + page()

        monkeypatch.setattr(cache, "LARGE_BYTES", 1)
        assert DATED not in page()
        add_chat(workspace, "second")
        kept = page()
        assert DATED in kept and "tool_of_first" in kept and "tool_of_second" not in kept
        eventually(lambda: "tool_of_second" in page(), timeout_s=120)

        erase(workspace.warehouse, conversations=["second-0-0"])
        assert "tool_of_second" not in page()


def test_a_kept_page_is_not_shown_after_an_erasure_under_another_configuration(
    workspace, monkeypatch
):
    monkeypatch.setattr(cache, "LARGE_BYTES", 1)
    add_chat(workspace, "first")
    add_chat(workspace, "second")
    with served(workspace.warehouse) as client:
        assert "tool_of_second" in client.get("/report").text

        workspace.configure(shadowed.AGENT)
        erase(workspace.warehouse, conversations=["second-0-0"])
        page = client.get("/report").text
        assert "tool_of_first" in page and "tool_of_second" not in page


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def test_rows_beyond_a_served_querys_memory_go_to_a_scratch_folder_that_is_deleted(
    workspace, scratch
):
    def fill(connection):
        connection.execute("CREATE TEMP TABLE big AS FROM range(?)", [SERVED_MB * 150_000])
        return list(scratch.rglob("*.tmp"))

    assert not with_tables(workspace.warehouse, ["runs"], fill)
    limit_memory(workspace.warehouse)
    assert with_tables(workspace.warehouse, ["runs"], fill)
    assert not list(scratch.iterdir())


def test_a_killed_querys_rows_are_private_and_the_next_query_deletes_them(workspace, scratch):
    command = [sys.executable, "-c", KILLED_IN_A_QUERY, workspace.folder / "other"]
    killed = subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)})
    assert killed.returncode == -signal.SIGKILL
    [left] = scratch.iterdir()
    assert list(left.rglob("*.tmp")) and not left.stat().st_mode & 0o077

    workspace.rows("FROM runs")
    assert not list(scratch.iterdir())


def test_a_query_needs_no_scratch_folder_if_it_fits(workspace, scratch):
    scratch.rmdir()
    assert workspace.value("SELECT count(*) FROM runs") == 0


def test_a_served_query_that_cannot_spill_is_given_more_memory(workspace):
    count = SERVED_MB * 150_000  # of 8 bytes each
    limit_memory(workspace.warehouse)
    query = "SELECT len(list(range)) FROM range(?)"
    found = with_tables(
        workspace.warehouse,
        ["runs"],
        lambda connection: connection.execute(query, [count]).fetchone(),
    )
    assert found == (count,)
