"""The canonical form of a call's arguments, and the pairing of two lists' items."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeVar


def _number(literal: str) -> int | float:
    """Read 5.0 as 5, keeping every digit of a long whole number."""
    number = float(literal)
    return int(Decimal(literal)) if number.is_integer() and number else number or 0


_DECODER = json.JSONDecoder(parse_float=_number, strict=False)
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def parse_json(text: str) -> Any:
    """Return the value of JSON text, in which 5.0 reads as 5."""
    return _DECODER.decode(text)


def canonical_arguments(
    tool: str, arguments: str, ignore: Sequence[str] = (), unordered: Sequence[str] = ()
) -> str:
    """JSON text in which spacing, key order and the spelling of numbers no longer show.

    `ignore` and `unordered` are globs over `tool.argument`, with further dots for nested keys.
    Text that is not JSON stands for itself.
    """
    try:
        value = parse_json(arguments.strip() or "{}")
        if ignore or unordered:
            value = _shape(value, tool, ignore, unordered)
        return _ENCODER.encode(value)
    except (ValueError, RecursionError):
        return _ENCODER.encode(arguments)


def name_key(name: str) -> str:
    """Return what all spellings of a name share, such as `Cancel Order` and `cancel_order`.

    The SQL macro `name_key` gives the same.
    """
    return "".join(filter(str.isalnum, name.lower())) or name


def matches(name: str, globs: Sequence[str]) -> bool:
    return bool(globs) and any(fnmatchcase(name, glob) for glob in globs)


def _shape(value: Any, path: str, ignore: Sequence[str], unordered: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _shape(inner, f"{path}.{key}", ignore, unordered)
            for key, inner in value.items()
            if not matches(f"{path}.{key}", ignore)
        }
    if isinstance(value, list):
        shaped = [_shape(inner, path, ignore, unordered) for inner in value]
        return sorted(shaped, key=_ENCODER.encode) if matches(path, unordered) else shaped
    return value


T = TypeVar("T")

MAX_LOOSE_PAIRS = 40_000  # past this, trying each item with every other takes too long


def unpaired(
    theirs: Sequence[T], ours: Sequence[T], fits: Callable[[T, T], bool]
) -> tuple[list[T], list[T]]:
    """Pair as many items as can be, and return each side's rest."""
    partners = maximum_matching(theirs, ours, fits)
    paired = set(partners.values())
    missed = [one for place, one in enumerate(theirs) if place not in paired]
    return missed, [other for index, other in enumerate(ours) if index not in partners]


def maximum_matching(
    theirs: Sequence[T], ours: Sequence[T], fits: Callable[[T, T], bool]
) -> dict[int, int]:
    """Return as many pairs as can be made, from a place in `ours` to one in `theirs`.

    Equal items pair up first.
    """
    fitting = [[index for index, other in enumerate(ours) if fits(one, other)] for one in theirs]
    partners: dict[int, int] = {}
    for place, one in enumerate(theirs):
        equal = [each for each in fitting[place] if each not in partners and ours[each] == one]
        if equal:
            partners[equal[0]] = place

    def pair(place: int, tried: set[int]) -> bool:
        """It may take another item's partner, if that one can then be given a new one."""
        for index in sorted(fitting[place], key=lambda each: each in partners):
            if index not in tried:
                tried.add(index)
                if index not in partners or pair(partners[index], tried):
                    partners[index] = place
                    return True
        return False

    for place in sorted(set(range(len(theirs))).difference(partners.values())):
        pair(place, set())
    return partners


_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=1024)
def name_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of a name in snake case or camel case."""
    return tuple(word.lower() for word in _NAME_WORD.findall(name))
