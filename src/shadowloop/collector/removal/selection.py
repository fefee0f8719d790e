"""Choose the traces that go, from tables that hold every acknowledged fact."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TypeVar

from shadowloop.analytics.queries import Connection, Row
from shadowloop.assembly.assembler import look_up, when_current
from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.clock import Period
from shadowloop.collector.removal.orders import Erasure, Order, order_for
from shadowloop.collector.removal.queries import WORD_TABLES, select
from shadowloop.collector.removal.quotes import quotable_words
from shadowloop.store.erased import FOR_EVER
from shadowloop.store.fact_reader import Watermarks
from shadowloop.store.scratch import scratch_folder

T = TypeVar("T")

_MOST_TRACES_AT_A_TIME = 50_000
_ORDER_TABLES = ("traces", "index", "charges", "judge_charges", "runs")


@dataclass(frozen=True)
class Choice:
    """`conversations` have `agent`, `id`, and their numbers of `runs` and `shadow_runs`."""

    order: Order
    conversations: list[Row]


def choose_erased(derived: Derived, asked: Erasure, *, is_first: bool = False) -> Choice:
    """With `is_first`, a user's traces go whatever their senders' clocks say."""

    def choose(connection: Connection, known_to: Watermarks) -> Choice:
        until_ns = FOR_EVER if is_first else asked.asked_ns
        found = [row for row in _named(connection, asked.users) if row["began_ns"] <= until_ns]
        names = {*asked.names, *(name for row in found for name in row["conversations"])}
        found += _named(connection, names)
        dependents = {name for row in found for name in row["dependents"]}
        traces = {row["trace_id"] for row in (*found, *_named(connection, dependents))}

        order = order_for(connection, traces, known_to)
        words = quotable_words(derived, connection)
        erasure = Erasure(asked.asked_ns, sorted(names | dependents | traces), asked.users, words)
        return Choice(replace(order, erasure=erasure), select(connection, "conversations"))

    return _read(derived, choose, (*_ORDER_TABLES, *WORD_TABLES))


def choose_expired(derived: Derived, kept: Period, *, at_once: bool = False) -> Choice:
    """Of very many only the oldest, unless all are wanted `at_once`."""
    most = sys.maxsize if at_once else _MOST_TRACES_AT_A_TIME

    def choose(connection: Connection, known_to: Watermarks) -> Choice:
        found = select(connection, "expired", cutoff=kept.cutoff, now=kept.now, most=most)
        order = order_for(connection, [row["trace_id"] for row in found], known_to)
        return Choice(order, select(connection, "conversations"))

    return _read(derived, choose, _ORDER_TABLES)


def arrivals_s(derived: Derived, stretch_s: float) -> list[float]:
    """Return, in order, the first and last time that a trace came in each stretch of time."""

    def choose(connection: Connection, _: Watermarks) -> list[float]:
        return [row["at_s"] for row in select(connection, "arrivals", stretch_s=stretch_s)]

    return _read(derived, choose, ("traces",))


def conversations_named(
    derived: Derived, names: Collection[str], but: Collection[str] = ()
) -> list[str]:
    """Return the ids of the conversations with one of these names, outside the traces in `but`."""

    def choose(connection: Connection, _: Watermarks) -> list[str]:
        found = select(connection, "named_conversations", names=list(names), but=list(but))
        return [row["id"] for row in found]

    return _read(derived, choose, ("traces", "runs")) if names else []


def returned_names(derived: Derived) -> list[str]:
    """Of the traces that assembly has set aside, since they came after their erasure."""
    found = look_up(derived, "traces", "erased_as", ["name", "user"])
    of_users = (row["conversations"] for row in found if row["erased_as"] == "user")
    return sorted({row["trace_id"] for row in found}.union(*of_users))


def _named(connection: Connection, names: Collection[str]) -> list[Row]:
    return select(connection, "named", names=list(names)) if names else []


def _read(
    derived: Derived, choose: Callable[[Connection, Watermarks], T], tables: Collection[str]
) -> T:
    def attempt(connection: Connection, reached: Watermarks) -> T:
        # By default DuckDB spills to the working directory, where a killed process leaves it.
        connection.execute("SET temp_directory = ?", [str(spill)])
        return choose(connection, reached)

    with scratch_folder() as spill:
        return when_current(
            derived,
            lambda reached: derived.read(lambda each: attempt(each, reached), tables, reached),
        )
