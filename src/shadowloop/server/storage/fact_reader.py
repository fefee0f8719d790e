"""Reading facts while writers append and compact."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.fact_file import FactFile
from shadowloop.server.storage.ranges import Range, list_ranges
from shadowloop.server.storage.store import FACTS, Store

Watermarks = Mapping[str, int]
"""The number of each writer's last commit."""


class FactLocation(NamedTuple):
    """The commit that holds a fact. Unlike a file's name, it stays valid through compaction."""

    writer: str
    commit: int


class FactReader:
    """Reads a store's facts. It needs no lock."""

    def __init__(self, store: Store) -> None:
        self._backend = store.backend
        self._live: list[Range] = []

    def watermarks(self) -> dict[str, int]:
        """Return the last commit of each writer."""
        return {commits.writer: commits.last for commits in self._list()}

    def missing(self, up_to: Watermarks) -> list[str]:
        """Describe the commits that once existed and whose files are gone."""
        self._list()
        return self.missing_as_listed(up_to)

    def missing_as_listed(self, up_to: Watermarks) -> list[str]:
        """Like `missing`, but by this reader's last listing, which lacks any later commit."""
        gaps, live = [], self._live
        for writer, highest in sorted(up_to.items()):
            present = [
                commits for commits in live if commits.writer == writer and commits.first <= highest
            ]
            starts = [1, *(commits.last + 1 for commits in present)]
            ends = [*(commits.first - 1 for commits in present), highest]
            gaps += [
                f"{start} to {end} of writer {writer}"
                for start, end in zip(starts, ends, strict=True)
                if start <= end
            ]
        return gaps

    def new_files(
        self, done: Watermarks, goal: Watermarks
    ) -> Iterator[tuple[FactLocation, Iterator[Fact]]]:
        """Yield the last commit and the new facts of each file after `done`, up to `goal`."""
        self._list()
        for writer, last in goal.items():
            commit = done.get(writer, 0) + 1
            while commit <= last and (found := self._open(FactLocation(writer, commit))):
                commit_range, file = found
                reached = min(commit_range.last, last)
                whole = commit <= commit_range.first and reached == commit_range.last
                yield (
                    FactLocation(writer, reached),
                    file.all() if whole else file.between(commit, reached),
                )
                commit = reached + 1

    def of_traces(self, locations: Mapping[str, Iterable[FactLocation]]) -> Iterator[Fact]:
        """Yield the facts of some traces, given the commits in which each has any."""
        traces_at: dict[FactLocation, set[str]] = defaultdict(set)
        for trace_id, trace_locations in locations.items():
            for location in trace_locations:
                traces_at[location].add(trace_id)
        if traces_at:
            self._list()
        waiting = sorted(traces_at)
        while waiting:
            found = self._open(waiting[0])
            if found is None:
                waiting.pop(0)
                continue
            commit_range, file = found
            covered = [
                other for other in waiting if other <= (commit_range.writer, commit_range.last)
            ]
            yield from file.of_traces(set().union(*(traces_at[other] for other in covered)))
            waiting = waiting[len(covered) :]

    def transcripts(self) -> Iterator[tuple[str, bytes]]:
        """Yield the trace id and the envelope of each imported transcript."""
        for writer in self.watermarks():
            commit = 1
            while found := self._open(FactLocation(writer, commit)):
                yield from found[1].transcripts()
                commit = found[0].last + 1

    def _list(self) -> list[Range]:
        self._live, _ = list_ranges(self._backend, FACTS)
        return self._live

    def _open(self, location: FactLocation) -> tuple[Range, FactFile] | None:
        """Open the writer's first file that holds this commit or a later one."""
        live = self._live
        while True:
            later = (
                commits
                for commits in live
                if commits.writer == location.writer and commits.last >= location.commit
            )
            commit_range = next(later, None)
            if commit_range is None:
                return None
            try:
                return commit_range, FactFile(self._backend, commit_range)
            except FileNotFoundError:
                live = self._list()  # The file was compacted just now.
                if commit_range in live:
                    raise
