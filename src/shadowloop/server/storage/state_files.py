"""Small checksummed JSON files, and what they record: erasures, accepted losses and mask keys."""

import hmac
import re
import secrets
import threading
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.errors import DamageError, StoreError
from shadowloop.server.storage.backend import Lock, StorageBackend

T = TypeVar("T")

FORMAT = 1

_FORMAT = re.compile(rb'\{"format":([1-9]\d{0,8}),')
_SEALED = re.compile(rb'\{"format":1,"crc32":(\d{1,10}),"note":(.*)\}\s*', re.DOTALL)


def encode_state(note: bytes) -> bytes:
    return b'{"format":%d,"crc32":%d,"note":%b}\n' % (FORMAT, zlib.crc32(note), note)


def decode_state(sealed: bytes) -> bytes:
    found = _SEALED.fullmatch(sealed)
    if found is None or int(found[1]) != zlib.crc32(found[2]):
        raise DamageError("a checksum does not match")
    return found[2]


def write_state(backend: StorageBackend, name: str, note: bytes, lock: Lock | None = None) -> None:
    backend.write(name, encode_state(note), lock)


def read_state(
    backend: StorageBackend, name: str, parse: Callable[[bytes], T], if_damaged: str = ""
) -> T | None:
    """None where there is none. `if_damaged` tells the user what to do."""
    try:
        sealed = backend.read(name)
    except FileNotFoundError:
        return None
    if (found := _FORMAT.match(sealed)) and int(found[1]) > FORMAT:
        raise StoreError(
            f"{backend.place}/{name} has format {int(found[1])}, and this release reads format "
            f"{FORMAT}; upgrade shadowloop"
        )
    try:
        return parse(decode_state(sealed))
    except (DamageError, ValueError):
        raise DamageError(f"{backend.place}/{name} is damaged. {if_damaged}") from None


# What has been erased, remembered so that it is refused when it comes again.
#
# A name is a trace's id, or a digest that stands for a conversation or a user. Only a salted digest
# of each is kept.


REMOVALS = "removals"
FOR_EVER = 2**63 - 1

_ERASED_FILE = f"{REMOVALS}/erased.json"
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


class ErasedFile:
    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._version: bytes | None = None
        self._erased = Erased()

    def current(self) -> Erased:
        """The same object for as long as nothing is added."""
        with self._lock:
            try:
                version = self._backend.read(_VERSION_NOTE)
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
        write_state(self._backend, _ERASED_FILE, note, lock)
        self._backend.write(_VERSION_NOTE, derive_id(note).encode(), lock)

    def _read(self) -> Erased:
        advice = "Restore it from a backup, or delete it to go on without refusing what was erased."
        return Erased(**read_state(self._backend, _ERASED_FILE, orjson.loads, advice) or {})


_LOSSES_FILE = f"{REMOVALS}/accepted-losses.json"


def accept_losses(backend: StorageBackend, gaps: Collection[str]) -> None:
    """Record that the store is whole without these gaps, as `FactReader.missing` names them."""
    write_state(backend, _LOSSES_FILE, orjson.dumps(sorted(gaps)))


def check_losses(backend: StorageBackend, gaps: Collection[str]) -> None:
    """Raise `StoreError` if any of these gaps has not been accepted."""
    if not gaps:
        return
    advice = "Run `shadowloop assemble --accept-loss` again."
    accepted = read_state(backend, _LOSSES_FILE, orjson.loads, advice) or []
    if unaccepted := [gap for gap in gaps if gap not in accepted]:
        raise StoreError(
            f"fact files are missing from {backend.place}: commits {', '.join(unaccepted)}. "
            "Restore them to facts/, or run `shadowloop assemble --accept-loss` to go on without "
            "them."
        )


_PREFIX = "mask-key-"


def note_key(backend: StorageBackend, key: str) -> None:
    """Remember that this key is in use. The note's name is a digest, and it holds nothing."""
    if key and _name(key) not in _noted(backend):
        write_state(backend, f"{REMOVALS}/{_name(key)}", b"{}")


def is_only_key(backend: StorageBackend, key: str) -> bool:
    """Return whether this key, and no other, is known to have been used."""
    return _noted(backend) == {_name(key)}


def _noted(backend: StorageBackend) -> set[str]:
    names = (entry.last_part for entry in backend.listing(REMOVALS))
    return {name for name in names if name.startswith(_PREFIX) and name.endswith(".json")}


def _name(key: str) -> str:
    digest = hmac.digest(key.encode(errors="replace"), b"the key's name", "sha256")
    return f"{_PREFIX}{digest.hex()[:12]}.json"
