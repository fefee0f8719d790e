"""Removing conversations that are older than `[store] keep`, and compacting the store."""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from filelock import Timeout

from shadowloop.records.errors import counted
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.clock import RetentionPeriod, retention_period
from shadowloop.server.retention.quotes import drop_expiring_paraphrases, drop_old_alerts
from shadowloop.server.retention.remover import (
    RemovalCounts,
    Remover,
    count_selection,
    has_unfinished_work,
    open_remover,
)
from shadowloop.server.retention.requests import unfinished_request
from shadowloop.server.retention.selection import arrivals_s, select_expired
from shadowloop.server.storage.fact_writer import (
    FULL_FILE_BYTES,
    all_writers,
    rewriting,
    writers_to_sweep,
)
from shadowloop.server.storage.store import FACTS, Store
from shadowloop.server.storage.tasks import PeriodicTask

log = logging.getLogger(__name__)

_POLLS_BETWEEN_CHECKS = 10
_MAX_PAUSE_S = 3600.0
_PASSES_PER_PERIOD = 24
_FINISH_S = 10.0  # a removal that takes longer is finished by the next process


class StoreSize(NamedTuple):
    """A number of files and their total size."""

    files: int
    bytes: int


def expire(
    warehouse: Warehouse,
    remover: Remover,
    is_stopping: Callable[[], bool] = lambda: False,
    *,
    trust_clock: bool = False,
) -> RemovalCounts:
    """Remove the conversations that are older than `[store] keep`, and return what was removed."""
    counts = RemovalCounts()
    if period := _kept_period(warehouse, trust_clock=trust_clock, save_clock=True):
        while not is_stopping() and (selection := select_expired(warehouse, period)).request.traces:
            drop_expiring_paraphrases(warehouse, selection.request.traces)
            remover.remove(selection, counts)
        drop_old_alerts(warehouse.store, period.cutoff)
    return counts


def would_expire(warehouse: Warehouse, *, trust_clock: bool = False) -> RemovalCounts:
    """Return what `expire` would remove, and change nothing."""
    counts = RemovalCounts()
    if period := _kept_period(warehouse, trust_clock=trust_clock, save_clock=False):
        count_selection(warehouse, select_expired(warehouse, period, at_once=True), counts)
    return counts


def _kept_period(
    warehouse: Warehouse, *, trust_clock: bool, save_clock: bool
) -> RetentionPeriod | None:
    """Return the period whose traces are kept, or None if all are."""
    if not (keep := warehouse.config.store.keep):
        return None
    arrivals = partial(arrivals_s, warehouse)
    return retention_period(
        warehouse.store.backend, keep, arrivals, is_trusted=trust_clock, save_clock=save_clock
    )


def compact(warehouse: Warehouse) -> None:
    """Merge every writer's fact files, and the derived tables unless a server assembles them."""
    catch_up(warehouse)
    for writer in all_writers(warehouse.store):
        with rewriting(warehouse.store, writer) as files:
            files.sweep()
            files.discard_drafts()
            files.merge_small(FULL_FILE_BYTES)
    try:
        with Assembler(warehouse) as assembler:
            assembler.tidy(idle=True, grace_s=0)
            assembler.drop_unused_tables()
    except Timeout:
        pass


def size_of_facts(store: Store) -> StoreSize:
    while True:
        entries = store.backend.listing(FACTS)
        try:
            return StoreSize(len(entries), sum(map(store.backend.size, entries)))
        except FileNotFoundError:
            continue  # Its writer has just merged it.


def retention_task(warehouse: Warehouse) -> PeriodicTask:
    """Return the background task that applies retention and finishes interrupted removals.

    It works beside the assembler, which handles its removals as it does those of `erase`.
    """
    keep = warehouse.config.store.keep
    expired_s, pause_s = 0.0, 0.0
    checked_rows: object = None

    def has_work() -> bool:
        """Return whether a removal is unfinished.

        That search reads every segment, so only new rows prompt it.
        """
        nonlocal checked_rows
        rows = warehouse.progress().rows if warehouse.erased.current() else None
        if rows == checked_rows:
            store = warehouse.store
            return bool(unfinished_request(store.backend) or (rows and writers_to_sweep(store)))
        if has_unfinished_work(warehouse):
            return True
        checked_rows = rows
        return False

    def run_once() -> float:
        nonlocal expired_s, pause_s
        # A jump back also makes a pass due, so that every jump of the clock is recorded.
        is_due = abs(time.time() - expired_s) >= pause_s
        if (keep and is_due) or has_work():
            with contextlib.suppress(Timeout), open_remover(warehouse, wait=False) as remover:
                if keep and is_due:
                    counts = expire(warehouse, remover, task.stopping.is_set)
                    pause_s = min(keep.total_seconds() / _PASSES_PER_PERIOD, _MAX_PAUSE_S)
                    expired_s = time.time()
                    if counts.runs:
                        log.info("%s expired", counted(counts.runs, "run"))
        return warehouse.store.poll_s * _POLLS_BETWEEN_CHECKS

    task = PeriodicTask("removal", run_once, finish_s=_FINISH_S)
    return task
