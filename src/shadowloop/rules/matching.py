"""Pair the items of two lists, where an item may fit several of the other's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

MOST_LOOSE_PAIRS = 40_000  # past this, trying each item with every other takes too long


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
