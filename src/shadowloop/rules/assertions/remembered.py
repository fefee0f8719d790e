"""A conversation is checked again at each new run, so what was read from a text is kept."""

import functools
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

_MOST_CHARACTERS = 2_000_000  # for each function
_ENTRY_CHARACTERS = 200

Reading = TypeVar("Reading")
Texts = TypeVarTuple("Texts")


def remembered(read: Callable[[*Texts], Reading]) -> Callable[[*Texts], Reading]:
    """Like `lru_cache`, but bounded by the size of the texts, of which one may be megabytes."""
    known: dict[tuple[*Texts], Reading] = {}
    size = 0

    @functools.wraps(read)
    def recall(*texts: *Texts) -> Reading:
        nonlocal size
        reading = known.get(texts)
        if reading is not None:
            return reading
        reading = read(*texts)
        length = _ENTRY_CHARACTERS + sum(len(str(text)) for text in texts)
        if length < _MOST_CHARACTERS:
            size += length
            if size > _MOST_CHARACTERS:
                known.clear()
                size = length
            known[texts] = reading
        return reading

    return recall
