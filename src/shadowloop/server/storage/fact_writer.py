"""Appending facts to the store, with one sync for all that arrive together, and rewriting its
files.
"""

import bisect
import contextlib
import heapq
import itertools
import math
import queue
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from filelock import Timeout

from shadowloop.records.errors import StoreError
from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage import ranges
from shadowloop.server.storage.backend import Lock, LockLost
from shadowloop.server.storage.fact_file import FactFile, file_order, write_facts
from shadowloop.server.storage.segments import newest_states
from shadowloop.server.storage.state_files import Erased, ErasedFile
from shadowloop.server.storage.store import FACTS, Store

# Change a writer's stored files: merge them, or take traces out of them.
#
# Any process may, under a lock for each writer that does not hold up its commits. A file that is
# emptied stays, until it is merged with its neighbours: so no commit ever seems to be missing, and
# no number comes free.


FULL_FILE_BYTES = 32 * 2**20
MAX_FILES_IN_A_MERGE = 64
_MERGE_BYTES = 32 * 2**20


class WriterFiles:
    """`rewriting` makes one."""

    def __init__(self, store: Store, writer: str, lock: Lock) -> None:
        self._store = store
        self._backend = store.backend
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
            file = FactFile(self._backend, part)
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
            self._backend.size,
            most_bytes=most_bytes,
            most_ranges=MAX_FILES_IN_A_MERGE,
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
                file = FactFile(self._backend, held)
                going = list(itertools.starmap(goes, file.traces_by_commit()))
                if any(going):
                    stored = () if all(going) else file.all()
                    kept = (fact for fact in stored if not goes(fact.trace_id, fact.commit))
                    self._write(held.first, held.last, kept, replace=True)

    def sweep(self) -> None:
        _, replaced = ranges.list_ranges(self._backend, FACTS)
        self._backend.delete(each.entry for each in replaced if each.writer == self._writer)

    def discard_drafts(self) -> None:
        """All but that of a commit which the writer may be making just now."""
        try:
            with self._store.lock(self._writer).acquire(blocking=False):
                self._backend.discard_drafts(FACTS, f"{self._writer}-")
        except Timeout:
            next_commit = max((each.last for each in self.live()), default=0) + 1
            for prefix in ranges.prefixes_before(self._writer, next_commit):
                self._backend.discard_drafts(FACTS, prefix)

    def _write(self, first: int, last: int, facts: Iterable[Fact], *, replace: bool) -> None:
        name = file_name(self._writer, first, last)
        draft = self._backend.draft(name)
        try:
            write_facts(draft, facts)
            self._backend.publish(name, replace=replace, lock=self._lock)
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
    return [each for each in ranges.list_ranges(store.backend, FACTS)[0] if each.writer == writer]


def writers_to_sweep(store: Store) -> set[str]:
    """Return the writers with a file that lies inside a wider one, which no reader opens.

    A killed writer's last commit can reach a bucket so late that it is one of these.
    """
    return {each.writer for each in ranges.list_ranges(store.backend, FACTS)[1]}


def all_writers(store: Store) -> list[str]:
    """Also any that died during its first commit, and left only a draft and its lock."""
    locks = (
        re.fullmatch(r"(w\d+)\.lock", each.last_part) for each in store.backend.listing("locks")
    )
    with_files = {each.writer for each in ranges.list_ranges(store.backend, FACTS)[0]}
    return sorted(with_files | {match[1] for match in locks if match})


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
        self._backend = store.backend
        self._erased = ErasedFile(store.backend)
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
        with self._store.health.noting("storing"):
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
        with self._store.health.noting("compaction"):
            return self._compact(up_to, idle)

    def _compact(self, up_to: int | None, idle: bool) -> bool:
        name = self._claim.name

        def choose() -> list[ranges.Range]:
            live = live_files(self._store, name)
            return ranges.choose_merge(
                [each for each in live if up_to is None or each.last <= up_to],
                self._backend.size,
                at_least=2 if idle else 16,
                free_bytes=_SMALL_FILE_BYTES if idle else 0,
                full_bytes=FULL_FILE_BYTES,
            )[-MAX_FILES_IN_A_MERGE:]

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
            seen = (
                state["watermarks"].get(claim.name, 0) for state in newest_states(self._backend)
            )
            claim.last = max(seen, default=0)
            with contextlib.suppress(Timeout), rewriting(self._store, claim.name, 0) as files:
                self._backend.discard_drafts(FACTS, f"{claim.name}-")
                files.sweep()
            self._clear_up_after_others()
        except BaseException:
            claim.lock.release()
            raise
        return claim

    def _clear_up_after_others(self) -> None:
        """A killed `import` leaves a draft under a name that may never be taken again."""
        for other in () if self._backend.is_shared else all_writers(self._store):
            with contextlib.suppress(Timeout), rewriting(self._store, other, 0) as files:
                files.discard_drafts()
                files.sweep()

    def _write(self, claim: _Claim, number: int, facts: Iterable[Fact]) -> int:
        name = file_name(claim.name, number, number)
        draft = self._backend.draft(name)
        try:
            written = write_facts(draft, facts, (self._last_received_ns, number))
            if written:
                claim.lock.check()
                self._backend.publish(name)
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


_Submission = tuple[Sequence[Fact], Future[None]]


class Committer:
    def __init__(self, writer: FactWriter, on_commit: Callable[[], None] = lambda: None) -> None:
        self._writer = writer
        self._on_commit = on_commit
        self._waiting: queue.SimpleQueue[_Submission | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="committer", daemon=True)

    def __enter__(self) -> "Committer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.put(None)
        self._thread.join()

    def submit(self, facts: Sequence[Fact]) -> Future[None]:
        """The future is done when the facts are durable, or holds the reason why they are not."""
        durable: Future[None] = Future()
        durable.set_running_or_notify_cancel()
        self._waiting.put((facts, durable))
        return durable

    def _work(self) -> None:
        closing = False
        while not closing:
            taken = [self._waiting.get()]
            while not self._waiting.empty():
                taken.append(self._waiting.get())
            closing = None in taken
            self._commit([submission for submission in taken if submission is not None])

    def _commit(self, submissions: list[_Submission]) -> None:
        facts = sorted((fact for batch, _ in submissions for fact in batch), key=file_order)
        try:
            self._writer.commit(facts)
        except Exception as error:  # noqa: BLE001 (handed to each caller, who must not acknowledge)
            # Callers try again, or have their senders do so, after an `OSError`.
            reason = OSError(str(error)) if isinstance(error, StoreError) else error
            for _, durable in submissions:
                durable.set_exception(reason)
            return
        for _, durable in submissions:
            durable.set_result(None)
        self._on_commit()
