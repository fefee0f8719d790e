"""Which keys have made a store's pseudonyms, so that `erase` can tell that it has the right one."""

import hmac

from shadowloop.store.erased import REMOVALS
from shadowloop.store.notes import write_note
from shadowloop.store.shelf import Shelf

_PREFIX = "mask-key-"


def note_key(shelf: Shelf, key: str) -> None:
    """Remember that this key is in use. The note's name is a digest, and it holds nothing."""
    if key and _name(key) not in _noted(shelf):
        write_note(shelf, f"{REMOVALS}/{_name(key)}", b"{}")


def is_only_key(shelf: Shelf, key: str) -> bool:
    """Return whether this key, and no other, is known to have been used."""
    return _noted(shelf) == {_name(key)}


def _noted(shelf: Shelf) -> set[str]:
    names = (entry.last_part for entry in shelf.listing(REMOVALS))
    return {name for name in names if name.startswith(_PREFIX) and name.endswith(".json")}


def _name(key: str) -> str:
    digest = hmac.digest(key.encode(errors="replace"), b"the key's name", "sha256")
    return f"{_PREFIX}{digest.hex()[:12]}.json"
