"""The storage backend for a folder on a local disk."""

import contextlib
import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from shadowloop.server.storage.backend import Lock, LockLost, StorageEntry


class LocalBackend:
    """A `StorageBackend` that keeps the store in a folder."""

    is_shared = False
    poll_s = 0.1

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.place = str(self.root)

    def prepare(self) -> None:
        """Create the folders, and sync them even if they exist.

        A process that was killed may have left names that are not durable.
        """
        facts = self.root / "facts"
        made = [folder for folder in self.root.parents if not folder.exists()]
        facts.mkdir(parents=True, exist_ok=True)
        for folder in (facts, self.root):
            sync(folder)
        for folder in (self.root, *made):
            with contextlib.suppress(OSError):  # We may not be allowed to open a parent.
                sync(folder.parent)

    def has_facts(self) -> bool:
        return (self.root / "facts").is_dir()

    def listing(self, folder: str) -> list[StorageEntry]:
        # One listing made during a compaction can miss both the parts and their replacement.
        names = self._names(folder)
        while not names <= (again := self._names(folder)):
            names = again
        return [StorageEntry(f"{folder}/{name}") for name in again if not name.startswith(".")]

    def size(self, entry: StorageEntry) -> int:
        path = self.root / entry.name
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))

    def now_s(self) -> float:
        return time.time()

    def age_s(self, folder: str) -> float:
        return time.time() - (self.root / folder).stat().st_mtime

    def fetch(self, entry: StorageEntry) -> Path:
        return self.root / entry.name

    def drop_copy(self, entry: StorageEntry) -> None:
        pass

    def delete_old_versions(self, folder: str) -> None:
        pass

    def read_inside(self, entry: StorageEntry, file: str) -> bytes:
        return self.read(f"{entry.name}/{file}")

    def draft(self, name: str) -> Path:
        draft = draft_of(self.root / name)
        if not draft.parent.is_dir():
            draft.parent.mkdir(parents=True, exist_ok=True)
            sync(draft.parent.parent)
        remove(draft)
        return draft

    def publish(self, name: str, *, replace: bool = False, lock: Lock | None = None) -> None:
        if lock is not None:
            lock.check()  # A holder keeps it however long it stalls, so one check is enough.
        path = self.root / name
        if not replace and path.exists():
            raise FileExistsError(errno.EEXIST, "it is there already", str(path))
        publish(path)

    def discard_drafts(self, folder: str, prefix: str = "") -> None:
        self.delete(
            StorageEntry(f"{folder}/{name}")
            for name in self._names(folder)
            if name.startswith(f".{prefix}") and name.endswith(".draft")
        )

    def delete(self, entries: Iterable[StorageEntry]) -> None:
        """Delete the entries, with a sync before and after.

        What replaces them must be durable first. The deletion must be durable too, since it may be
        an erasure.
        """
        paths = [self.root / entry.name for entry in entries]
        folders = {path.parent for path in paths if path.exists()}
        _sync_existing(folders)
        for path in paths:
            remove(path)
        _sync_existing(folders)

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def write(self, name: str, content: bytes, lock: Lock | None = None) -> None:
        draft = self.draft(name)
        try:
            draft.touch(mode=0o600 if name.endswith(".key") else 0o666)
            with naming_folder_in_errors(draft):
                draft.write_bytes(content)
            self.publish(name, replace=True, lock=lock)
        finally:
            draft.unlink(missing_ok=True)

    def lock(self, name: str) -> Lock:
        return _DiskLock(self.root / "locks" / f"{name}.lock")

    def _names(self, folder: str) -> set[str]:
        try:
            return set(os.listdir(self.root / folder))  # noqa: PTH208 (names alone, quickly)
        except FileNotFoundError:
            if folder == "facts":
                raise
            return set()


class _DiskLock(Lock):
    """A lock file. The lock is freed when its process dies, or when the file is deleted."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), pause_s=0.02)
        self._file = FileLock(path, thread_local=False)
        self._path = path
        self._inode = 0

    def _take(self) -> bool:
        try:
            self._file.acquire(blocking=False)
        except Timeout:
            return False
        with contextlib.suppress(FileNotFoundError):  # `check` reports a deleted file.
            self._inode = self._path.stat().st_ino
        return True

    def release(self) -> None:
        self._file.release()

    def check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode:
                return
        raise LockLost(f"{self.name} was deleted, and another process may have taken it")


@contextmanager
def naming_folder_in_errors(path: Path) -> Iterator[None]:
    """Add the folder's name to an `OSError` that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path.parent)) from None


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Return the path of a draft. It starts with a dot, so readers never list it."""
    return path.with_name(f".{path.name}.draft")


def sync_tree(path: Path) -> None:
    """Flush a file, or a folder and the files in it."""
    for file in path.iterdir() if path.is_dir() else ():
        sync(file)
    sync(path)


def publish(path: Path) -> None:
    """Rename `path`'s draft to it, with everything synced before and the name synced after."""
    draft = draft_of(path)
    sync_tree(draft)
    draft.replace(path)
    sync(path.parent)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists."""
    # Windows keeps what a reader has open; the next sweep takes it.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if path.is_dir():
            # Renamed first, so that no reader takes half a folder for a whole one.
            shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.draft")))
        else:
            path.unlink()


def _sync_existing(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            sync(folder)
