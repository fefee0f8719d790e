"""Copies of a bucket's entries on a local disk, where DuckDB and Arrow read them.

A copy is named for its object's etag, so it is never out of date. Processes can share the folder.
"""

import contextlib
import os
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from shadowloop.store.disk import remove
from shadowloop.store.shelf import Entry

_MOST_BYTES_OF_FILES = 2**30  # in one folder. The tables, being folders, are all kept.
_ABANDONED_S = 3600.0
_CLOCK_TICK_S = 0.05  # a file's time can lag the clock by this


class Copies:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._token = uuid.uuid4().hex

    def path(self, entry: Entry) -> Path:
        return self._root / f"{entry.name}@{entry.version}"

    def draft(self, name: str) -> Path:
        path = self._root / name
        return path.with_name(f".{path.name}.{self._token}.draft")

    def drafts(self, folder: str, prefix: str) -> list[Path]:
        return list((self._root / folder).glob(f".{prefix}*.{self._token}.draft"))

    def make_room(self, name: str) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)  # they hold users' messages
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """Not named as a draft, which an assembler in another thread would discard."""
        self.make_room(name)
        path = (self._root / name).with_name(f".{uuid.uuid4().hex}.part")
        try:
            yield path
        finally:
            remove(path)

    def keep(self, written: Path, entry: Entry) -> None:
        path = self.path(entry)
        os.utime(written)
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
            grace_s = _ABANDONED_S if path.name.startswith(".") else _CLOCK_TICK_S
            if path not in wanted and status.st_mtime < listed_s - grace_s:
                remove(path)

    def _trim(self, newest: Path) -> None:
        total = 0
        for path, status in sorted(_children(newest.parent), key=lambda each: -each[1].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES_OF_FILES and path != newest and not path.name.startswith("."):
                remove(path)


def _children(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            yield path, path.stat()
