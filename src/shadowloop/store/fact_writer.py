"""Append facts to the store, and compact what was appended."""

import heapq
import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass

from filelock import Timeout

from shadowloop.records.facts import Fact
from shadowloop.store import ranges
from shadowloop.store.fact_file import FactFile, file_order, write_facts
from shadowloop.store.folder import FACTS, Store
from shadowloop.store.locks import Lock, LockLost
from shadowloop.store.segments import newest_states

_FULL_FILE_BYTES = 32 * 2**20
_SMALL_FILE_BYTES = 2**20
_MOST_FILES_IN_A_MERGE = 64


@dataclass
class _Claim:
    """A writer's name, its last commit, and whether a later one may exist all the same."""

    name: str
    lock: Lock
    last: int = 0
    is_unsure: bool = True


class FactWriter:
    """Takes the lowest free writer name, and alone appends to and compacts that name's files.

    One thread may commit while another compacts. If the name is lost, it takes another.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shelf = store.shelf
        self._last_received_ns = 0
        self._claim = self._claim_a_name()

    def __enter__(self) -> "FactWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.lock.release()

    @property
    def name(self) -> str:
        return self._claim.name

    def commit(self, facts: Iterable[Fact]) -> int:
        """Store all of the facts durably, and return their number.

        If anything is raised, all are stored or none, and they must not be acknowledged.
        """
        claim = self._held_claim()
        if claim.is_unsure:
            claim.last = max([claim.last, *(each.last for each in self._own_ranges(claim))])
        number, claim.is_unsure = claim.last + 1, True
        self._last_received_ns = max(time.time_ns(), self._last_received_ns + 1)
        written = self._write(claim, number, number, facts, (self._last_received_ns, number))
        # The name's next holder may have merged a range over this number, which hides the file.
        claim.lock.check()
        claim.last, claim.is_unsure = number if written else claim.last, False
        return written

    def compact(self, *, up_to: int | None = None, idle: bool = False) -> bool:
        """Merge recent files if that is worth it, which an idle writer is quicker to think.

        This is what keeps a long run's history from being stored once for each commit.
        """
        claim = self._claim
        ready = [each for each in self._own_ranges(claim) if up_to is None or each.last <= up_to]
        chosen = ranges.choose_merge(
            ready,
            self._shelf.size,
            at_least=2 if idle else 16,
            free_bytes=_SMALL_FILE_BYTES if idle else 0,
            full_bytes=_FULL_FILE_BYTES,
        )[-_MOST_FILES_IN_A_MERGE:]
        if not chosen:
            return False
        merged = heapq.merge(
            *(FactFile(self._shelf, each).all() for each in chosen), key=file_order
        )
        try:
            self._write(claim, chosen[0].first, chosen[-1].last, merged, None)
        except LockLost:
            return False  # the files are another's now
        self._sweep(claim)
        return True

    def tidy(self) -> None:
        while self.compact(idle=True):
            pass

    def _held_claim(self) -> _Claim:
        try:
            self._claim.lock.check()
        except LockLost:
            self._claim.lock.release()
            self._claim = self._claim_a_name()
        return self._claim

    def _claim_a_name(self) -> _Claim:
        claim = _free_name(self._store)
        try:
            # A number is never used twice, even if its file was taken out: tables may have seen it.
            seen = (state["watermarks"].get(claim.name, 0) for state in newest_states(self._shelf))
            claim.last = max(seen, default=0)
            self._shelf.discard_drafts(FACTS, f"{claim.name}-")
            self._sweep(claim)
        except BaseException:
            claim.lock.release()
            raise
        return claim

    def _write(
        self,
        claim: _Claim,
        first: int,
        last: int,
        facts: Iterable[Fact],
        stamp: tuple[int, int] | None,
    ) -> int:
        name = f"{FACTS}/{ranges.range_name(claim.name, first, last)}.parquet"
        draft = self._shelf.draft(name)
        try:
            written = write_facts(draft, facts, stamp)
            if written:
                claim.lock.check()
                self._shelf.publish(name)
            return written
        finally:
            draft.unlink(missing_ok=True)

    def _own_ranges(self, claim: _Claim) -> list[ranges.Range]:
        live, _ = ranges.list_ranges(self._shelf, FACTS)
        return [each for each in live if each.writer == claim.name]

    def _sweep(self, claim: _Claim) -> None:
        _, replaced = ranges.list_ranges(self._shelf, FACTS)
        self._shelf.delete(each.entry for each in replaced if each.writer == claim.name)


def _free_name(store: Store) -> _Claim:
    for number in itertools.count():
        lock = store.lock(f"w{number}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return _Claim(f"w{number}", lock)
    raise AssertionError("unreachable")
