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
from shadowloop.server.retention.remover import (
    RemovalCounts,
    Remover,
    inspect,
    is_unsettled,
    removing,
)
from shadowloop.server.retention.requests import kept_period, unfinished_order
from shadowloop.server.retention.selection import (
    arrivals_s,
    choose_expired,
    drop_expiring_paraphrases,
    drop_old_alerts,
)
from shadowloop.server.storage.fact_writer import (
    FULL_FILE_BYTES,
    all_writers,
    rewriting,
    writers_to_sweep,
)
from shadowloop.server.storage.store import FACTS, Store
from shadowloop.server.storage.tasks import PeriodicTask


class StoreSize(NamedTuple):
    files: int
    bytes: int


def expire(
    warehouse: Warehouse,
    remover: Remover,
    is_stopping: Callable[[], bool] = lambda: False,
    *,
    trust_clock: bool = False,
) -> RemovalCounts:
    tally = RemovalCounts()
    if keep := warehouse.config.store.keep:
        period = kept_period(
            warehouse.store.backend,
            keep,
            partial(arrivals_s, warehouse),
            is_trusted=trust_clock,
            is_noted=True,
        )
        while not is_stopping() and (choice := choose_expired(warehouse, period)).order.traces:
            drop_expiring_paraphrases(warehouse, choice.order.traces)
            remover.remove(choice, tally)
        drop_old_alerts(warehouse.store, period.cutoff)
    return tally


def would_expire(warehouse: Warehouse, *, trust_clock: bool = False) -> RemovalCounts:
    tally = RemovalCounts()
    if keep := warehouse.config.store.keep:
        period = kept_period(
            warehouse.store.backend,
            keep,
            partial(arrivals_s, warehouse),
            is_trusted=trust_clock,
            is_noted=False,
        )
        inspect(warehouse, choose_expired(warehouse, period, at_once=True), tally)
    return tally


def compact(warehouse: Warehouse) -> None:
    """Merge the files of every writer, at work or gone, and the tables unless a server does."""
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


def extent_of_facts(store: Store) -> StoreSize:
    while True:
        entries = store.backend.listing(FACTS)
        try:
            return StoreSize(len(entries), sum(map(store.backend.size, entries)))
        except FileNotFoundError:
            continue  # its writer has just merged it


log = logging.getLogger(__name__)

_POLLS_BETWEEN_LOOKS = 10
_LONGEST_PAUSE_S = 3600.0
_PASSES_IN_A_PERIOD = 24
_FINISH_S = 10.0  # a removal that takes longer is finished by the next process


def housekeeping(warehouse: Warehouse) -> PeriodicTask:
    """Applies retention, finishes a removal that was cut short, and removes what came back.

    It works beside the assembler, which answers its removals as it does those of `erase`.
    """
    keep = warehouse.config.store.keep
    expired_s, pause_s = 0.0, 0.0
    settled: object = None

    def has_work() -> bool:
        """The search for what came back reads every segment, so only new rows call for it."""
        nonlocal settled
        rows = warehouse.progress().rows if warehouse.erased.current() else None
        if rows == settled:
            store = warehouse.store
            return bool(unfinished_order(store.backend) or (rows and writers_to_sweep(store)))
        if is_unsettled(warehouse):
            return True
        settled = rows
        return False

    def one_look() -> float:
        nonlocal expired_s, pause_s
        is_due = abs(time.time() - expired_s) >= pause_s  # so that each jump of the clock is noted
        if (keep and is_due) or has_work():
            with contextlib.suppress(Timeout), removing(warehouse, wait=False) as remover:
                if keep and is_due:
                    tally = expire(warehouse, remover, chores.stopping.is_set)
                    pause_s = min(keep.total_seconds() / _PASSES_IN_A_PERIOD, _LONGEST_PAUSE_S)
                    expired_s = time.time()
                    if tally.runs:
                        log.info("%s expired", counted(tally.runs, "run"))
        return warehouse.store.poll_s * _POLLS_BETWEEN_LOOKS

    chores = PeriodicTask("removal", one_look, finish_s=_FINISH_S)
    return chores
