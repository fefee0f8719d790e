"""The canonical forms of arguments and names, and the pairing of two lists' items."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, TypeVar


def _parse_float(literal: str) -> int | float:
    """Read 5.0 as 5, keeping every digit of a long whole number."""
    number = float(literal)
    return int(Decimal(literal)) if number.is_integer() and number else number or 0


_DECODER = json.JSONDecoder(parse_float=_parse_float, strict=False)
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))

T = TypeVar("T")

# Beyond this many pairs, trying each item with every other takes too long.
MAX_LOOSE_PAIRS = 40_000

_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def canonical_arguments(
    tool: str, arguments: str, ignore: Sequence[str] = (), unordered: Sequence[str] = ()
) -> str:
    """Return arguments as JSON that is the same for any spacing, key order and spelling of numbers.

    `ignore` and `unordered` are globs over `tool.argument`, with further dots for nested keys. Text
    that is not JSON is returned as a JSON string.
    """
    try:
        value = parse_canonical_json(arguments.strip() or "{}")
        if ignore or unordered:
            value = _apply_settings(value, tool, ignore, unordered)
        return _ENCODER.encode(value)
    except (ValueError, RecursionError):
        return _ENCODER.encode(arguments)


def parse_canonical_json(text: str) -> Any:
    """Return the value of JSON text, in which 5.0 reads as 5."""
    return _DECODER.decode(text)


def name_key(name: str) -> str:
    """Return what all spellings of a name share, such as `Cancel Order` and `cancel_order`.

    The SQL macro `name_key` gives the same.
    """
    return "".join(filter(str.isalnum, name.lower())) or name


@lru_cache(maxsize=1024)
def name_words(name: str) -> tuple[str, ...]:
    """Return the lower-case words of a name in snake case or camel case."""
    return tuple(word.lower() for word in _NAME_WORD.findall(name))


def matches(name: str, globs: Sequence[str]) -> bool:
    """Return whether a name matches any of the globs."""
    return bool(globs) and any(fnmatchcase(name, glob) for glob in globs)


def unpaired(
    left: Sequence[T], right: Sequence[T], fits: Callable[[T, T], bool]
) -> tuple[list[T], list[T]]:
    """Pair as many items as possible, and return the unpaired items of each side."""
    partners = maximum_matching(left, right, fits)
    paired = set(partners.values())
    missed = [item for i, item in enumerate(left) if i not in paired]
    return missed, [item for j, item in enumerate(right) if j not in partners]


def maximum_matching(
    left: Sequence[T], right: Sequence[T], fits: Callable[[T, T], bool]
) -> dict[int, int]:
    """Return a largest set of pairs that fit, mapping an index `j` in `right` to an `i` in `left`.

    Equal items are paired first. The rest are matched by augmenting paths.
    """
    fitting = [[j for j, other in enumerate(right) if fits(one, other)] for one in left]
    partners: dict[int, int] = {}
    for i, one in enumerate(left):
        equal = [j for j in fitting[i] if j not in partners and right[j] == one]
        if equal:
            partners[equal[0]] = i

    def pair(i: int, tried: set[int]) -> bool:
        """Find a partner for an item, taking one from another item if that can be re-paired."""
        for j in sorted(fitting[i], key=lambda j: j in partners):
            if j not in tried:
                tried.add(j)
                if j not in partners or pair(partners[j], tried):
                    partners[j] = i
                    return True
        return False

    for i in sorted(set(range(len(left))).difference(partners.values())):
        pair(i, set())
    return partners


def _apply_settings(value: Any, path: str, ignore: Sequence[str], unordered: Sequence[str]) -> Any:
    """Return a value without its ignored keys, and with its unordered lists sorted."""
    if isinstance(value, dict):
        return {
            key: _apply_settings(inner, f"{path}.{key}", ignore, unordered)
            for key, inner in value.items()
            if not matches(f"{path}.{key}", ignore)
        }
    if isinstance(value, list):
        items = [_apply_settings(inner, path, ignore, unordered) for inner in value]
        return sorted(items, key=_ENCODER.encode) if matches(path, unordered) else items
    return value
