"""A conversation is checked again at each new run, so what was read from a text is kept."""

import functools
from collections.abc import Callable
from typing import TypeVar

_MOST_CHARACTERS = 2_000_000  # for each function
_ENTRY_CHARACTERS = 200

Reading = TypeVar("Reading")


def remembered(read: Callable[[str], Reading]) -> Callable[[str], Reading]:
    """Like `lru_cache`, but bounded by the size of the texts, of which one may be megabytes."""
    known: dict[str, Reading] = {}
    size = 0

    @functools.wraps(read)
    def recall(text: str) -> Reading:
        nonlocal size
        reading = known.get(text)
        if reading is not None:
            return reading
        reading = read(text)
        if len(text) < _MOST_CHARACTERS:
            size += _ENTRY_CHARACTERS + len(text)
            if size > _MOST_CHARACTERS:
                known.clear()
                size = _ENTRY_CHARACTERS + len(text)
            known[text] = reading
        return reading

    return recall
