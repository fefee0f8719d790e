"""Choosing the traces to remove, by age or by name."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TypeVar

from shadowloop.sandbox.scratch import scratch_folder
from shadowloop.server.analytics.queries import Connection, Row
from shadowloop.server.pipeline.assembler import look_up, when_current
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.clock import RetentionPeriod
from shadowloop.server.retention.quotes import quotable_words
from shadowloop.server.retention.requests import (
    WORD_TABLES,
    Erasure,
    RemovalRequest,
    build_request,
    select,
)
from shadowloop.server.storage.fact_reader import Watermarks
from shadowloop.server.storage.state_files import FOREVER

T = TypeVar("T")

_MAX_TRACES_AT_A_TIME = 50_000
_REQUEST_TABLES = ("traces", "index", "charges", "judge_charges", "runs")


@dataclass(frozen=True)
class TraceSelection:
    """The traces chosen for one removal."""

    request: RemovalRequest
    conversations: list[Row]
    """A row for each conversation, with `agent`, `id`, and its numbers of `runs` and
    `shadow_runs`.
    """


def select_erased(
    warehouse: Warehouse, erasure: Erasure, *, is_first: bool = False
) -> TraceSelection:
    """Return the traces that an erasure covers, with those that depend on them.

    With `is_first`, all of a user's traces are chosen, whatever their senders' clocks say.
    """

    def read(connection: Connection, known_to: Watermarks) -> TraceSelection:
        until_ns = FOREVER if is_first else erasure.asked_ns
        found = [
            row for row in _traces_named(connection, erasure.users) if row["began_ns"] <= until_ns
        ]
        names = {*erasure.names, *(name for row in found for name in row["conversations"])}
        found += _traces_named(connection, names)
        dependents = {name for row in found for name in row["dependents"]}
        traces = {row["trace_id"] for row in (*found, *_traces_named(connection, dependents))}

        request = build_request(connection, traces, known_to)
        words = quotable_words(warehouse, connection)
        all_names = sorted(names | dependents | traces)
        complete = Erasure(erasure.asked_ns, all_names, erasure.users, words)
        conversations = select(connection, "conversations")
        return TraceSelection(replace(request, erasure=complete), conversations)

    return _read(warehouse, read, (*_REQUEST_TABLES, *WORD_TABLES))


def select_expired(
    warehouse: Warehouse, period: RetentionPeriod, *, at_once: bool = False
) -> TraceSelection:
    """Return the expired traces.

    If there are very many, it returns only the oldest, unless `at_once` is set.
    """
    max_traces = sys.maxsize if at_once else _MAX_TRACES_AT_A_TIME

    def read(connection: Connection, known_to: Watermarks) -> TraceSelection:
        found = select(
            connection, "expired", cutoff=period.cutoff, now=period.now, max_traces=max_traces
        )
        request = build_request(connection, [row["trace_id"] for row in found], known_to)
        return TraceSelection(request, select(connection, "conversations"))

    return _read(warehouse, read, (*_REQUEST_TABLES, "feedback"))


def arrivals_s(warehouse: Warehouse, stretch_s: float) -> list[float]:
    """Return, in order, the first and last time that a trace came in each stretch of time."""

    def read(connection: Connection, _: Watermarks) -> list[float]:
        return [row["at_s"] for row in select(connection, "arrivals", stretch_s=stretch_s)]

    return _read(warehouse, read, ("traces",))


def conversations_named(
    warehouse: Warehouse, names: Collection[str], excluding: Collection[str] = ()
) -> list[str]:
    """Return the ids of the conversations with one of these names, outside the given traces."""

    def read(connection: Connection, _: Watermarks) -> list[str]:
        found = select(
            connection, "named_conversations", names=list(names), excluding=list(excluding)
        )
        return [row["id"] for row in found]

    return _read(warehouse, read, ("traces", "runs")) if names else []


def reappeared_names(warehouse: Warehouse) -> list[str]:
    """Return the names of the traces that arrived after their erasure, and were set aside."""
    found = look_up(warehouse, "traces", "erased_as", ["name", "user"])
    of_users = (row["conversations"] for row in found if row["erased_as"] == "user")
    return sorted({row["trace_id"] for row in found}.union(*of_users))


def _traces_named(connection: Connection, names: Collection[str]) -> list[Row]:
    return select(connection, "named", names=list(names)) if names else []


def _read(
    warehouse: Warehouse, read: Callable[[Connection, Watermarks], T], tables: Collection[str]
) -> T:
    def attempt(connection: Connection, reached: Watermarks) -> T:
        # By default DuckDB spills to the working directory, where a killed process leaves it.
        connection.execute("SET temp_directory = ?", [str(spill)])
        return read(connection, reached)

    with scratch_folder() as spill:
        return when_current(
            warehouse,
            lambda reached: warehouse.read(
                lambda connection: attempt(connection, reached), tables, reached
            ),
        )
