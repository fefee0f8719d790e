"""Files named `<writer>-<first>-<last>` for the commits that they hold.

Compaction publishes one wider range and only then deletes its parts. Readers skip a range that
lies inside another, so they see each commit once at every moment, after a crash too.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shadowloop.store.shelf import Entry, Shelf

_NAME = re.compile(r"(\w+)-(\d+)-(\d+)(\.parquet)?")


@dataclass(frozen=True, slots=True)
class Range:
    writer: str
    first: int
    last: int
    entry: Entry


def range_name(writer: str, first: int, last: int) -> str:
    return f"{writer}-{first:010d}-{last:010d}"


def list_ranges(shelf: Shelf, folder: str) -> tuple[list[Range], list[Range]]:
    """The live ranges in order, and those that a wider one has replaced."""
    found = [
        Range(match[1], int(match[2]), int(match[3]), entry)
        for entry in shelf.listing(folder)
        if (match := _NAME.fullmatch(entry.last_part))
    ]
    live: list[Range] = []
    replaced: list[Range] = []
    for each in sorted(found, key=lambda each: (each.writer, each.first, -each.last)):
        inside = bool(live) and live[-1].writer == each.writer and each.last <= live[-1].last
        (replaced if inside else live).append(each)
    return live, replaced


def choose_merge(
    ranges: Sequence[Range],
    size_of: Callable[[Entry], int],
    *,
    at_least: int,
    free_bytes: int,
    full_bytes: int,
) -> list[Range]:
    """The newest consecutive ranges that are worth merging now, or none.

    An older range joins when it is no larger than all the newer ones together, so that a byte is
    rewritten a logarithmic number of times. Up to `free_bytes`, it joins in any case.
    """
    chosen: list[Range] = []
    candidates: list[Range] = []
    total = 0
    for each in reversed(ranges):
        size = size_of(each.entry)
        if size >= full_bytes or (candidates and each.last + 1 != candidates[0].first):
            break
        candidates.insert(0, each)
        if size <= max(total, free_bytes):
            chosen = list(candidates)
        total += size
    return chosen if len(chosen) >= at_least else []
