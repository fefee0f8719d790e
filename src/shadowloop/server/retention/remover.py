"""Carries out removal requests: on the facts, then on every set of tables, then on the alerts."""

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
from shadowloop.server.retention.quotes import drop_quoting_alerts, paraphrases_in
from shadowloop.server.retention.requests import (
    Erasure,
    RemovalRequest,
    delete_request,
    unfinished_request,
    write_request,
)
from shadowloop.server.retention.selection import TraceSelection, reappeared_names, select_erased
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

_MERGE_BYTES = 2 * 2**20
_ASSEMBLER_TIMEOUT_S = 120.0
_NEWEST_COPIES_S = 0.1
_FOLDERS_WITH_CONTENT = (FACTS, DERIVED, REMOVALS, "alerts", "paraphrases")


@dataclass
class RemovalCounts:
    """What a removal removed, or would remove.

    `facts` (by kind), `paraphrases` and `alerts` are counted only in an erasure.
    """

    conversations: list[Row] = field(default_factory=list)
    traces: int = 0
    facts: Counter[str] = field(default_factory=Counter)
    paraphrases: int = 0
    alerts: int = 0
    doubts: list[str] = field(default_factory=list)
    """Why the store may still hold some of what was to be erased."""

    @property
    def runs(self) -> int:
        return sum(row["runs"] for row in self.conversations)

    @property
    def shadow_runs(self) -> int:
        return sum(row["shadow_runs"] for row in self.conversations)


class Remover:
    """Removes traces from the store while it holds the lock on removals.

    Get one from `open_remover`.
    """

    def __init__(self, warehouse: Warehouse, lock: Lock) -> None:
        self._warehouse = warehouse
        self._store = warehouse.store
        self._backend = warehouse.store.backend
        self._lock = lock

    def finish_removals(self) -> None:
        """Finish an interrupted removal, and remove whatever arrived after its erasure."""
        counts = RemovalCounts()
        try:
            self._finish_removals(counts)
        finally:
            for doubt in counts.doubts:
                log.error("%s", doubt)

    def _finish_removals(self, counts: RemovalCounts) -> None:
        if request := unfinished_request(self._backend):
            log.info("finishing a removal that was cut short")
            self._finish(request, counts)
        if not self._warehouse.erased.current():
            return
        if writers := writers_to_sweep(self._store):
            for writer in writers:
                with rewriting(self._store, writer) as files:
                    files.sweep()
            self._delete_old_versions(counts)
        catch_up(self._warehouse)
        if names := reappeared_names(self._warehouse):
            counts.traces = 0
            self.remove(select_erased(self._warehouse, Erasure(0, names, [])), counts)
            log.info(
                "removed what came after it had been erased: %s", counted(counts.traces, "trace")
            )

    def remove(self, selection: TraceSelection, counts: RemovalCounts) -> None:
        """Remove the selected traces, and add them to `counts`."""
        self._finish(self._begin(selection, counts), counts)

    def _begin(self, selection: TraceSelection, counts: RemovalCounts) -> RemovalRequest:
        request = count_selection(self._warehouse, selection, counts)
        write_request(self._backend, request, self._lock)
        return request

    def _finish(self, request: RemovalRequest, counts: RemovalCounts) -> None:
        self._carry_out(request, counts)
        if request.erasure:
            # What was assembled between the choice and the refusal has not been set aside.
            stragglers = select_erased(self._warehouse, request.erasure)
            if stragglers.request.traces:
                self._carry_out(self._begin(stragglers, counts), counts)
        self._drop_local_copies()
        self._lock.check()
        delete_request(self._backend)
        if request.erasure:
            self._delete_old_versions(counts)

    def _delete_old_versions(self, counts: RemovalCounts) -> None:
        """Delete a bucket's noncurrent versions.

        Any may hold erased data, since compaction replaces most files.
        """
        try:
            for folder in _FOLDERS_WITH_CONTENT:
                self._backend.delete_old_versions(folder)
        except OSError as error:
            counts.doubts.append(
                "the bucket's old versions still hold what was erased, and could not be deleted: "
                f"{error.filename}: {error.strerror}. Allow s3:ListBucketVersions and "
                "s3:DeleteObjectVersion, lift any Object Lock, and run `shadowloop erase` again."
            )

    def _drop_local_copies(self) -> None:
        """Delete this machine's cached copies of removed files.

        A listing does that, except for the very newest.
        """
        if self._backend.is_shared:
            time.sleep(_NEWEST_COPIES_S)
            for folder in (FACTS, *(f"{DERIVED}/{key}" for key in stored_keys(self._backend))):
                self._backend.listing(folder)

    def _carry_out(self, request: RemovalRequest, counts: RemovalCounts) -> None:
        erasure = request.erasure
        if erasure:
            self._warehouse.erased.add(
                dict.fromkeys(erasure.users, erasure.asked_ns)
                | dict.fromkeys(erasure.names, FOREVER),
                self._lock,
            )
        self._preserve_charges_and_references(request)
        self._remove_facts(request)
        if request.traces:
            up_to = None if erasure else request.known_to
            self._remove_rows(removals.TableRemoval(request.id, request.traces, up_to))
        if erasure and request.traces:
            self._backend.delete(map(StorageEntry, erasure.notes))
            counts.alerts += drop_quoting_alerts(self._warehouse, erasure.words)

    def _preserve_charges_and_references(self, request: RemovalRequest) -> None:
        if request.charges:
            with FactWriter(self._store) as writer:
                writer.commit(charge.as_fact() for charge in request.charges)
        catch_up(self._warehouse)
        if request.traces:
            when_current(self._warehouse, partial(save_checkpoint, self._warehouse, self._lock))

    def _remove_facts(self, request: RemovalRequest) -> None:
        """Rewrite each writer's files.

        Only an erasure also removes facts that arrived after the selection.
        """
        for writer in all_writers(self._store):
            commits, known_to = request.commits.get(writer, []), request.known_to.get(writer, 0)
            with rewriting(self._store, writer) as files:
                files.remove(
                    request.traces, commits, known_to, later_too=request.erasure is not None
                )
                files.sweep()
                files.discard_drafts()
                if commits and request.erasure is None:
                    files.merge_small(_MERGE_BYTES, up_to=known_to)

    def _remove_rows(self, removal: removals.TableRemoval) -> None:
        """Ask the assembler of every set of tables to remove the rows, and wait until each has."""
        removals.post(self._backend, removal, self._lock)
        for key in {self._warehouse.key, *stored_keys(self._backend)}:
            segments = Segments(self._backend, key, {})
            progress, deadline = None, 0.0
            while not self._is_cleared(key, removal):
                if (live := segments.live()) != progress:
                    progress, deadline = live, time.monotonic() + _ASSEMBLER_TIMEOUT_S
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
def open_remover(warehouse: Warehouse, *, wait: bool = True) -> Iterator[Remover]:
    """Take the lock on removals, finish any unfinished work, and yield a `Remover`.

    If another process has the lock and `wait` is false, this raises `filelock.Timeout`.
    """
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
        remover.finish_removals()
        yield remover


def has_unfinished_work(warehouse: Warehouse) -> bool:
    """Return whether a removal was interrupted, or erased data has arrived again."""
    if unfinished_request(warehouse.store.backend):
        return True
    if not warehouse.erased.current():
        return False
    return bool(writers_to_sweep(warehouse.store) or reappeared_names(warehouse))


def finish_removals(warehouse: Warehouse) -> None:
    """Finish any unfinished removal. The lock is taken only if there is one."""
    if has_unfinished_work(warehouse):
        with open_remover(warehouse):
            pass


def count_selection(
    warehouse: Warehouse, selection: TraceSelection, counts: RemovalCounts
) -> RemovalRequest:
    """Add a selection to `counts`, and return its request.

    An erasure's request is completed with the paraphrase files that its facts name.
    """
    request = selection.request
    counts.conversations += selection.conversations
    counts.traces += len(request.traces)
    if request.erasure is None:
        return request
    replayed = []
    for fact in FactReader(warehouse.store).of_traces(locate_traces(warehouse, request.traces)):
        counts.facts[fact.kind] += 1
        if fact.kind == "replay":
            replayed.append(fact)
    paraphrases = paraphrases_in(warehouse.store.backend, replayed)
    counts.paraphrases += len(paraphrases)
    return replace(request, erasure=replace(request.erasure, notes=paraphrases))
