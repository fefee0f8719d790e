"""Files named `<writer>-<first>-<last>` for the commits that they hold.

Compaction publishes one wider range and only then deletes its parts. Readers skip a range that
lies inside another, so they see each commit once at every moment, after a crash too.
A folder cannot be replaced under its name, so a later edition of a range adds `-<edition>`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shadowloop.server.storage.backend import StorageBackend, StorageEntry

_NAME = re.compile(r"(\w+)-(\d+)-(\d+)(?:-(\d+))?(\.parquet)?")


@dataclass(frozen=True, slots=True)
class Range:
    """A file or a segment that holds one writer's commits from `first` to `last`."""

    writer: str
    first: int
    last: int
    entry: StorageEntry
    edition: int = 0


def range_name(writer: str, first: int, last: int, edition: int = 0) -> str:
    """Return a range's name, without a suffix."""
    return f"{writer}-{first:010d}-{last:010d}" + (f"-{edition}" if edition else "")


def prefixes_before(writer: str, commit: int) -> list[str]:
    """Return prefixes that match just the names of the ranges which begin before `commit`."""
    digits = f"{commit:010d}"
    return [
        f"{writer}-{digits[:place]}{lower}"
        for place, digit in enumerate(digits)
        for lower in range(int(digit))
    ]


def list_ranges(backend: StorageBackend, folder: str) -> tuple[list[Range], list[Range]]:
    """List a folder, and return its live ranges and its replaced ones."""
    return ranges_among(backend.listing(folder))


def ranges_among(entries: Iterable[StorageEntry]) -> tuple[list[Range], list[Range]]:
    """Return the live ranges in order, and those that a wider one has replaced."""
    found = [
        Range(match[1], int(match[2]), int(match[3]), entry, int(match[4] or 0))
        for entry in entries
        if (match := _NAME.fullmatch(entry.last_part))
    ]
    live: list[Range] = []
    replaced: list[Range] = []
    for commits in sorted(
        found, key=lambda commits: (commits.writer, commits.first, -commits.last, -commits.edition)
    ):
        inside = bool(live) and live[-1].writer == commits.writer and commits.last <= live[-1].last
        (replaced if inside else live).append(commits)
    return live, replaced


def choose_merge(
    ranges: Sequence[Range],
    size_of: Callable[[StorageEntry], int],
    *,
    at_least: int,
    free_bytes: int,
    full_bytes: int,
) -> list[Range]:
    """Return the newest consecutive ranges that are worth merging now, or none.

    An older range joins when it is no larger than all the newer ones together, so that a byte is
    rewritten a logarithmic number of times. Up to `free_bytes`, it joins in any case.
    """
    chosen: list[Range] = []
    candidates: list[Range] = []
    total = 0
    for commits in reversed(ranges):
        size = size_of(commits.entry)
        if size >= full_bytes or (candidates and commits.last + 1 != candidates[0].first):
            break
        candidates.insert(0, commits)
        if size <= max(total, free_bytes):
            chosen = list(candidates)
        total += size
    return chosen if len(chosen) >= at_least else []


def small_neighbours(
    ranges: Sequence[Range],
    size_of: Callable[[StorageEntry], int],
    *,
    max_bytes: int,
    max_ranges: int,
) -> list[list[Range]]:
    """Return groups of two or more consecutive ranges, of any age, that fit these limits."""
    groups: list[list[Range]] = []
    total = 0
    for commits in ranges:
        size = size_of(commits.entry)
        follows = bool(groups) and groups[-1][-1].last + 1 == commits.first
        if not follows or total + size > max_bytes or len(groups[-1]) == max_ranges:
            groups.append([])
            total = 0
        groups[-1].append(commits)
        total += size
    return [group for group in groups if len(group) > 1]
