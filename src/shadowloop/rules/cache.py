"""A cache for functions of long texts, such as the messages that every prompt repeats."""

import functools
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

# The limit applies to each cached function. An entry is charged a fixed overhead.
_MAX_CACHED_CHARS = 2_000_000
_ENTRY_OVERHEAD_CHARS = 200

_Result = TypeVar("_Result")
_Texts = TypeVarTuple("_Texts")


def cache_by_text(function: Callable[[*_Texts], _Result]) -> Callable[[*_Texts], _Result]:
    """Cache a function of texts, with a bound on their total length.

    `lru_cache` bounds only the number of entries, and one text may be megabytes long. The cache is
    emptied when it is full, so that a hit costs one dict look-up. A hit in a locked `cachetools`
    cache takes about seven times as long.
    """
    results: dict[tuple[*_Texts], _Result] = {}
    size = 0

    @functools.wraps(function)
    def wrapper(*texts: *_Texts) -> _Result:
        nonlocal size
        result = results.get(texts)
        if result is not None:
            return result
        result = function(*texts)
        length = _ENTRY_OVERHEAD_CHARS + sum(len(str(text)) for text in texts)
        if length < _MAX_CACHED_CHARS:
            size += length
            if size > _MAX_CACHED_CHARS:
                results.clear()
                size = length
            results[texts] = result
        return result

    return wrapper
