"""A shelf that is a folder on a local disk."""

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from shadowloop.store.durable import draft_of, publish, sync
from shadowloop.store.locks import Lock
from shadowloop.store.shelf import Entry


class DiskShelf:
    is_shared = False
    poll_s = 0.1

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.place = str(self.root)

    def prepare(self) -> None:
        if not self.has_facts():
            (self.root / "facts").mkdir(parents=True, exist_ok=True)
            sync(self.root)
            sync(self.root.parent)

    def has_facts(self) -> bool:
        return (self.root / "facts").is_dir()

    def listing(self, folder: str) -> list[Entry]:
        # One listing made during a compaction can miss both the parts and their replacement.
        names = self._names(folder)
        while not names <= (again := self._names(folder)):
            names = again
        return [Entry(f"{folder}/{name}") for name in again if not name.startswith(".")]

    def size(self, entry: Entry) -> int:
        path = self.root / entry.name
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))

    def age_s(self, folder: str) -> float:
        return time.time() - (self.root / folder).stat().st_mtime

    def fetch(self, entry: Entry) -> Path:
        return self.root / entry.name

    def read_inside(self, entry: Entry, file: str) -> bytes:
        return self.read(f"{entry.name}/{file}")

    def draft(self, name: str) -> Path:
        draft = draft_of(self.root / name)
        if not draft.parent.is_dir():
            draft.parent.mkdir(parents=True, exist_ok=True)
            sync(draft.parent.parent)
        remove(draft)
        return draft

    def publish(self, name: str, *, replace: bool = False) -> None:
        path = self.root / name
        if not replace and path.exists():
            raise FileExistsError(errno.EEXIST, "it is there already", str(path))
        publish(path)

    def discard_drafts(self, folder: str, prefix: str = "") -> None:
        for name in self._names(folder):
            if name.startswith(f".{prefix}") and name.endswith(".draft"):
                remove(self.root / folder / name)

    def delete(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            remove(self.root / entry.name)

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def write(self, name: str, note: bytes) -> None:
        draft = self.draft(name)
        draft.touch(mode=0o600 if name.endswith(".key") else 0o666)
        draft.write_bytes(note)
        self.publish(name, replace=True)

    def lock(self, name: str) -> Lock:
        return _DiskLock(self.root / "locks" / f"{name}.lock")

    def _names(self, folder: str) -> set[str]:
        try:
            return set(os.listdir(self.root / folder))  # noqa: PTH208 (names alone, quickly)
        except FileNotFoundError:
            if folder == "facts":
                raise
            return set()


def remove(path: Path) -> None:
    # Windows keeps what a reader has open; the next sweep takes it.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if path.is_dir():
            # Renamed first, so that no reader takes half a folder for a whole one.
            shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.draft")))
        else:
            path.unlink()


class _DiskLock(Lock):
    """The operating system frees it when its process dies, and at no other time."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), pause_s=0.02)
        self._file = FileLock(path, thread_local=False)

    def _take(self) -> bool:
        try:
            self._file.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._file.release()

    def check(self) -> None:
        pass
