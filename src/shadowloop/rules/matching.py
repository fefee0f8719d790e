"""Pair the items of two lists, where an item may fit several of the other's."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

MOST_LOOSE_PAIRS = 40_000  # past this, trying each item with every other takes too long


def unpaired(
    theirs: Sequence[T], ours: Sequence[T], fits: Callable[[T, T], bool]
) -> tuple[list[T], list[T]]:
    """Pair as many as can be, and give each side's rest. Equal items pair up first."""
    fitting = [[index for index, other in enumerate(ours) if fits(one, other)] for one in theirs]
    partners: dict[int, int] = {}  # a place in `ours` to one in `theirs`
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

    paired = set(partners.values())
    left = [place for place in range(len(theirs)) if place not in paired]
    missed = [theirs[place] for place in left if not pair(place, set())]
    return missed, [other for index, other in enumerate(ours) if index not in partners]
