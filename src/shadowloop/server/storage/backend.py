"""The interface of a storage backend, and of its locks."""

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
    """Any thread may release it. One object cannot be acquired twice."""

    def __init__(self, name: str, pause_s: float) -> None:
        self.name = name
        self._pause_s = pause_s

    def acquire(
        self, timeout: float = math.inf, *, blocking: bool = True
    ) -> AbstractContextManager[None]:
        """Raises `filelock.Timeout`. The result can be used in a `with`, which releases it."""
        deadline = time.monotonic() + (timeout if blocking else 0)
        while not self._take():
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise Timeout(self.name)
            time.sleep(min(self._pause_s, left_s))
        return _Held(self.release)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @abstractmethod
    def _take(self) -> bool: ...

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Returns only if nobody else has held it since it was acquired.

        Raises `LockLost` if somebody has, and another `OSError` if that cannot be known.
        """


class _Held(AbstractContextManager[None]):
    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._release()


# Where a store's files lie: in a folder, or in an S3 bucket.
#
# Names are paths from the store's root, with `/`. An entry is a file, or a folder of files that
# appears and disappears whole. Any trouble is an `OSError`.


class StorageEntry(NamedTuple):
    """A bucket's listing gives the last two. On a disk they are left out, which is quicker."""

    name: str
    version: str = ""
    size: int = 0

    @property
    def last_part(self) -> str:
        return self.name.rpartition("/")[2]


class StorageBackend(Protocol):
    place: str  # for messages
    root: Path  # on this machine: the store itself, or the copies of its files
    is_shared: bool  # between machines
    poll_s: float  # how often it is reasonable to look for changes

    def prepare(self) -> None:
        """Make `facts`, unless it is there."""

    def has_facts(self) -> bool:
        """Whether `facts` is there, empty or not."""

    def listing(self, folder: str) -> list[StorageEntry]:
        """Without drafts. Where entries are being replaced, it has the old ones or the new."""

    def size(self, entry: StorageEntry) -> int: ...

    def now_s(self) -> float:
        """By the clock of what holds the files."""

    def age_s(self, folder: str) -> float:
        """The time since an entry was last put in it."""

    def fetch(self, entry: StorageEntry) -> Path:
        """Where to read it. This or the reading raises `FileNotFoundError` once it is gone."""

    def forget(self, entry: StorageEntry) -> None:
        """Delete this machine's copy, if it is only a copy, so that `fetch` makes another."""

    def read_inside(self, entry: StorageEntry, file: str) -> bytes:
        """One small file of a folder, without fetching the rest."""

    def draft(self, name: str) -> Path:
        """Where to write a file or a folder for `publish`. Nothing is there yet."""

    def publish(self, name: str, *, replace: bool = False, lock: Lock | None = None) -> None:
        """Make the draft appear whole and durably, or raise `FileExistsError`.

        Only a file can be replaced. After any other error it may have appeared all the same.
        With a `lock`, it cannot appear after that lock has passed to another holder.
        """

    def discard_drafts(self, folder: str, prefix: str = "") -> None:
        """Those of names that start with `prefix`."""

    def delete(self, entries: Iterable[StorageEntry]) -> None:
        """One after another. Those that are gone already are no error."""

    def delete_old_versions(self, folder: str) -> None:
        """Delete what a versioned bucket keeps of replaced and deleted files, at any depth."""

    def read(self, name: str) -> bytes:
        """A note: a small file that is replaced whole."""

    def write(self, name: str, note: bytes, lock: Lock | None = None) -> None:
        """Replace a note durably. `lock` is the one that guards it, as in `publish`."""

    def lock(self, name: str) -> Lock: ...
