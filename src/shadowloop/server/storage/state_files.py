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
_ENCODED = re.compile(rb'\{"format":1,"crc32":(\d{1,10}),"note":(.*)\}\s*', re.DOTALL)

REMOVALS = "removals"
FOREVER = 2**63 - 1

_ERASED_FILE = f"{REMOVALS}/erased.json"
_ERASED_VERSION_FILE = f"{REMOVALS}/erased.version"
"""It changes with the list, so that a check for changes reads only a few bytes."""

_LOSSES_FILE = f"{REMOVALS}/accepted-losses.json"

_MASK_KEY_PREFIX = "mask-key-"


def encode_state(content: bytes) -> bytes:
    """Return the JSON `content` wrapped with the format's version and a checksum."""
    return b'{"format":%d,"crc32":%d,"note":%b}\n' % (FORMAT, zlib.crc32(content), content)


def decode_state(encoded: bytes) -> bytes:
    """Return the JSON that `encode_state` wrapped. Raises `DamageError`."""
    found = _ENCODED.fullmatch(encoded)
    if found is None or int(found[1]) != zlib.crc32(found[2]):
        raise DamageError("a checksum does not match")
    return found[2]


def write_state(
    backend: StorageBackend, name: str, content: bytes, lock: Lock | None = None
) -> None:
    """Replace a state file durably with this JSON."""
    backend.write(name, encode_state(content), lock)


def read_state(
    backend: StorageBackend, name: str, parse: Callable[[bytes], T], if_damaged: str = ""
) -> T | None:
    """Return a state file's parsed content, or None if there is no such file.

    Raises `DamageError`, whose message ends with the advice in `if_damaged`.
    """
    try:
        encoded = backend.read(name)
    except FileNotFoundError:
        return None
    if (found := _FORMAT.match(encoded)) and int(found[1]) > FORMAT:
        raise StoreError(
            f"{backend.place}/{name} has format {int(found[1])}, and this release reads format "
            f"{FORMAT}; upgrade shadowloop"
        )
    try:
        return parse(decode_state(encoded))
    except (DamageError, ValueError):
        raise DamageError(f"{backend.place}/{name} is damaged. {if_damaged}") from None


@dataclass(frozen=True)
class Erased:
    """The names that have been erased, so that their data is refused when it comes again.

    A name is a trace's id, or a digest that stands for a conversation or a user.
    """

    salt: str = ""
    until_ns: Mapping[str, int] = field(default_factory=dict)
    """For the salted digest of each name, the latest start time that is refused."""

    def __bool__(self) -> bool:
        return bool(self.until_ns)

    def covers(self, name: str, began_ns: int = 0) -> bool:
        """Return whether data with this name and start time must be refused."""
        return began_ns <= self.until_ns.get(derive_id(self.salt, name), -1)


class ErasedFile:
    """The state file that lists what has been erased."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        self._version: bytes | None = None
        self._erased = Erased()

    def current(self) -> Erased:
        """Return the list. It is the same object for as long as nothing is added."""
        with self._lock:
            try:
                version = self._backend.read(_ERASED_VERSION_FILE)
            except FileNotFoundError:
                version = b""  # a backup may have brought the list without its version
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
        content = orjson.dumps(Erased(salt, after), option=orjson.OPT_SORT_KEYS)
        write_state(self._backend, _ERASED_FILE, content, lock)
        self._backend.write(_ERASED_VERSION_FILE, derive_id(content).encode(), lock)

    def _read(self) -> Erased:
        advice = "Restore it from a backup, or delete it to go on without refusing what was erased."
        return Erased(**read_state(self._backend, _ERASED_FILE, orjson.loads, advice) or {})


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


def record_mask_key(backend: StorageBackend, key: str) -> None:
    """Record that this key is in use, in an empty file that is named for its digest."""
    if key and _mask_key_file(key) not in _mask_key_files(backend):
        write_state(backend, f"{REMOVALS}/{_mask_key_file(key)}", b"{}")


def is_only_mask_key(backend: StorageBackend, key: str) -> bool:
    """Return whether this key, and no other, is known to have been used."""
    return _mask_key_files(backend) == {_mask_key_file(key)}


def _mask_key_files(backend: StorageBackend) -> set[str]:
    names = (entry.last_part for entry in backend.listing(REMOVALS))
    return {name for name in names if name.startswith(_MASK_KEY_PREFIX) and name.endswith(".json")}


def _mask_key_file(key: str) -> str:
    digest = hmac.digest(key.encode(errors="replace"), b"the key's name", "sha256")
    return f"{_MASK_KEY_PREFIX}{digest.hex()[:12]}.json"
