"""Remove the conversations that are older than `[store] keep`, and compact a store by hand."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from filelock import Timeout

from shadowloop.assembly.assembler import Assembler, catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.clock import kept_period
from shadowloop.collector.removal.quotes import drop_expiring_paraphrases, drop_old_alerts
from shadowloop.collector.removal.remover import Remover, Tally, inspect
from shadowloop.collector.removal.selection import arrivals_s, choose_expired
from shadowloop.store.folder import FACTS, Store
from shadowloop.store.rewriting import FULL_FILE_BYTES, all_writers, rewriting


class Extent(NamedTuple):
    files: int
    bytes: int


def expire(
    derived: Derived,
    remover: Remover,
    is_stopping: Callable[[], bool] = lambda: False,
    *,
    trust_clock: bool = False,
) -> Tally:
    tally = Tally()
    if keep := derived.config.store.keep:
        period = kept_period(
            derived.store.shelf,
            keep,
            partial(arrivals_s, derived),
            is_trusted=trust_clock,
            is_noted=True,
        )
        while not is_stopping() and (choice := choose_expired(derived, period)).order.traces:
            drop_expiring_paraphrases(derived, choice.order.traces)
            remover.remove(choice, tally)
        drop_old_alerts(derived.store, period.cutoff)
    return tally


def would_expire(derived: Derived, *, trust_clock: bool = False) -> Tally:
    tally = Tally()
    if keep := derived.config.store.keep:
        period = kept_period(
            derived.store.shelf,
            keep,
            partial(arrivals_s, derived),
            is_trusted=trust_clock,
            is_noted=False,
        )
        inspect(derived, choose_expired(derived, period, at_once=True), tally)
    return tally


def compact(derived: Derived) -> None:
    """Merge the files of every writer, at work or gone, and the tables unless a server does."""
    catch_up(derived)
    for writer in all_writers(derived.store):
        with rewriting(derived.store, writer) as files:
            files.sweep()
            files.discard_drafts()
            files.gather(FULL_FILE_BYTES)
    try:
        with Assembler(derived) as assembler:
            assembler.tidy(idle=True, grace_s=0)
            assembler.drop_unused_tables()
    except Timeout:
        pass


def extent_of_facts(store: Store) -> Extent:
    while True:
        entries = store.shelf.listing(FACTS)
        try:
            return Extent(len(entries), sum(map(store.shelf.size, entries)))
        except FileNotFoundError:
            continue  # its writer has just merged it
