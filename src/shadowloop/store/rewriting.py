"""Change a writer's stored files: merge them, or take traces out of them.

Any process may, under a lock for each writer that does not hold up its commits. A file that is
emptied stays, until it is merged with its neighbours: so no commit ever seems to be missing, and
no number comes free.
"""

import bisect
import contextlib
import heapq
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from filelock import Timeout

from shadowloop.records.facts import Fact
from shadowloop.store import ranges
from shadowloop.store.fact_file import FactFile, file_order, write_facts
from shadowloop.store.folder import FACTS, Store
from shadowloop.store.locks import Lock

FULL_FILE_BYTES = 32 * 2**20
MOST_FILES_IN_A_MERGE = 64
_MERGE_BYTES = 32 * 2**20


class WriterFiles:
    """`rewriting` makes one."""

    def __init__(self, store: Store, writer: str, lock: Lock) -> None:
        self._store = store
        self._shelf = store.shelf
        self._writer = writer
        self._lock = lock

    def live(self) -> list[ranges.Range]:
        return live_files(self._store, self._writer)

    def merge(self, parts: Sequence[ranges.Range]) -> None:
        """The parts are left for `sweep`.

        A merge holds a row group of each part. Where those are large, several files result.
        """
        groups: list[list[tuple[ranges.Range, FactFile]]] = [[]]
        held = 0
        for part in parts:
            file = FactFile(self._shelf, part)
            held += file.bytes_at_once
            if held > _MERGE_BYTES and len(groups[-1]) > 1:
                groups.append([])
                held = file.bytes_at_once
            groups[-1].append((part, file))
        for group in groups:
            if len(group) > 1:
                merged = heapq.merge(*(file.all() for _, file in group), key=file_order)
                self._write(group[0][0].first, group[-1][0].last, merged, replace=False)

    def gather(self, most_bytes: int, up_to: float = math.inf) -> None:
        """Merge neighbours, however old, that take no more than `most_bytes` together."""
        while groups := ranges.small_neighbours(
            [each for each in self.live() if each.last <= up_to],
            self._shelf.size,
            most_bytes=most_bytes,
            most_ranges=MOST_FILES_IN_A_MERGE,
        ):
            for parts in groups:
                self.merge(parts)
            self.sweep()

    def remove(
        self, traces: Collection[str], commits: Iterable[int], known_to: int, *, later_too: bool
    ) -> None:
        """`commits` are all those up to `known_to` that hold these traces. No other is read."""
        traces, in_order = set(traces), sorted(commits)
        last = math.inf if later_too else known_to

        def goes(trace_id: str, commit: int) -> bool:
            return trace_id in traces and commit <= last

        for held in self.live():
            is_named = bisect.bisect_left(in_order, held.first) < bisect.bisect(in_order, held.last)
            if is_named or (later_too and held.last > known_to):
                file = FactFile(self._shelf, held)
                going = list(itertools.starmap(goes, file.traces_by_commit()))
                if any(going):
                    stored = () if all(going) else file.all()
                    kept = (fact for fact in stored if not goes(fact.trace_id, fact.commit))
                    self._write(held.first, held.last, kept, replace=True)

    def sweep(self) -> None:
        _, replaced = ranges.list_ranges(self._shelf, FACTS)
        self._shelf.delete(each.entry for each in replaced if each.writer == self._writer)

    def discard_drafts(self) -> None:
        """All but that of a commit which the writer may be making just now."""
        try:
            with self._store.lock(self._writer).acquire(blocking=False):
                self._shelf.discard_drafts(FACTS, f"{self._writer}-")
        except Timeout:
            next_commit = max((each.last for each in self.live()), default=0) + 1
            for prefix in ranges.prefixes_before(self._writer, next_commit):
                self._shelf.discard_drafts(FACTS, prefix)

    def _write(self, first: int, last: int, facts: Iterable[Fact], *, replace: bool) -> None:
        name = file_name(self._writer, first, last)
        draft = self._shelf.draft(name)
        try:
            write_facts(draft, facts)
            self._shelf.publish(name, replace=replace, lock=self._lock)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def rewriting(store: Store, writer: str, wait_s: float = math.inf) -> Iterator[WriterFiles]:
    """Raises `filelock.Timeout`."""
    lock = store.lock(f"files-{writer}")
    with lock.acquire(timeout=wait_s):
        yield WriterFiles(store, writer, lock)


def file_name(writer: str, first: int, last: int) -> str:
    return f"{FACTS}/{ranges.range_name(writer, first, last)}.parquet"


def live_files(store: Store, writer: str) -> list[ranges.Range]:
    return [each for each in ranges.list_ranges(store.shelf, FACTS)[0] if each.writer == writer]


def writers_to_sweep(store: Store) -> set[str]:
    """Return the writers with a file that lies inside a wider one, which no reader opens.

    A killed writer's last commit can reach a bucket so late that it is one of these.
    """
    return {each.writer for each in ranges.list_ranges(store.shelf, FACTS)[1]}


def all_writers(store: Store) -> list[str]:
    """Also any that died during its first commit, and left only a draft and its lock."""
    locks = (re.fullmatch(r"(w\d+)\.lock", each.last_part) for each in store.shelf.listing("locks"))
    with_files = {each.writer for each in ranges.list_ranges(store.shelf, FACTS)[0]}
    return sorted(with_files | {match[1] for match in locks if match})
