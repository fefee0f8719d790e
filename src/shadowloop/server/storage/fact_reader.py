"""Read facts while writers append and compact."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.fact_file import FactFile
from shadowloop.server.storage.ranges import Range, list_ranges
from shadowloop.server.storage.store import FACTS, Store

Watermarks = Mapping[str, int]  # each writer's last commit


class FactLocation(NamedTuple):
    """A commit. Unlike a file's name, it stays valid through compaction."""

    writer: str
    commit: int


class FactReader:
    def __init__(self, store: Store) -> None:
        self._backend = store.backend
        self._live: list[Range] = []

    def watermarks(self) -> dict[str, int]:
        return {each.writer: each.last for each in self._list()}

    def missing(self, up_to: Watermarks) -> list[str]:
        """Describe the commits that once existed and whose files are gone."""
        self._list()
        return self.missing_as_listed(up_to)

    def missing_as_listed(self, up_to: Watermarks) -> list[str]:
        """By this reader's last look at the store, to which any later commit is missing."""
        gaps, live = [], self._live
        for writer, highest in sorted(up_to.items()):
            held = [each for each in live if each.writer == writer and each.first <= highest]
            starts = [1, *(each.last + 1 for each in held)]
            ends = [*(each.first - 1 for each in held), highest]
            gaps += [
                f"{start} to {end} of writer {writer}"
                for start, end in zip(starts, ends, strict=True)
                if start <= end
            ]
        return gaps

    def new_files(
        self, done: Watermarks, goal: Watermarks
    ) -> Iterator[tuple[FactLocation, Iterator[Fact]]]:
        """Each file past `done`, up to `goal`: its last commit and its new facts."""
        self._list()
        for writer, last in goal.items():
            commit = done.get(writer, 0) + 1
            while commit <= last and (found := self._open(FactLocation(writer, commit))):
                held, file = found
                reached = min(held.last, last)
                whole = commit <= held.first and reached == held.last
                yield (
                    FactLocation(writer, reached),
                    file.all() if whole else file.between(commit, reached),
                )
                commit = reached + 1

    def of_traces(self, places: Mapping[str, Iterable[FactLocation]]) -> Iterator[Fact]:
        """The facts of some traces, given the commits in which each has any."""
        traces_at: dict[FactLocation, set[str]] = defaultdict(set)
        for trace_id, trace_places in places.items():
            for place in trace_places:
                traces_at[place].add(trace_id)
        if traces_at:
            self._list()
        waiting = sorted(traces_at)
        while waiting:
            found = self._open(waiting[0])
            if found is None:
                waiting.pop(0)
                continue
            held, file = found
            covered = [each for each in waiting if each <= (held.writer, held.last)]
            yield from file.of_traces(set().union(*(traces_at[each] for each in covered)))
            waiting = waiting[len(covered) :]

    def transcript_ids(self) -> set[str]:
        ids: set[str] = set()
        for writer in self.watermarks():
            commit = 1
            while found := self._open(FactLocation(writer, commit)):
                ids.update(found[1].transcript_ids())
                commit = found[0].last + 1
        return ids

    def _list(self) -> list[Range]:
        self._live, _ = list_ranges(self._backend, FACTS)
        return self._live

    def _open(self, place: FactLocation) -> tuple[Range, FactFile] | None:
        """The writer's first file that holds this commit or a later one."""
        live = self._live
        while True:
            later = (
                each for each in live if each.writer == place.writer and each.last >= place.commit
            )
            held = next(later, None)
            if held is None:
                return None
            try:
                return held, FactFile(self._backend, held)
            except FileNotFoundError:
                live = self._list()  # it was compacted just now
                if held in live:
                    raise
