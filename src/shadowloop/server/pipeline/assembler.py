"""The assembler, which keeps the derived tables up to date with the facts.

A server holds one `Assembler` for as long as it has that role. Everything else calls `catch_up` or
`when_current`, which wait for that server, or do the work themselves if there is none.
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
from shadowloop.server.pipeline.removals import apply_removals, register_tables
from shadowloop.server.pipeline.traces import Trace, TraceCache
from shadowloop.server.pipeline.warehouse import Reached, Warehouse, decode_locations
from shadowloop.server.storage.fact_reader import FactLocation, FactReader, Watermarks
from shadowloop.server.storage.segments import DamagedTables, Segments, newest_states, stored_keys
from shadowloop.server.storage.state_files import accept_losses, check_losses
from shadowloop.server.storage.store import DERIVED
from shadowloop.server.storage.tasks import AFTER_ERROR_S

_TASK_NAME = "assembly"
_FULL_BELOW_BYTES = 4 * 2**20  # A failed write gives its draft's room back, so some is left free.

log = logging.getLogger(__name__)

T = TypeVar("T")

_CACHE_BYTES = 56 * 2**20
_BATCH_BYTES = 24 * 2**20
_STALL_TIMEOUT_S = 60.0
_REBUILD_WAIT_S = 3.0
_UNUSED_TABLES_KEPT_S = 24 * 3600


class Assembler:
    """Turns new facts into rows. Only one process at a time has one for a set of tables.

    Use it in a `with` block, which waits up to `wait_s` for the lock or raises `Timeout`.
    """

    def __init__(self, warehouse: Warehouse, wait_s: float = 0.0) -> None:
        self._lock = warehouse.store.lock(f"assembler-{warehouse.key}")
        self._warehouse = warehouse.with_lock(self._lock)
        self._wait_s = wait_s
        self._reader = SpanReader(warehouse.config, keep_prompts=False)
        self._cache = TraceCache[Trace](_CACHE_BYTES)
        self._raw_cache = TraceCache[RawTrace](_CACHE_BYTES)

    def __enter__(self) -> "Assembler":
        self._lock.acquire(timeout=self._wait_s)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def check(self) -> None:
        """Raise `OSError` once another process may be assembling."""
        self._lock.check()

    def assemble(self, goal: Watermarks) -> int:
        """Bring the tables up to `goal`, and return the number of facts read."""
        with _publishing_failure(self._warehouse):
            return _retry_if_damaged(lambda: self._assemble(goal))

    def _assemble(self, goal: Watermarks) -> int:
        warehouse = self._warehouse
        self._lock.check()
        if warehouse.is_stale() or not warehouse.segments.state():
            # Only the tables know of a writer's last files, if those are what has gone.
            for state in newest_states(warehouse.store.backend):
                goal = _max_watermarks(goal, state["watermarks"])
            warehouse.segments.clear()
            self._clear_caches()
        apply_removals(warehouse, self._redo)
        if warehouse.includes(goal):
            return 0

        done = dict(warehouse.watermarks())
        if not done:
            register_tables(warehouse)
        batch, total = self._new_batch(), 0
        for reached, facts in FactReader(warehouse.store).new_files(dict(done), goal):
            for fact in facts:
                batch.add(fact)
                total += 1
                if batch.size > _BATCH_BYTES:
                    # The watermark stays behind this file: after a crash it is read again.
                    batch.write(done)
                    warehouse.segments.compact()
                    log.info("assembling: %s facts read", f"{total:,}")
                    batch = self._new_batch()
            done[reached.writer] = reached.commit
        batch.write(_max_watermarks(done, goal))
        return total

    def rebuild(self) -> int:
        """Delete the tables, assemble them again, and return the number of facts read."""
        goal = _max_watermarks(
            FactReader(self._warehouse.store).watermarks(), self._warehouse.watermarks()
        )
        self._warehouse.segments.clear()
        return self.assemble(goal)

    def _new_batch(self) -> AssemblyBatch:
        """Return a batch on the cluster if that is ready, or else in this process.

        A cache that missed a batch would lack its facts, so the one that is not in use is emptied.
        """
        warehouse = self._warehouse
        if warehouse.cluster and (cluster := cluster_at(warehouse.cluster)).is_ready():
            self._cache.clear()
            return AssemblyBatch(warehouse, DaskExecutor(warehouse, cluster, self._raw_cache))
        self._raw_cache.clear()
        return AssemblyBatch(warehouse, LocalExecutor(warehouse, self._reader, self._cache))

    def _clear_caches(self) -> None:
        self._cache.clear()
        self._raw_cache.clear()

    def _redo(self, trace_ids: Collection[str]) -> None:
        self._clear_caches()
        if trace_ids:
            batch = AssemblyBatch(
                self._warehouse, LocalExecutor(self._warehouse, self._reader, TraceCache(0))
            )
            batch.redo(trace_ids)
            batch.write(self._warehouse.watermarks())

    def tidy(self, *, idle: bool, grace_s: float) -> None:
        """Merge small segments, and delete those that were replaced at least `grace_s` ago."""
        segments = self._warehouse.segments
        try:
            segments.compact(idle=idle)
        finally:
            segments.sweep(grace_s)  # This may free the room that the merge lacked.

    def drop_unused_tables(self, spared_key: str = "") -> None:
        """Delete the tables of other code or configurations that have lain unchanged for a day."""
        store = self._warehouse.store
        store.backend.discard_drafts(DERIVED)
        for key in stored_keys(store.backend):
            unused = Segments(store.backend, key, {})
            try:
                if (
                    key not in (self._warehouse.key, spared_key)
                    and store.backend.age_s(unused.folder) > _UNUSED_TABLES_KEPT_S
                ):
                    with store.lock(f"assembler-{key}").acquire(blocking=False):
                        unused.clear()
            except (Timeout, FileNotFoundError):
                continue


def catch_up(warehouse: Warehouse) -> Reached:
    """Return once the tables include every fact that was acknowledged before this call.

    Where a server holds the lock, wait for it; otherwise do the work here. Raises `StoreError` or
    `OSError` where that cannot be done, or where fact files are missing.
    """
    goal, gaps = _assemble_stored_facts(warehouse)
    check_losses(warehouse.store.backend, gaps)
    warehouse.last_reached = reached = Reached(goal)
    return reached


def when_current(warehouse: Warehouse, read: Callable[[Reached], T]) -> T:
    """Catch up, and read. Tables that turn out to be damaged are rebuilt, and read again.

    `read` is given what they reached, for `Warehouse.read`.
    """
    return _retry_if_damaged(lambda: read(catch_up(warehouse)))


def when_readable(warehouse: Warehouse, read: Callable[[Reached], T]) -> T:
    """As `when_current`, but it waits only for a rebuild, and not for the newest facts.

    The tables that are read have all that they had at this process's last `catch_up`, and all
    that they had when this call began.
    """
    if warehouse.last_reached is not None:
        warehouse.last_reached = reached = Reached(
            _max_watermarks(warehouse.last_reached, warehouse.watermarks())
        )
        with contextlib.suppress(DamagedTables):
            return read(reached)
    return when_current(warehouse, read)


def look_up(
    warehouse: Warehouse, table: str, column: str, keys: Collection[str]
) -> list[dict[str, Any]]:
    """Return the rows whose `column` is one of `keys`, read as by `when_readable`."""
    return when_readable(warehouse, lambda reached: warehouse.look_up(table, column, keys, reached))


def locate_traces(
    warehouse: Warehouse, trace_ids: Collection[str]
) -> dict[str, list[FactLocation]]:
    """Return the commits that hold the facts of each of these traces."""
    rows = look_up(warehouse, "index", "trace_id", trace_ids)
    return {row["trace_id"]: decode_locations(row["places"]) for row in rows if row["places"]}


def rebuild(warehouse: Warehouse) -> int:
    """Make the tables again, and return the number of facts read."""
    try:
        with Assembler(warehouse, wait_s=_REBUILD_WAIT_S) as assembler:
            facts = assembler.rebuild()
            assembler.tidy(idle=True, grace_s=0)
    except Timeout:
        raise StoreError(
            f"another process is assembling {warehouse.store.place}. To rebuild, stop it first: "
            "it is a command that is catching up, or a `serve` that has the assemble role."
        ) from None
    check_losses(warehouse.store.backend, warehouse.missing())
    return facts


def accept_missing_facts(warehouse: Warehouse) -> list[str]:
    """Let readers go on without the fact files that are missing now, and return those gaps."""
    _, gaps = _assemble_stored_facts(warehouse)
    accept_losses(warehouse.store.backend, gaps)
    return gaps


def check_cluster(warehouse: Warehouse) -> None:
    """Raise if a cluster is named and is of no use. Past this point, that is only a warning."""
    if warehouse.cluster:
        cluster_at(warehouse.cluster).check(warehouse.config)


@contextlib.contextmanager
def _publishing_failure(warehouse: Warehouse) -> Iterator[None]:
    """Record the block's error, so that the readers which wait for the tables can raise it."""
    try:
        with warehouse.store.health.tracking(_TASK_NAME):
            yield
    except (StoreError, OSError) as error:
        # A lost lock or an unreachable bucket says nothing of the next holder's work.
        is_transient = isinstance(error, OSError) and (
            warehouse.store.backend.is_shared or not error.errno
        )
        if not is_transient:
            with contextlib.suppress(OSError):
                warehouse.store.backend.write(
                    _failure_file(warehouse), f"{uuid.uuid4().hex} {error}".encode()
                )
        raise


class _FailureWatch:
    """Lets a waiting reader learn that the assembler has failed, here or in another process.

    Only a failure after the first `check` counts, since an earlier one may have been put right.
    """

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._began_s = time.monotonic()
        self._before: tuple[Exception | None, str] | None = None

    def check(self) -> None:
        store = self._warehouse.store
        local, published = store.health.error_of(_TASK_NAME), self._read_published()
        local_before, published_before = self._before = self._before or (local, published)
        if local and local is not local_before:
            raise copy.copy(local)
        if published and published != published_before:
            raise StoreError(published.partition(" ")[2])
        # On a full disk the assembler cannot write its failure down.
        is_long = time.monotonic() - self._began_s > 2 * AFTER_ERROR_S
        if (
            is_long
            and not store.backend.is_shared
            and shutil.disk_usage(store.root).free < _FULL_BELOW_BYTES
        ):
            raise OSError(f"the disk of {store.place} is full, so new facts are not assembled")

    def _read_published(self) -> str:
        try:
            return self._warehouse.store.backend.read(_failure_file(self._warehouse)).decode(
                errors="replace"
            )
        except FileNotFoundError:
            return ""


def _failure_file(warehouse: Warehouse) -> str:
    return f"{warehouse.segments.folder}/failure.txt"


def _max_watermarks(one: Watermarks, other: Watermarks) -> Watermarks:
    return {writer: max(one.get(writer, 0), other.get(writer, 0)) for writer in {**one, **other}}


def _assemble_stored_facts(warehouse: Warehouse) -> tuple[Watermarks, list[str]]:
    """Return the commits that the tables now include, and the gaps among them."""
    goal, gaps = warehouse.goal()
    if gaps is not None:
        return goal, gaps
    try:
        _retry_if_damaged(lambda: _assemble_or_wait(warehouse, goal))
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES):
            raise
        raise StoreError(
            f"the tables of {warehouse.store.place} must be brought up to date, and it cannot be "
            f"written ({error}). Use a copy of it, or run this once as a user who may write it."
        ) from None
    return goal, warehouse.missing()


def _retry_if_damaged(attempt: Callable[[], T]) -> T:
    """Call `attempt`, and once more if it finds damage. It must begin by rebuilding."""
    try:
        return attempt()
    except DamagedTables:
        return attempt()


def _assemble_or_wait(warehouse: Warehouse, goal: Watermarks) -> None:
    progress, deadline = warehouse.segments.live(), time.monotonic() + _STALL_TIMEOUT_S
    failures = _FailureWatch(warehouse)
    while warehouse.is_stale() or not warehouse.includes(goal):
        try:
            with Assembler(warehouse, wait_s=warehouse.store.poll_s / 2) as assembler:
                assembler.assemble(FactReader(warehouse.store).watermarks())
                assembler.tidy(idle=True, grace_s=0)
                assembler.drop_unused_tables()
            return
        except Timeout:
            failures.check()
            if (live := warehouse.segments.live()) != progress:
                progress, deadline = live, time.monotonic() + _STALL_TIMEOUT_S
            if time.monotonic() > deadline:
                raise StoreError(
                    f"not all facts of {warehouse.store.place} are assembled, so an answer "
                    "would be partial. The process that assembles them has made no progress for "
                    f"{_STALL_TIMEOUT_S:g} s: see its log, or restart it."
                ) from None
