"""Appending facts to the store, and rewriting its files.

`FactWriter` makes commits. `Committer` groups the requests that arrive together into one commit, so
that they share one sync. `WriterFiles` merges stored files, or takes traces out of them.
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

FULL_FILE_BYTES = 32 * 2**20
MAX_FILES_IN_A_MERGE = 64
_MERGE_BYTES = 32 * 2**20

_SMALL_FILE_BYTES = 2**20
_MAX_CLOCK_ADJUSTMENT_NS = 60 * 10**9

_Submission = tuple[Sequence[Fact], Future[None]]


@dataclass
class _WriterClaim:
    """A writer's name, and the lock that reserves it for this process."""

    name: str
    lock: Lock
    last: int = 0
    """The number of the last commit that is known to be stored."""
    may_be_behind: bool = True
    """Whether a later commit may exist, as after a write that seemed to fail."""


class FactWriter:
    """Appends facts to the store, under a writer name that no other process has.

    It takes the lowest free name, and takes another if it loses that one. One thread may commit
    while another compacts.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._backend = store.backend
        self._erased = ErasedFile(store.backend)
        self._last_received_ns = 0
        self._claim = self._claim_name()

    def __enter__(self) -> "FactWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.lock.release()

    @property
    def name(self) -> str:
        return self._claim.name

    def commit(self, facts: Iterable[Fact]) -> int:
        """Store the facts durably, except those of erased traces, and return their number.

        If this raises, either all are stored or none, and they must not be acknowledged.
        """
        with self._store.health.tracking("storing"):
            return self._commit(facts)

    def _commit(self, facts: Iterable[Fact]) -> int:
        claim = self._held_claim()
        if claim.may_be_behind:
            stored = live_files(self._store, claim.name)
            claim.last = max([claim.last, *(commits.last for commits in stored)])
        number, claim.may_be_behind = claim.last + 1, True
        self._last_received_ns = _monotonic_ns(self._last_received_ns, time.time_ns())
        erased, traces = self._erased.current(), set[str]()
        written = self._write(claim, number, _not_erased(facts, erased, traces))
        # An erasure that began meanwhile may have looked for its traces before this file was there.
        now = self._erased.current()
        if now is not erased and (newly_erased := [*filter(now.covers, traces)]):
            with rewriting(self._store, claim.name) as files:
                files.remove(newly_erased, [number], number, later_too=False)
                files.sweep()
        # The name's next holder may have merged a range over this number, which hides the file.
        claim.lock.check()
        claim.last, claim.may_be_behind = number if written else claim.last, False
        return written

    def compact(self, *, up_to: int | None = None, idle: bool = False) -> bool:
        """Merge recent files if that is worthwhile, and return whether any were merged.

        This keeps a long run's history from being stored once for each commit. An `idle` writer
        merges fewer and smaller files than a busy one would.
        """
        with self._store.health.tracking("compaction"):
            return self._compact(up_to, idle)

    def _compact(self, up_to: int | None, idle: bool) -> bool:
        name = self._claim.name

        def choose() -> list[ranges.Range]:
            live = live_files(self._store, name)
            return ranges.choose_merge(
                [commits for commits in live if up_to is None or commits.last <= up_to],
                self._backend.size,
                at_least=2 if idle else 16,
                free_bytes=_SMALL_FILE_BYTES if idle else 0,
                full_bytes=FULL_FILE_BYTES,
            )[-MAX_FILES_IN_A_MERGE:]

        with contextlib.suppress(FileNotFoundError):  # Another process may just have merged.
            if not choose():
                return False
        try:
            with rewriting(self._store, name, wait_s=0) as files:
                if chosen := choose():
                    files.merge(chosen)
                    files.sweep()
                return bool(chosen)
        except (Timeout, LockLost):
            return False  # Another process is rewriting the files.

    def tidy(self) -> None:
        """Compact until nothing is left that is worth merging."""
        while self.compact(idle=True):
            pass

    def _held_claim(self) -> _WriterClaim:
        try:
            self._claim.lock.check()
        except LockLost:
            self._claim.lock.release()
            self._claim = self._claim_name()
        return self._claim

    def _claim_name(self) -> _WriterClaim:
        claim = _claim_free_name(self._store)
        try:
            # A number is never used twice, even if its file was taken out: tables may have seen it.
            assembled = (
                state["watermarks"].get(claim.name, 0) for state in newest_states(self._backend)
            )
            claim.last = max(assembled, default=0)
            with contextlib.suppress(Timeout), rewriting(self._store, claim.name, 0) as files:
                self._backend.discard_drafts(FACTS, f"{claim.name}-")
                files.sweep()
            self._clean_up_other_writers()
        except BaseException:
            claim.lock.release()
            raise
        return claim

    def _clean_up_other_writers(self) -> None:
        """Delete the drafts and the replaced files of the other writers.

        A killed `import` leaves a draft under a name that may never be taken again.
        """
        for other in () if self._backend.is_shared else all_writers(self._store):
            with contextlib.suppress(Timeout), rewriting(self._store, other, 0) as files:
                files.discard_drafts()
                files.sweep()

    def _write(self, claim: _WriterClaim, number: int, facts: Iterable[Fact]) -> int:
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


class Committer:
    """Commits facts in a thread of its own. Whatever is waiting goes into one commit."""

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
        """Queue the facts, and return a future that is done once they are durable or lost."""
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


class WriterFiles:
    """One writer's stored files, locked for rewriting. Get one from `rewriting`.

    Any process may rewrite them, and the lock does not hold up the writer's commits. A file that is
    emptied stays until it is merged with its neighbours, so that no commit seems to be missing and
    no number comes free.
    """

    def __init__(self, store: Store, writer: str, lock: Lock) -> None:
        self._store = store
        self._backend = store.backend
        self._writer = writer
        self._lock = lock

    def live(self) -> list[ranges.Range]:
        return live_files(self._store, self._writer)

    def merge(self, parts: Sequence[ranges.Range]) -> None:
        """Merge these consecutive files, and leave the originals for `sweep`.

        A merge holds a row group of each part in memory. Where those are large, several files
        result.
        """
        groups: list[list[tuple[ranges.Range, FactFile]]] = [[]]
        total_bytes = 0
        for part in parts:
            file = FactFile(self._backend, part)
            total_bytes += file.read_memory_bytes
            if total_bytes > _MERGE_BYTES and len(groups[-1]) > 1:
                groups.append([])
                total_bytes = file.read_memory_bytes
            groups[-1].append((part, file))
        for group in groups:
            if len(group) > 1:
                merged = heapq.merge(*(file.all() for _, file in group), key=file_order)
                self._write(group[0][0].first, group[-1][0].last, merged, replace=False)

    def merge_small(self, max_bytes: int, up_to: float = math.inf) -> None:
        """Merge neighbours, however old, that take no more than `max_bytes` together."""
        while groups := ranges.small_neighbours(
            [commits for commits in self.live() if commits.last <= up_to],
            self._backend.size,
            max_bytes=max_bytes,
            max_ranges=MAX_FILES_IN_A_MERGE,
        ):
            for parts in groups:
                self.merge(parts)
            self.sweep()

    def remove(
        self, traces: Collection[str], commits: Iterable[int], known_to: int, *, later_too: bool
    ) -> None:
        """Rewrite the files that hold these traces, without them.

        Args:
            traces: The ids of the traces.
            commits: All the commits up to `known_to` that hold them. No other is read.
            known_to: The last commit that the caller has examined.
            later_too: Whether to remove the traces from the commits after `known_to` as well.
        """
        traces, in_order = set(traces), sorted(commits)
        last = math.inf if later_too else known_to

        def is_removed(trace_id: str, commit: int) -> bool:
            return trace_id in traces and commit <= last

        for commit_range in self.live():
            is_named = bisect.bisect_left(in_order, commit_range.first) < bisect.bisect(
                in_order, commit_range.last
            )
            if is_named or (later_too and commit_range.last > known_to):
                file = FactFile(self._backend, commit_range)
                removed = list(itertools.starmap(is_removed, file.traces_by_commit()))
                if any(removed):
                    stored = () if all(removed) else file.all()
                    kept = (fact for fact in stored if not is_removed(fact.trace_id, fact.commit))
                    self._write(commit_range.first, commit_range.last, kept, replace=True)

    def sweep(self) -> None:
        """Delete the files that a merged file has replaced."""
        _, replaced = ranges.list_ranges(self._backend, FACTS)
        self._backend.delete(
            commits.entry for commits in replaced if commits.writer == self._writer
        )

    def discard_drafts(self) -> None:
        """Delete the drafts, except that of a commit which may be under way."""
        try:
            with self._store.lock(self._writer).acquire(blocking=False):
                self._backend.discard_drafts(FACTS, f"{self._writer}-")
        except Timeout:
            next_commit = max((commits.last for commits in self.live()), default=0) + 1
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
    """Lock a writer's files for rewriting. Raises `filelock.Timeout` after `wait_s`."""
    lock = store.lock(f"files-{writer}")
    with lock.acquire(timeout=wait_s):
        yield WriterFiles(store, writer, lock)


def file_name(writer: str, first: int, last: int) -> str:
    """Return the name of the file that holds these commits of a writer."""
    return f"{FACTS}/{ranges.range_name(writer, first, last)}.parquet"


def live_files(store: Store, writer: str) -> list[ranges.Range]:
    """Return the writer's files that no merged file has replaced, in order."""
    return [
        commits
        for commits in ranges.list_ranges(store.backend, FACTS)[0]
        if commits.writer == writer
    ]


def writers_to_sweep(store: Store) -> set[str]:
    """Return the writers with a file that lies inside a wider one, which no reader opens.

    A killed writer's last commit can reach a bucket so late that it is one of these.
    """
    return {commits.writer for commits in ranges.list_ranges(store.backend, FACTS)[1]}


def all_writers(store: Store) -> list[str]:
    """Return the names of all writers.

    This includes any that died during its first commit, and left only a draft and its lock.
    """
    locks = (
        re.fullmatch(r"(w\d+)\.lock", entry.last_part) for entry in store.backend.listing("locks")
    )
    with_files = {entry.writer for entry in ranges.list_ranges(store.backend, FACTS)[0]}
    return sorted(with_files | {match[1] for match in locks if match})


def _monotonic_ns(last_ns: int, now_ns: int) -> int:
    """Return the next commit's time, which moves backwards only if the clock did by a lot.

    Commits then stay in order while a clock is adjusted, but follow one that was put right.
    """
    return last_ns + 1 if 0 <= last_ns - now_ns < _MAX_CLOCK_ADJUSTMENT_NS else now_ns


def _not_erased(facts: Iterable[Fact], erased: Erased, passed: set[str]) -> Iterator[Fact]:
    """Yield the facts that are not erased, and add their trace ids to `passed`."""
    for fact in facts:
        if fact.trace_id in passed or not (erased and erased.covers(fact.trace_id)):
            passed.add(fact.trace_id)
            yield fact


def _claim_free_name(store: Store) -> _WriterClaim:
    for number in itertools.count():
        lock = store.lock(f"w{number}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return _WriterClaim(f"w{number}", lock)
    raise AssertionError("unreachable")
