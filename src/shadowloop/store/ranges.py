"""Files named `<writer>-<first>-<last>` for the commits that they hold.

Compaction publishes one wider range and only then deletes its parts. Readers skip a range that
lies inside another, so they see each commit once at every moment, after a crash too.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

_NAME = re.compile(r"(\w+)-(\d+)-(\d+)(\.parquet)?")


@dataclass(frozen=True, slots=True)
class Range:
    writer: str
    first: int
    last: int
    path: Path

    @property
    def size(self) -> int:
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files)


def range_name(writer: str, first: int, last: int) -> str:
    return f"{writer}-{first:010d}-{last:010d}"


def list_ranges(folder: Path) -> tuple[list[Range], list[Range]]:
    """The live ranges in order, and those that a wider one has replaced."""
    found = [
        Range(match[1], int(match[2]), int(match[3]), folder / name)
        for name in _steady_listing(folder)
        if (match := _NAME.fullmatch(name))
    ]
    live: list[Range] = []
    replaced: list[Range] = []
    for each in sorted(found, key=lambda each: (each.writer, each.first, -each.last)):
        inside = bool(live) and live[-1].writer == each.writer and each.last <= live[-1].last
        (replaced if inside else live).append(each)
    return live, replaced


def _steady_listing(folder: Path) -> set[str]:
    """A listing made during a compaction can miss both the parts and their replacement."""
    names = set(os.listdir(folder))  # noqa: PTH208 (names alone are wanted, quickly)
    while not names <= (again := set(os.listdir(folder))):  # noqa: PTH208
        names = again
    return again


def choose_merge(
    ranges: Sequence[Range], *, at_least: int, free_bytes: int, full_bytes: int
) -> list[Range]:
    """The newest consecutive ranges that are worth merging now, or none.

    An older range joins when it is no larger than all the newer ones together, so that a byte is
    rewritten a logarithmic number of times. Up to `free_bytes`, it joins in any case.
    """
    chosen: list[Range] = []
    candidates: list[Range] = []
    total = 0
    for each in reversed(ranges):
        size = each.size
        if size >= full_bytes or (candidates and each.last + 1 != candidates[0].first):
            break
        candidates.insert(0, each)
        if size <= max(total, free_bytes):
            chosen = list(candidates)
        total += size
    return chosen if len(chosen) >= at_least else []


def delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        # Windows keeps what a reader has open; the next sweep takes it.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if path.is_dir():
                # Renamed first, so that no reader takes half a folder for a whole one.
                shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.draft")))
            else:
                path.unlink()
