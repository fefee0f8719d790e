"""Append facts to the store, and compact what was appended."""

import heapq
import itertools
import time
from collections.abc import Iterable

from filelock import FileLock, Timeout

from shadowloop.records.facts import Fact
from shadowloop.store import ranges
from shadowloop.store.durable import draft_of, publish
from shadowloop.store.fact_file import FactFile, file_order, write_facts
from shadowloop.store.folder import Store
from shadowloop.store.segments import newest_states

_FULL_FILE_BYTES = 32 * 2**20
_SMALL_FILE_BYTES = 2**20
_MOST_FILES_IN_A_MERGE = 64


class FactWriter:
    """Takes the lowest free writer name, and alone appends to and compacts that name's files.

    One thread may commit while another compacts.
    """

    def __init__(self, store: Store) -> None:
        self._folder = store.facts
        self.name, self._lock = _free_name(store)
        # A number is never used twice, even if its file was taken out: tables may have seen it.
        seen = [state["watermarks"].get(self.name, 0) for state in newest_states(store.derived)]
        self._last = max([0, *seen, *(each.last for each in self._own_ranges())])
        self._last_received_ns = 0
        ranges.delete(self._folder.glob(f".{self.name}-*"))
        self._sweep()

    def __enter__(self) -> "FactWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def commit(self, facts: Iterable[Fact]) -> int:
        """Store all of the facts durably, or none if anything is raised. Returns their number."""
        number = self._last + 1
        self._last_received_ns = max(time.time_ns(), self._last_received_ns + 1)
        return self._write(number, number, facts, (self._last_received_ns, number))

    def compact(self, *, up_to: int | None = None, idle: bool = False) -> bool:
        """Merge recent files if that is worth it, which an idle writer is quicker to think.

        This is what keeps a long run's history from being stored once for each commit.
        """
        ready = [each for each in self._own_ranges() if up_to is None or each.last <= up_to]
        chosen = ranges.choose_merge(
            ready,
            at_least=2 if idle else 16,
            free_bytes=_SMALL_FILE_BYTES if idle else 0,
            full_bytes=_FULL_FILE_BYTES,
        )[-_MOST_FILES_IN_A_MERGE:]
        if not chosen:
            return False
        parts = [FactFile(each.path, self.name).all() for each in chosen]
        self._write(chosen[0].first, chosen[-1].last, heapq.merge(*parts, key=file_order), None)
        self._sweep()
        return True

    def tidy(self) -> None:
        while self.compact(idle=True):
            pass

    def _write(
        self, first: int, last: int, facts: Iterable[Fact], stamp: tuple[int, int] | None
    ) -> int:
        path = self._folder / f"{ranges.range_name(self.name, first, last)}.parquet"
        try:
            written = write_facts(draft_of(path), facts, stamp)
            if written:
                publish(path)
            return written
        finally:
            draft_of(path).unlink(missing_ok=True)
            # Even where the last sync failed, a reader may have seen this number.
            if stamp is not None and path.exists():
                self._last = last

    def _own_ranges(self) -> list[ranges.Range]:
        return [each for each in ranges.list_ranges(self._folder)[0] if each.writer == self.name]

    def _sweep(self) -> None:
        _, replaced = ranges.list_ranges(self._folder)
        ranges.delete(each.path for each in replaced if each.writer == self.name)


def _free_name(store: Store) -> tuple[str, FileLock]:
    for number in itertools.count():
        lock = store.lock(f"w{number}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return f"w{number}", lock
    raise AssertionError("unreachable")
