"""The assembler, which keeps the derived tables up with the facts, and how readers learn of its
failures.
"""

import contextlib
import copy
import errno
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from filelock import Timeout

from shadowloop.records.errors import StoreError
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.pipeline.batch import AssemblyBatch
from shadowloop.server.pipeline.dask.executor import DaskExecutor, cluster_at
from shadowloop.server.pipeline.dask.worker import RawTrace
from shadowloop.server.pipeline.executor import LocalExecutor
from shadowloop.server.pipeline.removals import enrol, follow_removals
from shadowloop.server.pipeline.traces import Trace, TraceCache
from shadowloop.server.pipeline.warehouse import Reached, Warehouse, decode_places
from shadowloop.server.storage.fact_reader import FactLocation, FactReader, Watermarks
from shadowloop.server.storage.segments import DamagedTables, Segments, newest_states, stored_keys
from shadowloop.server.storage.state_files import accept_losses, check_losses
from shadowloop.server.storage.store import DERIVED
from shadowloop.server.storage.tasks import AFTER_ERROR_S

_WORK = "assembly"
_FULL_BELOW_BYTES = 4 * 2**20  # A failed write gives its draft's room back, so some is left free.


@contextlib.contextmanager
def noting_failure(derived: Warehouse) -> Iterator[None]:
    try:
        with derived.store.troubles.noting(_WORK):
            yield
    except (StoreError, OSError) as error:
        # A lost lock or a bucket that is away says nothing of the next holder's work.
        is_passing = isinstance(error, OSError) and (
            derived.store.shelf.is_shared or not error.errno
        )
        if not is_passing:
            with contextlib.suppress(OSError):
                derived.store.shelf.write(_note(derived), f"{uuid.uuid4().hex} {error}".encode())
        raise


class FailureWatch:
    """Only a failure after the first `check` counts, since an earlier one may have been mended."""

    def __init__(self, derived: Warehouse) -> None:
        self._derived = derived
        self._began_s = time.monotonic()
        self._before: tuple[Exception | None, str] | None = None

    def check(self) -> None:
        store = self._derived.store
        own, noted = store.troubles.of(_WORK), self._noted()
        own_before, noted_before = self._before = self._before or (own, noted)
        if own and own is not own_before:
            raise copy.copy(own)
        if noted and noted != noted_before:
            raise StoreError(noted.partition(" ")[2])
        # On a full disk no note can be left.
        is_long = time.monotonic() - self._began_s > 2 * AFTER_ERROR_S
        if (
            is_long
            and not store.shelf.is_shared
            and shutil.disk_usage(store.root).free < _FULL_BELOW_BYTES
        ):
            raise OSError(f"the disk of {store.place} is full, so new facts are not assembled")

    def _noted(self) -> str:
        try:
            return self._derived.store.shelf.read(_note(self._derived)).decode(errors="replace")
        except FileNotFoundError:
            return ""


def _note(derived: Warehouse) -> str:
    return f"{derived.segments.folder}/failure.txt"


log = logging.getLogger(__name__)

T = TypeVar("T")

_CACHE_BYTES = 56 * 2**20
_BATCH_BYTES = 24 * 2**20
_PATIENCE_S = 60.0
_REBUILD_WAIT_S = 3.0
_UNUSED_TABLES_KEPT_S = 24 * 3600


class Assembler:
    """Use it in a `with` block, which waits up to `wait_s` for the lock or raises `Timeout`."""

    def __init__(self, derived: Warehouse, wait_s: float = 0.0) -> None:
        self._lock = derived.store.lock(f"assembler-{derived.key}")
        self._derived = derived.under(self._lock)
        self._wait_s = wait_s
        self._reader = SpanReader(derived.config, keep_prompts=False)
        self._cache = TraceCache[Trace](_CACHE_BYTES)
        self._raw_cache = TraceCache[RawTrace](_CACHE_BYTES)

    def __enter__(self) -> "Assembler":
        self._lock.acquire(timeout=self._wait_s)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self) -> None:
        """Raises `OSError` once another process may be assembling."""
        self._lock.check()

    def assemble(self, goal: Watermarks) -> int:
        """Bring the tables up to `goal`, and return the number of facts read."""
        with noting_failure(self._derived):
            return _again_if_damaged(lambda: self._assemble(goal))

    def _assemble(self, goal: Watermarks) -> int:
        derived = self._derived
        self._lock.check()
        if derived.is_stale() or not derived.segments.state():
            # Only the tables know of a writer's last files, if those are what has gone.
            for state in newest_states(derived.store.shelf):
                goal = _furthest(goal, state["watermarks"])
            derived.segments.clear()
            self._forget()
        follow_removals(derived, self._redo)
        if derived.includes(goal):
            return 0

        done = dict(derived.watermarks())
        if not done:
            enrol(derived)
        batch, total = self._new_batch(), 0
        for reached, facts in FactReader(derived.store).new_files(dict(done), goal):
            for fact in facts:
                batch.add(fact)
                total += 1
                if batch.size > _BATCH_BYTES:
                    # The watermark stays behind this file: after a crash it is read again.
                    batch.write(done)
                    derived.segments.compact()
                    log.info("assembling: %s facts read", f"{total:,}")
                    batch = self._new_batch()
            done[reached.writer] = reached.commit
        batch.write(_furthest(done, goal))
        return total

    def rebuild(self) -> int:
        goal = _furthest(FactReader(self._derived.store).watermarks(), self._derived.watermarks())
        self._derived.segments.clear()
        return self.assemble(goal)

    def _new_batch(self) -> AssemblyBatch:
        """A cache that missed a batch would lack its facts, so the one not in use is emptied."""
        derived = self._derived
        if derived.cluster and (cluster := cluster_at(derived.cluster)).is_ready():
            self._cache.clear()
            return AssemblyBatch(derived, DaskExecutor(derived, cluster, self._raw_cache))
        self._raw_cache.clear()
        return AssemblyBatch(derived, LocalExecutor(derived, self._reader, self._cache))

    def _forget(self) -> None:
        self._cache.clear()
        self._raw_cache.clear()

    def _redo(self, trace_ids: Collection[str]) -> None:
        self._forget()
        if trace_ids:
            batch = AssemblyBatch(
                self._derived, LocalExecutor(self._derived, self._reader, TraceCache(0))
            )
            batch.redo(trace_ids)
            batch.write(self._derived.watermarks())

    def tidy(self, *, idle: bool, grace_s: float) -> None:
        segments = self._derived.segments
        try:
            segments.compact(idle=idle)
        finally:
            segments.sweep(grace_s)  # which may make the room that the merge lacked

    def drop_unused_tables(self) -> None:
        """Delete the tables of other code or configurations that have lain unchanged for a day."""
        store = self._derived.store
        store.shelf.discard_drafts(DERIVED)
        for key in stored_keys(store.shelf):
            unused = Segments(store.shelf, key, {})
            try:
                if (
                    key != self._derived.key
                    and store.shelf.age_s(unused.folder) > _UNUSED_TABLES_KEPT_S
                ):
                    with store.lock(f"assembler-{key}").acquire(blocking=False):
                        unused.clear()
            except (Timeout, FileNotFoundError):
                continue


def _furthest(one: Watermarks, other: Watermarks) -> Watermarks:
    return {writer: max(one.get(writer, 0), other.get(writer, 0)) for writer in {**one, **other}}


def check_cluster(derived: Warehouse) -> None:
    """Raise if a cluster is named and is of no use. Past this point, that is only a warning."""
    if derived.cluster:
        cluster_at(derived.cluster).check(derived.config)


def rebuild(derived: Warehouse) -> int:
    """Make the tables again, and return the number of facts read."""
    try:
        with Assembler(derived, wait_s=_REBUILD_WAIT_S) as assembler:
            facts = assembler.rebuild()
            assembler.tidy(idle=True, grace_s=0)
    except Timeout:
        raise StoreError(
            f"another process is assembling {derived.store.place}. To rebuild, stop it first: "
            "it is a command that is catching up, or a `serve` that has the assemble role."
        ) from None
    check_losses(derived.store.shelf, derived.missing())
    return facts


def catch_up(derived: Warehouse) -> Reached:
    """Return once the tables include every fact that was acknowledged before this call.

    Where a server holds the lock, wait for it; otherwise do the work here. Raises `StoreError` or
    `OSError` where that cannot be done, or where fact files are missing.
    """
    goal, gaps = _assemble_stored_facts(derived)
    check_losses(derived.store.shelf, gaps)
    derived.last_reached = reached = Reached(goal)
    return reached


def accept_missing_facts(derived: Warehouse) -> list[str]:
    """Let readers go on without the fact files that are missing now, and return those gaps."""
    _, gaps = _assemble_stored_facts(derived)
    accept_losses(derived.store.shelf, gaps)
    return gaps


def when_current(derived: Warehouse, read: Callable[[Reached], T]) -> T:
    """Catch up, and read. Tables that turn out to be damaged are rebuilt, and read again.

    `read` is given what they reached, for `Warehouse.read`.
    """
    return _again_if_damaged(lambda: read(catch_up(derived)))


def when_whole(derived: Warehouse, read: Callable[[Reached], T]) -> T:
    """As `when_current`, but it waits only for a rebuild, and not for the newest facts.

    The tables that are read have all that they had at this process's last `catch_up`, and all
    that they had when this call began.
    """
    if derived.last_reached is not None:
        derived.last_reached = reached = Reached(
            _furthest(derived.last_reached, derived.watermarks())
        )
        with contextlib.suppress(DamagedTables):
            return read(reached)
    return when_current(derived, read)


def look_up(
    derived: Warehouse, table: str, column: str, keys: Collection[str]
) -> list[dict[str, Any]]:
    """Return the rows whose `column` is one of `keys`, read as by `when_whole`."""
    return when_whole(derived, lambda reached: derived.look_up(table, column, keys, reached))


def places_of(derived: Warehouse, trace_ids: Collection[str]) -> dict[str, list[FactLocation]]:
    """Return the commits that hold the facts of each of these traces."""
    rows = look_up(derived, "index", "trace_id", trace_ids)
    return {row["trace_id"]: decode_places(row["places"]) for row in rows if row["places"]}


def _assemble_stored_facts(derived: Warehouse) -> tuple[Watermarks, list[str]]:
    """Return the commits that the tables now include, and the gaps among them."""
    goal, gaps = derived.goal()
    if gaps is not None:
        return goal, gaps
    try:
        _again_if_damaged(lambda: _reach(derived, goal))
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES):
            raise
        raise StoreError(
            f"the tables of {derived.store.place} must be brought up to date, and it cannot be "
            f"written ({error}). Use a copy of it, or run this once as a user who may write it."
        ) from None
    return goal, derived.missing()


def _again_if_damaged(attempt: Callable[[], T]) -> T:
    """For work that begins by rebuilding tables which are known to be damaged."""
    try:
        return attempt()
    except DamagedTables:
        return attempt()


def _reach(derived: Warehouse, goal: Watermarks) -> None:
    progress, deadline = derived.segments.live(), time.monotonic() + _PATIENCE_S
    failures = FailureWatch(derived)
    while derived.is_stale() or not derived.includes(goal):
        try:
            with Assembler(derived, wait_s=derived.store.poll_s / 2) as assembler:
                assembler.assemble(FactReader(derived.store).watermarks())
                assembler.tidy(idle=True, grace_s=0)
                assembler.drop_unused_tables()
            return
        except Timeout:
            failures.check()
            if (live := derived.segments.live()) != progress:
                progress, deadline = live, time.monotonic() + _PATIENCE_S
            if time.monotonic() > deadline:
                raise StoreError(
                    f"not all facts of {derived.store.place} are assembled, so an answer would be "
                    f"partial. The process that assembles them has made no progress for "
                    f"{_PATIENCE_S:g} s: see its log, or restart it."
                ) from None
