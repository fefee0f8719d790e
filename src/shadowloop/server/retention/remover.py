"""Carry out orders: first on the facts, then on every set of tables, then on the alerts."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from filelock import Timeout

from shadowloop.records.errors import StoreError, counted
from shadowloop.server.analytics.queries import Row
from shadowloop.server.pipeline import removals
from shadowloop.server.pipeline.assembler import Assembler, catch_up, locate_traces, when_current
from shadowloop.server.pipeline.references import save_checkpoint
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.requests import (
    Erasure,
    RemovalRequest,
    delete_order,
    unfinished_order,
    write_order,
)
from shadowloop.server.retention.selection import (
    TraceSelection,
    choose_erased,
    drop_quoting_alerts,
    paraphrases_in,
    returned_names,
)
from shadowloop.server.storage.backend import Lock, StorageEntry
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import (
    FactWriter,
    all_writers,
    rewriting,
    writers_to_sweep,
)
from shadowloop.server.storage.segments import Segments, stored_keys
from shadowloop.server.storage.state_files import FOREVER, REMOVALS
from shadowloop.server.storage.store import DERIVED, FACTS

log = logging.getLogger(__name__)

_GATHERED_BYTES = 2 * 2**20
_PATIENCE_S = 120.0
_NEWEST_COPIES_S = 0.1
_FOLDERS_WITH_CONTENT = (FACTS, DERIVED, REMOVALS, "alerts", "paraphrases")


@dataclass
class RemovalCounts:
    """`facts` are counted by kind, and like `paraphrases` and `alerts` only in an erasure."""

    conversations: list[Row] = field(default_factory=list)
    traces: int = 0
    facts: Counter[str] = field(default_factory=Counter)
    paraphrases: int = 0
    alerts: int = 0
    doubts: list[str] = field(default_factory=list)
    """Why the store may still hold some of what was to be erased."""

    @property
    def runs(self) -> int:
        return sum(each["runs"] for each in self.conversations)

    @property
    def shadow_runs(self) -> int:
        return sum(each["shadow_runs"] for each in self.conversations)


def inspect(warehouse: Warehouse, choice: TraceSelection, tally: RemovalCounts) -> RemovalRequest:
    """Count what was chosen, and complete an erasure's order with what only its facts can say."""
    order = choice.order
    tally.conversations += choice.conversations
    tally.traces += len(order.traces)
    if order.erasure is None:
        return order
    replayed = []
    for fact in FactReader(warehouse.store).of_traces(locate_traces(warehouse, order.traces)):
        tally.facts[fact.kind] += 1
        if fact.kind == "replay":
            replayed.append(fact)
    notes = paraphrases_in(warehouse.store.backend, replayed)
    tally.paraphrases += len(notes)
    return replace(order, erasure=replace(order.erasure, notes=notes))


class Remover:
    """`removing` makes one."""

    def __init__(self, warehouse: Warehouse, lock: Lock) -> None:
        self._warehouse = warehouse
        self._store = warehouse.store
        self._backend = warehouse.store.backend
        self._lock = lock

    def settle(self) -> None:
        """Finish what a crash left, and remove what has come since it was erased."""
        tally = RemovalCounts()
        try:
            self._settle(tally)
        finally:
            for doubt in tally.doubts:
                log.error("%s", doubt)

    def _settle(self, tally: RemovalCounts) -> None:
        if order := unfinished_order(self._backend):
            log.info("finishing a removal that was cut short")
            self._finish(order, tally)
        if not self._warehouse.erased.current():
            return
        if writers := writers_to_sweep(self._store):
            for writer in writers:
                with rewriting(self._store, writer) as files:
                    files.sweep()
            self._delete_old_versions(tally)
        catch_up(self._warehouse)
        if names := returned_names(self._warehouse):
            tally.traces = 0
            self.remove(choose_erased(self._warehouse, Erasure(0, names, [])), tally)
            log.info(
                "removed what came after it had been erased: %s", counted(tally.traces, "trace")
            )

    def remove(self, choice: TraceSelection, tally: RemovalCounts) -> None:
        self._finish(self._begin(choice, tally), tally)

    def _begin(self, choice: TraceSelection, tally: RemovalCounts) -> RemovalRequest:
        order = inspect(self._warehouse, choice, tally)
        write_order(self._backend, order, self._lock)
        return order

    def _finish(self, order: RemovalRequest, tally: RemovalCounts) -> None:
        self._carry_out(order, tally)
        if order.erasure:
            # What was assembled between the choice and the refusal has not been set aside.
            stragglers = choose_erased(self._warehouse, order.erasure)
            if stragglers.order.traces:
                self._carry_out(self._begin(stragglers, tally), tally)
        self._drop_local_copies()
        self._lock.check()
        delete_order(self._backend)
        if order.erasure:
            self._delete_old_versions(tally)

    def _delete_old_versions(self, tally: RemovalCounts) -> None:
        """Any noncurrent version may hold what was erased, since compaction replaces most files."""
        try:
            for folder in _FOLDERS_WITH_CONTENT:
                self._backend.delete_old_versions(folder)
        except OSError as error:
            tally.doubts.append(
                "the bucket's old versions still hold what was erased, and could not be deleted: "
                f"{error.filename}: {error.strerror}. Allow s3:ListBucketVersions and "
                "s3:DeleteObjectVersion, lift any Object Lock, and run `shadowloop erase` again."
            )

    def _drop_local_copies(self) -> None:
        """A listing deletes this machine's copies of what is gone, but for the very newest."""
        if self._backend.is_shared:
            time.sleep(_NEWEST_COPIES_S)
            for folder in (FACTS, *(f"{DERIVED}/{key}" for key in stored_keys(self._backend))):
                self._backend.listing(folder)

    def _carry_out(self, order: RemovalRequest, tally: RemovalCounts) -> None:
        erasure = order.erasure
        if erasure:
            self._warehouse.erased.add(
                dict.fromkeys(erasure.users, erasure.asked_ns)
                | dict.fromkeys(erasure.names, FOREVER),
                self._lock,
            )
        self._keep_what_must_last(order)
        self._remove_facts(order)
        if order.traces:
            up_to = None if erasure else order.known_to
            self._remove_rows(removals.TableRemoval(order.id, order.traces, up_to))
        if erasure and order.traces:
            self._backend.delete(map(StorageEntry, erasure.notes))
            tally.alerts += drop_quoting_alerts(self._warehouse, erasure.words)

    def _keep_what_must_last(self, order: RemovalRequest) -> None:
        if order.charges:
            with FactWriter(self._store) as writer:
                writer.commit(charge.as_fact() for charge in order.charges)
        catch_up(self._warehouse)
        if order.traces:
            when_current(self._warehouse, partial(save_checkpoint, self._warehouse, self._lock))

    def _remove_facts(self, order: RemovalRequest) -> None:
        """Age takes nothing that was stored after the choice was made. An erasure does."""
        for writer in all_writers(self._store):
            commits, known_to = order.commits.get(writer, []), order.known_to.get(writer, 0)
            with rewriting(self._store, writer) as files:
                files.remove(order.traces, commits, known_to, later_too=order.erasure is not None)
                files.sweep()
                files.discard_drafts()
                if commits and order.erasure is None:
                    files.merge_small(_GATHERED_BYTES, up_to=known_to)

    def _remove_rows(self, removal: removals.TableRemoval) -> None:
        removals.post(self._backend, removal, self._lock)
        for key in {self._warehouse.key, *stored_keys(self._backend)}:
            segments = Segments(self._backend, key, {})
            progress, deadline = None, 0.0
            while not self._is_cleared(key, removal):
                if (live := segments.live()) != progress:
                    progress, deadline = live, time.monotonic() + _PATIENCE_S
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"the process that assembles {self._backend.place}/{segments.folder} does "
                        "not answer, so its rows are not removed yet. Restart it, and run this "
                        "again."
                    )
                time.sleep(self._store.poll_s)
                # An earlier remover's request to delete the posting may have arrived late.
                removals.post(self._backend, removal, self._lock)
        self._backend.discard_drafts(DERIVED)
        self._lock.check()
        removals.withdraw(self._backend)

    def _is_cleared(self, key: str, removal: removals.TableRemoval) -> bool:
        if removals.has_answered(self._backend, key, removal):
            return True
        if key != self._warehouse.key:
            return removals.clear_tables(self._store, key, removal)
        try:
            with Assembler(self._warehouse) as assembler:
                assembler.assemble(FactReader(self._store).watermarks())
        except Timeout:
            return False
        return removals.has_answered(self._backend, key, removal)


@contextlib.contextmanager
def removing(warehouse: Warehouse, *, wait: bool = True) -> Iterator[Remover]:
    """One process removes at a time. Unless it may `wait`, this raises `filelock.Timeout`."""
    lock = warehouse.store.lock("removals")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise
        log.info("waiting for another removal to end")
        held = lock.acquire()
    with held:
        remover = Remover(warehouse, lock)
        remover.settle()
        yield remover


def is_unsettled(warehouse: Warehouse) -> bool:
    """Whether `removing` would find anything to do of its own accord."""
    if unfinished_order(warehouse.store.backend):
        return True
    if not warehouse.erased.current():
        return False
    return bool(writers_to_sweep(warehouse.store) or returned_names(warehouse))


def settle(warehouse: Warehouse) -> None:
    if is_unsettled(warehouse):
        with removing(warehouse):
            pass
