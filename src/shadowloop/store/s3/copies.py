"""Copies of a bucket's entries on a local disk, where DuckDB and Arrow read them.

A copy is named for its object's etag, so it is never out of date. Processes can share the folder.
An erasure on another machine cannot reach it, so by default the last process to leave empties it.
"""

import atexit
import contextlib
import os
import uuid
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from filelock import FileLock

from shadowloop.store.disk import remove
from shadowloop.store.durable import draft_of
from shadowloop.store.scratch import delete_abandoned_scratch, scratch_folder
from shadowloop.store.shelf import Entry

_MOST_BYTES_OF_FILES = 2**30  # in one folder. The tables, being folders, are all kept.
_CLOCK_TICK_S = 0.05  # a file's time can lag the clock by this
_PROCESSES, _LOCK = ".processes", ".lock"


class Copies:
    """With `is_kept`, the copies outlast the processes that use them."""

    def __init__(self, root: Path, *, is_kept: bool) -> None:
        self._root = root
        self._drafts = _join(root, is_kept) / uuid.uuid4().hex

    def path(self, entry: Entry) -> Path:
        return self._root / f"{entry.name}@{entry.version}"

    def draft(self, name: str) -> Path:
        return draft_of(self._drafts / name)

    def drafts(self, folder: str, prefix: str) -> list[Path]:
        return list((self._drafts / folder).glob(f".{prefix}*.draft"))

    def make_room(self, name: str) -> None:
        self.draft(name).parent.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """Not named as a draft, which an assembler in another thread would discard."""
        self.make_room(name)
        path = self._drafts / f"{uuid.uuid4().hex}.part"
        try:
            yield path
        finally:
            remove(path)

    def keep(self, written: Path, entry: Entry) -> None:
        path = self.path(entry)
        os.utime(written)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            written.replace(path)
        except OSError:
            if not path.is_dir():  # else another process has fetched it meanwhile
                raise
            remove(written)
        if path.is_file():
            self._trim(path)

    def folders(self) -> set[str]:
        """Those of the bucket of which anything is copied here."""
        copies = (*self._root.glob("*/*@*"), *self._root.glob("*/*/*@*"))
        return {path.parent.relative_to(self._root).as_posix() for path in copies}

    def drop_others(self, folder: str, listed: Collection[Entry], listed_s: float) -> None:
        """Delete the copies of what was gone from the bucket when it was listed."""
        wanted = {self.path(each) if each.version else self._root / each.name for each in listed}
        for path, status in _children(self._root / folder):
            if path not in wanted and status.st_mtime < listed_s - _CLOCK_TICK_S:
                remove(path)

    def _trim(self, newest: Path) -> None:
        total = 0
        for path, status in sorted(_children(newest.parent), key=lambda each: -each[1].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES_OF_FILES and path != newest:
                remove(path)


@cache
def _join(root: Path, is_kept: bool) -> Path:
    """Count this process among the folder's users until it exits, and return its scratch folder.

    This also deletes the drafts of processes that were killed.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # they hold users' messages
    processes, owned, process_id = root / _PROCESSES, contextlib.ExitStack(), os.getpid()
    processes.mkdir(exist_ok=True)
    with FileLock(root / _LOCK):
        scratch = owned.enter_context(scratch_folder(processes))

    def leave() -> None:
        if os.getpid() != process_id or not root.exists():
            return
        with contextlib.suppress(OSError), FileLock(root / _LOCK):
            owned.close()
            delete_abandoned_scratch(processes)
            if not (is_kept or any(processes.glob("*/*"))):
                for path in {*root.iterdir()} - {processes, root / _LOCK}:
                    remove(path)

    atexit.register(leave)
    return scratch


def _children(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            yield path, path.stat()
