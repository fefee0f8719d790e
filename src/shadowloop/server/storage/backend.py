"""The interface of a storage backend, and of its locks.

A name is a path from the store's root, separated by `/`. An entry is a file, or a folder of files
that appears and disappears as a whole. It is written as a draft, which readers do not see, and then
published. Every failure is an `OSError`.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from filelock import Timeout


class LockLost(OSError):
    """The holder was out of touch for too long, and another process has taken the lock."""


class Lock(ABC):
    """A lock between the processes that use a store.

    Any thread may release it. It is not reentrant.
    """

    def __init__(self, name: str, pause_s: float) -> None:
        self.name = name
        self._pause_s = pause_s

    def acquire(
        self, timeout: float = math.inf, *, blocking: bool = True
    ) -> AbstractContextManager[None]:
        """Take the lock, and return a context manager that releases it.

        Raises `filelock.Timeout`.
        """
        deadline = time.monotonic() + (timeout if blocking else 0)
        while not self._take():
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise Timeout(self.name)
            time.sleep(min(self._pause_s, left_s))
        return _ReleaseOnExit(self.release)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def _take(self) -> bool:
        """Try once to take the lock, and return whether that succeeded."""

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Verify that nobody else has held the lock since it was acquired.

        Raises `LockLost` if somebody has, and another `OSError` if that cannot be known.
        """


class _ReleaseOnExit(AbstractContextManager[None]):
    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._release()


class StorageEntry(NamedTuple):
    """A file or folder in a listing.

    Only a bucket's listing gives `version` and `size`. A disk's is quicker without them.
    """

    name: str
    version: str = ""
    size: int = 0

    @property
    def last_part(self) -> str:
        return self.name.rpartition("/")[2]


class StorageBackend(Protocol):
    """Holds a store's files. See `LocalBackend` for a short implementation."""

    place: str
    """The store's path or address, for messages."""
    root: Path
    """A folder on this machine: the store itself, or the copies of its files."""
    is_shared: bool
    """Whether other machines use the same store."""
    poll_s: float
    """A reasonable pause between checks for changes."""

    def prepare(self) -> None:
        """Create the folder `facts`, unless it exists."""

    def has_facts(self) -> bool:
        """Return whether the folder `facts` exists, empty or not."""

    def listing(self, folder: str) -> list[StorageEntry]:
        """Return the folder's entries, without drafts.

        While entries are being replaced, the result has the old ones or the new ones, or both.
        """

    def size(self, entry: StorageEntry) -> int: ...

    def now_s(self) -> float:
        """Return the time by the clock of the system that holds the files."""

    def age_s(self, folder: str) -> float:
        """Return the time since an entry was last put in the folder."""

    def fetch(self, entry: StorageEntry) -> Path:
        """Return a local path at which to read the entry.

        Once the entry is gone, either this call or the reading raises `FileNotFoundError`.
        """

    def drop_copy(self, entry: StorageEntry) -> None:
        """Delete this machine's copy, if it is only a copy, so that `fetch` makes another."""

    def read_inside(self, entry: StorageEntry, file: str) -> bytes:
        """Return one small file of a folder, without fetching the rest."""

    def draft(self, name: str) -> Path:
        """Return an unused path at which to write a file or a folder for `publish`."""

    def publish(self, name: str, *, replace: bool = False, lock: Lock | None = None) -> None:
        """Make the draft appear whole and durably, or raise `FileExistsError`.

        Only a file can be replaced. After any other error it may have appeared all the same.
        With a `lock`, it cannot appear after that lock has passed to another holder.
        """

    def discard_drafts(self, folder: str, prefix: str = "") -> None:
        """Delete the drafts of the names that start with `prefix`."""

    def delete(self, entries: Iterable[StorageEntry]) -> None:
        """Delete the entries in the order given. One that is already gone is no error."""

    def delete_old_versions(self, folder: str) -> None:
        """Delete what a versioned bucket keeps of replaced and deleted files, at any depth."""

    def read(self, name: str) -> bytes:
        """Return the content of a small file that is always replaced as a whole."""

    def write(self, name: str, content: bytes, lock: Lock | None = None) -> None:
        """Replace a small file durably. `lock` guards the write, as in `publish`."""

    def lock(self, name: str) -> Lock:
        """Return the lock with this name, without acquiring it."""
