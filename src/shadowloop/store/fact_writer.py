"""Append facts to the store, and compact what was appended."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from filelock import Timeout

from shadowloop.records.facts import Fact
from shadowloop.store import ranges
from shadowloop.store.erased import Erased, ErasedNote
from shadowloop.store.fact_file import write_facts
from shadowloop.store.folder import FACTS, Store
from shadowloop.store.locks import Lock, LockLost
from shadowloop.store.rewriting import (
    FULL_FILE_BYTES,
    MOST_FILES_IN_A_MERGE,
    all_writers,
    file_name,
    live_files,
    rewriting,
)
from shadowloop.store.segments import newest_states

_SMALL_FILE_BYTES = 2**20
_ADJUSTMENT_NS = 60 * 10**9


@dataclass
class _Claim:
    """A writer's name, its last commit, and whether a later one may exist all the same."""

    name: str
    lock: Lock
    last: int = 0
    is_unsure: bool = True


class FactWriter:
    """Takes the lowest free writer name, and alone appends to that name's files.

    One thread may commit while another compacts. If the name is lost, it takes another.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shelf = store.shelf
        self._erased = ErasedNote(store.shelf)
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
        """Store all of the facts durably but for erased traces, and return their number.

        If anything is raised, all are stored or none, and they must not be acknowledged.
        """
        with self._store.troubles.noting("storing"):
            return self._commit(facts)

    def _commit(self, facts: Iterable[Fact]) -> int:
        claim = self._held_claim()
        if claim.is_unsure:
            stored = live_files(self._store, claim.name)
            claim.last = max([claim.last, *(each.last for each in stored)])
        number, claim.is_unsure = claim.last + 1, True
        self._last_received_ns = _after(self._last_received_ns, time.time_ns())
        erased, traces = self._erased.current(), set[str]()
        written = self._write(claim, number, _not_erased(facts, erased, traces))
        # An erasure that began meanwhile may have looked for its traces before this file was there.
        now = self._erased.current()
        if now is not erased and (overtaken := [*filter(now.covers, traces)]):
            with rewriting(self._store, claim.name) as files:
                files.remove(overtaken, [number], number, later_too=False)
                files.sweep()
        # The name's next holder may have merged a range over this number, which hides the file.
        claim.lock.check()
        claim.last, claim.is_unsure = number if written else claim.last, False
        return written

    def compact(self, *, up_to: int | None = None, idle: bool = False) -> bool:
        """Merge recent files if that is worth it, which an idle writer is quicker to think.

        This is what keeps a long run's history from being stored once for each commit.
        """
        with self._store.troubles.noting("compaction"):
            return self._compact(up_to, idle)

    def _compact(self, up_to: int | None, idle: bool) -> bool:
        name = self._claim.name

        def choose() -> list[ranges.Range]:
            live = live_files(self._store, name)
            return ranges.choose_merge(
                [each for each in live if up_to is None or each.last <= up_to],
                self._shelf.size,
                at_least=2 if idle else 16,
                free_bytes=_SMALL_FILE_BYTES if idle else 0,
                full_bytes=FULL_FILE_BYTES,
            )[-MOST_FILES_IN_A_MERGE:]

        with contextlib.suppress(FileNotFoundError):  # another process merged it just now
            if not choose():
                return False
        try:
            with rewriting(self._store, name, wait_s=0) as files:
                if chosen := choose():
                    files.merge(chosen)
                    files.sweep()
                return bool(chosen)
        except (Timeout, LockLost):
            return False  # the files are in another's hands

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
            with contextlib.suppress(Timeout), rewriting(self._store, claim.name, 0) as files:
                self._shelf.discard_drafts(FACTS, f"{claim.name}-")
                files.sweep()
            self._clear_up_after_others()
        except BaseException:
            claim.lock.release()
            raise
        return claim

    def _clear_up_after_others(self) -> None:
        """A killed `import` leaves a draft under a name that may never be taken again."""
        for other in () if self._shelf.is_shared else all_writers(self._store):
            with contextlib.suppress(Timeout), rewriting(self._store, other, 0) as files:
                files.discard_drafts()
                files.sweep()

    def _write(self, claim: _Claim, number: int, facts: Iterable[Fact]) -> int:
        name = file_name(claim.name, number, number)
        draft = self._shelf.draft(name)
        try:
            written = write_facts(draft, facts, (self._last_received_ns, number))
            if written:
                claim.lock.check()
                self._shelf.publish(name)
            return written
        finally:
            draft.unlink(missing_ok=True)


def _after(last_ns: int, now_ns: int) -> int:
    """Commits stay in order while a clock is adjusted, but follow one that was put right."""
    return last_ns + 1 if 0 <= last_ns - now_ns < _ADJUSTMENT_NS else now_ns


def _not_erased(facts: Iterable[Fact], erased: Erased, passed: set[str]) -> Iterator[Fact]:
    """Adds to `passed` the traces that it lets through."""
    for fact in facts:
        if fact.trace_id in passed or not (erased and erased.covers(fact.trace_id)):
            passed.add(fact.trace_id)
            yield fact


def _free_name(store: Store) -> _Claim:
    for number in itertools.count():
        lock = store.lock(f"w{number}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return _Claim(f"w{number}", lock)
    raise AssertionError("unreachable")
