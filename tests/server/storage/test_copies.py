"""Local copies of a bucket's files, which an erasure on another machine cannot reach."""

import subprocess
import sys

import pytest

from shadowloop.server.storage.s3.backend import LocalCopies
from tests.support.removal import files_in

PROCESS = """
import os, sys
from pathlib import Path
from shadowloop.server.storage.s3.backend import LocalCopies
from shadowloop.server.storage.backend import StorageEntry
copies = LocalCopies(Path(sys.argv[1]), is_kept="kept" in sys.argv)
for name in ("copy", "draft"):
    copies.make_draft_folder(f"facts/{name}")
    copies.draft(f"facts/{name}").write_text(name)
copies.keep(copies.draft("facts/copy"), StorageEntry("facts/copy", "etag"))
if "killed" in sys.argv:
    os._exit(0)
"""


def run(folder, *how):
    subprocess.run([sys.executable, "-c", PROCESS, folder, *how], check=True)


def contents(folder):
    return sorted(
        content for content in files_in(folder).values() if content in (b"copy", b"draft")
    )


@pytest.mark.parametrize(("how", "left"), [("default", []), ("kept", [b"copy"])])
def test_copies_outlast_the_last_process_only_in_a_named_cache(tmp_path, how, left):
    run(tmp_path, how)
    assert contents(tmp_path) == left


def test_a_killed_process_leaves_no_draft_and_one_that_exits_takes_no_copy_in_use(tmp_path):
    run(tmp_path, "killed")
    assert contents(tmp_path) == [b"copy", b"draft"]

    LocalCopies(tmp_path, is_kept=False)
    assert contents(tmp_path) == [b"copy"]

    run(tmp_path)
    assert contents(tmp_path) == [b"copy"]
