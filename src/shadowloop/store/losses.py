"""Fact files that are gone for good, and that the user has chosen to go on without."""

from collections.abc import Collection

import orjson

from shadowloop.records.errors import StoreError
from shadowloop.store.erased import REMOVALS
from shadowloop.store.notes import read_note, write_note
from shadowloop.store.shelf import Shelf

_NOTE = f"{REMOVALS}/accepted-losses.json"


def accept_losses(shelf: Shelf, gaps: Collection[str]) -> None:
    """Record that the store is whole without these gaps, as `FactReader.missing` names them."""
    write_note(shelf, _NOTE, orjson.dumps(sorted(gaps)))


def check_losses(shelf: Shelf, gaps: Collection[str]) -> None:
    """Raise `StoreError` if any of these gaps has not been accepted."""
    if not gaps:
        return
    advice = "Run `shadowloop assemble --accept-loss` again."
    accepted = read_note(shelf, _NOTE, orjson.loads, advice) or []
    if unaccepted := [gap for gap in gaps if gap not in accepted]:
        raise StoreError(
            f"fact files are missing from {shelf.place}: commits {', '.join(unaccepted)}. Restore "
            "them to facts/, or run `shadowloop assemble --accept-loss` to go on without them."
        )
