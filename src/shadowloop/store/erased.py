"""What has been erased, remembered so that it is refused when it comes again.

A name is a trace's id, or a digest that stands for a conversation or a user. Only a salted digest
of each is kept.
"""

import secrets
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import orjson

from shadowloop.records.ids import derive_id
from shadowloop.store.locks import Lock
from shadowloop.store.notes import read_note, write_note
from shadowloop.store.shelf import Shelf

REMOVALS = "removals"
FOR_EVER = 2**63 - 1

_NOTE = f"{REMOVALS}/erased.json"
_VERSION_NOTE = f"{REMOVALS}/erased.version"  # so that a look for changes reads a few bytes


@dataclass(frozen=True)
class Erased:
    """Under each name, what began up to its `until_ns` is refused."""

    salt: str = ""
    until_ns: Mapping[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.until_ns)

    def covers(self, name: str, began_ns: int = 0) -> bool:
        return began_ns <= self.until_ns.get(derive_id(self.salt, name), -1)


class ErasedNote:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._lock = threading.Lock()
        self._version: bytes | None = None
        self._erased = Erased()

    def current(self) -> Erased:
        """The same object for as long as nothing is added."""
        with self._lock:
            try:
                version = self._shelf.read(_VERSION_NOTE)
            except FileNotFoundError:
                version = b""  # a backup may have brought the note alone
            if version != self._version:
                self._version, self._erased = version, self._read()
            return self._erased

    def add(self, until_ns: Mapping[str, int], lock: Lock | None = None) -> None:
        """Remember these names. `lock` is the one on removals."""
        before = self._read()
        salt, after = before.salt or secrets.token_hex(16), dict(before.until_ns)
        for name, until in until_ns.items():
            digest = derive_id(salt, name)
            after[digest] = max(until, after.get(digest, until))
        note = orjson.dumps(Erased(salt, after), option=orjson.OPT_SORT_KEYS)
        write_note(self._shelf, _NOTE, note, lock)
        self._shelf.write(_VERSION_NOTE, derive_id(note).encode(), lock)

    def _read(self) -> Erased:
        advice = "Restore it from a backup, or delete it to go on without refusing what was erased."
        return Erased(**read_note(self._shelf, _NOTE, orjson.loads, advice) or {})
