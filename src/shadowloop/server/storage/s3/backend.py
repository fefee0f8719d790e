"""The storage backend for a bucket, with local copies for DuckDB and Arrow to read.

A folder entry, such as a segment, is stored as one tar object, so that it appears as a whole.
"""

import atexit
import contextlib
import errno
import math
import os
import re
import shutil
import tarfile
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import IO

from filelock import FileLock

from shadowloop.records.base import derive_id
from shadowloop.records.errors import DamageError, InputError
from shadowloop.sandbox.scratch import delete_abandoned_scratch, scratch_folder
from shadowloop.server.storage.backend import Lock, StorageEntry
from shadowloop.server.storage.local import draft_of, remove, sync_tree
from shadowloop.server.storage.s3.bucket import Bucket, Lease

_MAX_BYTES_OF_FILES = 2**30
"""The limit on the copies of files in one folder. Copies of segments are all kept."""
_CLOCK_TICK_S = 0.05
"""How far a file's time can lag the clock."""
_PROCESSES, _LOCK = ".processes", ".lock"

_ADDRESS = re.compile(r"s3://([\w.-]{3,255})(?:/+([^?]*?))?/*")
_MARKER = "facts/.store"
_TAR = ".tar"
_PRUNE_COPIES_S = 60.0


class LocalCopies:
    """Copies of a bucket's entries on a local disk. Processes can share the folder.

    A copy is named for its object's etag, so it is never out of date. An erasure on another machine
    cannot reach the folder, so the last process to leave empties it, unless `is_kept`.
    """

    def __init__(self, root: Path, *, is_kept: bool) -> None:
        self._root = root
        self._drafts = _register_process(root, is_kept) / uuid.uuid4().hex

    def path(self, entry: StorageEntry) -> Path:
        return self._root / f"{entry.name}@{entry.version}"

    def draft(self, name: str) -> Path:
        return draft_of(self._drafts / name)

    def drafts(self, folder: str, prefix: str) -> list[Path]:
        return list((self._drafts / folder).glob(f".{prefix}*.draft"))

    def make_draft_folder(self, name: str) -> None:
        self.draft(name).parent.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def scratch(self, name: str) -> Iterator[Path]:
        """Yield a temporary path.

        It is not named as a draft, which an assembler in another thread would discard.
        """
        self.make_draft_folder(name)
        path = self._drafts / f"{uuid.uuid4().hex}.part"
        try:
            yield path
        finally:
            remove(path)

    def keep(self, written: Path, entry: StorageEntry) -> None:
        """Move a file or folder that was just written into place, as the copy of `entry`."""
        path = self.path(entry)
        os.utime(written)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            written.replace(path)
        except OSError:
            if not path.is_dir():  # A folder means that another process has just fetched it.
                raise
            remove(written)
        if path.is_file():
            self._trim(path)

    def folders(self) -> set[str]:
        """Return the bucket's folders of which anything is copied here."""
        copies = (*self._root.glob("*/*@*"), *self._root.glob("*/*/*@*"))
        return {path.parent.relative_to(self._root).as_posix() for path in copies}

    def drop_unlisted(self, folder: str, listed: Collection[StorageEntry], listed_s: float) -> None:
        """Delete the copies of what was gone from the bucket when it was listed."""
        wanted = {
            self.path(entry) if entry.version else self._root / entry.name for entry in listed
        }
        for path, status in _children(self._root / folder):
            if path not in wanted and status.st_mtime < listed_s - _CLOCK_TICK_S:
                remove(path)

    def _trim(self, newest: Path) -> None:
        """Delete the least recently used copies beside `newest` that are over the limit."""
        total = 0
        for path, status in sorted(_children(newest.parent), key=lambda child: -child[1].st_mtime):
            total += status.st_size
            if total > _MAX_BYTES_OF_FILES and path != newest:
                remove(path)


class S3Backend:
    """A `StorageBackend` that keeps the store under a prefix in an S3 bucket."""

    is_shared = True
    poll_s = 1.0

    def __init__(self, place: str, environment: Mapping[str, str] = os.environ) -> None:
        found = _ADDRESS.fullmatch(place)
        if found is None:
            shown = "an address with a key" if "@" in place else f'"{place}"'
            raise InputError(
                f"{shown} is not s3://bucket/prefix. "
                "The endpoint, the region and the keys go in the AWS_* variables"
            )
        self._lease_s = _lease_s(environment.get("SHADOWLOOP_LEASE_S") or "20")
        self._bucket = Bucket(found[1], found[2] or "")
        self.place = self._bucket.place
        self.root = _cache_folder(environment) / derive_id(self._bucket.endpoint, self.place)
        self._copies = LocalCopies(self.root, is_kept=bool(environment.get("SHADOWLOOP_CACHE")))
        self._prune_at_s = 0.0
        # The newest segment's state is asked for at every poll, and an etag's content is fixed.
        self._read_packed = lru_cache(maxsize=1)(self._unpack)

    def prepare(self) -> None:
        """Create the store, and verify that the service has conditional writes and aborts.

        Every lock depends on those two.
        """
        with suppress(FileExistsError):
            self._bucket.swap(_MARKER, b"shadowloop\n", None)
        for etag in (None, "0" * 32):
            with suppress(FileExistsError):
                self._bucket.swap(_MARKER, b"shadowloop\n", etag)
                raise OSError(errno.ENOTSUP, "the service ignores conditional writes", self.place)
        try:
            self._bucket.abort_upload(self._bucket.begin_upload(_MARKER))
        except PermissionError as error:
            reason = f"{error.strerror}. Allow s3:AbortMultipartUpload under the prefix"
            raise PermissionError(errno.EACCES, reason, self.place) from None

    def has_facts(self) -> bool:
        return bool(self._bucket.list("facts")[0])

    def listing(self, folder: str) -> list[StorageEntry]:
        if time.monotonic() >= self._prune_at_s:
            # Nobody here may read these again, and they would keep what has been erased.
            self._prune_at_s = time.monotonic() + _PRUNE_COPIES_S
            for other in self._copies.folders() - {folder}:
                self._list(other)
        return self._list(folder)

    def _list(self, folder: str) -> list[StorageEntry]:
        began_s = time.time()
        listed, is_settled = self._bucket.list(folder)
        while not is_settled:  # a compaction between two pages can hide its parts and its result
            before = {item.name for item in listed}
            listed, _ = self._bucket.list(folder)
            is_settled = before <= {item.name for item in listed}
        entries = [
            StorageEntry(item.name.removesuffix(_TAR), item.etag, item.size) for item in listed
        ]
        self._copies.drop_unlisted(folder, entries, began_s)
        return [item for item in entries if not item.last_part.startswith(".")]

    def size(self, entry: StorageEntry) -> int:
        return entry.size

    def now_s(self) -> float:
        return self._bucket.now_s()

    def age_s(self, folder: str) -> float:
        listed, _ = self._bucket.list(folder)
        return time.time() - max((item.changed_s for item in listed), default=0)

    def fetch(self, entry: StorageEntry) -> Path:
        path = self._copies.path(entry)
        try:
            os.utime(path)  # `_trim` keeps the copies that were used last.
        except FileNotFoundError:
            with self._copies.scratch(entry.name) as copy:
                if _is_folder(entry.name):
                    with self._archive(entry) as archive:
                        _extract(archive, copy)
                else:
                    with self._body(entry) as body, copy.open("wb") as file:
                        shutil.copyfileobj(body, file, 2**20)
                self._keep(copy, entry)
        return path

    def drop_copy(self, entry: StorageEntry) -> None:
        remove(self._copies.path(entry))
        self._read_packed.cache_clear()

    def read_inside(self, entry: StorageEntry, file: str) -> bytes:
        with suppress(FileNotFoundError):
            return (self._copies.path(entry) / file).read_bytes()
        return self._read_packed(entry, file)

    def _unpack(self, entry: StorageEntry, file: str) -> bytes:
        with self._archive(entry) as archive:
            for member in archive:
                if member.name == file and (content := archive.extractfile(member)):
                    return content.read()
        raise FileNotFoundError(errno.ENOENT, f"it holds no {file}", f"{self.place}/{entry.name}")

    def draft(self, name: str) -> Path:
        self._copies.make_draft_folder(name)
        draft = self._copies.draft(name)
        remove(draft)
        return draft

    def publish(self, name: str, *, replace: bool = False, lock: Lock | None = None) -> None:
        draft, key = self._copies.draft(name), _key(name)
        with self._copies.scratch(name) as packed:
            if _is_folder(name):
                _pack(draft, packed)
            with (packed if _is_folder(name) else draft).open("rb") as body:
                etag = self._put(key, body, lock, replace=replace)
        self._keep(draft, StorageEntry(name, etag))

    def discard_drafts(self, folder: str, prefix: str = "") -> None:
        for draft in self._copies.drafts(folder, prefix):
            remove(draft)

    def delete(self, entries: Iterable[StorageEntry]) -> None:
        for entry in entries:
            self._bucket.delete(_key(entry.name))
            remove(self._copies.path(entry))

    def delete_old_versions(self, folder: str) -> None:
        self._bucket.delete_old_versions(folder)

    def read(self, name: str) -> bytes:
        with self._bucket.get(name) as response:
            return response.body.read()

    def write(self, name: str, content: bytes, lock: Lock | None = None) -> None:
        self._put(name, content, lock, replace=True)

    def lock(self, name: str) -> Lock:
        return Lease(self._bucket, f"locks/{name}.lock", self._lease_s)

    def _put(self, key: str, body: bytes | IO[bytes], lock: Lock | None, *, replace: bool) -> str:
        if lock is not None:
            assert isinstance(lock, Lease), "it is one of this backend's locks"
            return lock.upload(key, body, replace=replace)
        return self._bucket.put(key, body) if replace else self._bucket.swap(key, body, None)

    def _keep(self, written: Path, entry: StorageEntry) -> None:
        sync_tree(written)  # Otherwise a power cut could leave half a copy under the final name.
        self._copies.keep(written, entry)

    @contextmanager
    def _body(self, entry: StorageEntry) -> Iterator[IO[bytes]]:
        with self._bucket.get(_key(entry.name)) as response:
            if response.etag != entry.version:
                place = f"{self.place}/{entry.name}"
                raise FileNotFoundError(errno.ENOENT, "it has been replaced", place)
            yield response.body

    @contextmanager
    def _archive(self, entry: StorageEntry) -> Iterator[tarfile.TarFile]:
        try:
            with self._body(entry) as body, tarfile.open(fileobj=body, mode="r|") as archive:
                yield archive
        except tarfile.TarError as error:
            raise DamageError(f"it cannot be unpacked: {error}") from None


@cache
def _register_process(root: Path, is_kept: bool) -> Path:
    """Count this process among the folder's users until it exits, and return its scratch folder.

    This also deletes the drafts of processes that were killed.
    """
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # Copies hold users' messages.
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


def _is_folder(name: str) -> bool:
    return not Path(name).suffix


def _key(name: str) -> str:
    return name + _TAR if _is_folder(name) else name


def _pack(folder: Path, into: Path) -> None:
    """Pack a folder with its smallest files first, so that `read_inside` can stop early."""
    with tarfile.open(into, "w", format=tarfile.GNU_FORMAT) as archive:
        for file in sorted(folder.iterdir(), key=lambda file: file.stat().st_size):
            archive.add(file, file.name)


def _extract(archive: tarfile.TarFile, into: Path) -> None:
    """Extract only plain files, without their folders. `extractall` cannot before 3.11.4."""
    into.mkdir()
    for member in archive:
        if member.isfile() and (content := archive.extractfile(member)):
            with (into / Path(member.name).name).open("wb") as file:
                shutil.copyfileobj(content, file, 2**20)


def _cache_folder(environment: Mapping[str, str]) -> Path:
    if named := environment.get("SHADOWLOOP_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shadowloop")


def _lease_s(given: str) -> float:
    with suppress(ValueError):
        if 1 <= float(given) < math.inf:
            return float(given)
    raise InputError(f'SHADOWLOOP_LEASE_S takes a number of seconds, at least 1, not "{given}"')
