"""Small JSON files that carry their format and a checksum, so that no damage passes for content."""

import re
import zlib
from collections.abc import Callable
from typing import TypeVar

from shadowloop.records.errors import DamageError, StoreError
from shadowloop.store.locks import Lock
from shadowloop.store.shelf import Shelf

T = TypeVar("T")

FORMAT = 1

_FORMAT = re.compile(rb'\{"format":([1-9]\d{0,8}),')
_SEALED = re.compile(rb'\{"format":1,"crc32":(\d{1,10}),"note":(.*)\}\s*', re.DOTALL)


def seal(note: bytes) -> bytes:
    return b'{"format":%d,"crc32":%d,"note":%b}\n' % (FORMAT, zlib.crc32(note), note)


def unseal(sealed: bytes) -> bytes:
    found = _SEALED.fullmatch(sealed)
    if found is None or int(found[1]) != zlib.crc32(found[2]):
        raise DamageError("a checksum does not match")
    return found[2]


def write_note(shelf: Shelf, name: str, note: bytes, lock: Lock | None = None) -> None:
    shelf.write(name, seal(note), lock)


def read_note(
    shelf: Shelf, name: str, parse: Callable[[bytes], T], if_damaged: str = ""
) -> T | None:
    """None where there is none. `if_damaged` tells the user what to do."""
    try:
        sealed = shelf.read(name)
    except FileNotFoundError:
        return None
    if (found := _FORMAT.match(sealed)) and int(found[1]) > FORMAT:
        raise StoreError(
            f"{shelf.place}/{name} has format {int(found[1])}, and this release reads format "
            f"{FORMAT}; upgrade shadowloop"
        )
    try:
        return parse(unseal(sealed))
    except (DamageError, ValueError):
        raise DamageError(f"{shelf.place}/{name} is damaged. {if_damaged}") from None
