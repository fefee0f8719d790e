"""Where a store's files lie: in a folder, or in an S3 bucket.

Names are paths from the store's root, with `/`. An entry is a file, or a folder of files that
appears and disappears whole. Any trouble is an `OSError`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from shadowloop.store.locks import Lock


class Entry(NamedTuple):
    """A bucket's listing gives the last two. On a disk they are left out, which is quicker."""

    name: str
    version: str = ""
    size: int = 0

    @property
    def last_part(self) -> str:
        return self.name.rpartition("/")[2]


class Shelf(Protocol):
    place: str  # for messages
    root: Path  # on this machine: the store itself, or the copies of its files
    is_shared: bool  # between machines
    poll_s: float  # how often it is reasonable to look for changes

    def prepare(self) -> None:
        """Make `facts`, unless it is there."""

    def has_facts(self) -> bool:
        """Whether `facts` is there, empty or not."""

    def listing(self, folder: str) -> list[Entry]:
        """Without drafts. Where entries are being replaced, it has the old ones or the new."""

    def size(self, entry: Entry) -> int: ...

    def now_s(self) -> float:
        """By the clock of what holds the files."""

    def age_s(self, folder: str) -> float:
        """The time since an entry was last put in it."""

    def fetch(self, entry: Entry) -> Path:
        """Where to read it. This or the reading raises `FileNotFoundError` once it is gone."""

    def forget(self, entry: Entry) -> None:
        """Delete this machine's copy, if it is only a copy, so that `fetch` makes another."""

    def read_inside(self, entry: Entry, file: str) -> bytes:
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

    def delete(self, entries: Iterable[Entry]) -> None:
        """One after another. Those that are gone already are no error."""

    def delete_old_versions(self, folder: str) -> None:
        """Delete what a versioned bucket keeps of replaced and deleted files, at any depth."""

    def read(self, name: str) -> bytes:
        """A note: a small file that is replaced whole."""

    def write(self, name: str, note: bytes, lock: Lock | None = None) -> None:
        """Replace a note durably. `lock` is the one that guards it, as in `publish`."""

    def lock(self, name: str) -> Lock: ...
