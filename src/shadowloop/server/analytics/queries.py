"""Run the queries in `sql/` on up-to-date views."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar
from weakref import WeakSet

import duckdb
import pyarrow as pa

from shadowloop.sandbox.scratch import scratch_folder
from shadowloop.server.pipeline.assembler import when_current, when_readable
from shadowloop.server.pipeline.warehouse import Reached, Warehouse

log = logging.getLogger(__name__)

T = TypeVar("T")
Row = dict[str, Any]
Connection = duckdb.DuckDBPyConnection
Turn = contextlib.AbstractContextManager[object]

SERVED_MB, _MAX_SERVED_MB = 128, 4096
_SERVED_THREADS = 2  # each takes memory, and the other cores are for ingest

# Readings take turns, or their memory would add up. Shadows and the quick alerts wait for nobody.
ANALYSING: Turn = threading.Lock()  # those that go through all of an agent's runs
BROWSING: Turn = threading.Semaphore(2)
_AT_ONCE: Turn = contextlib.nullcontext()
_SERVED: WeakSet[Warehouse] = WeakSet()


@cache
def sql_text(name: str, package: str = "shadowloop.server.analytics") -> str:
    return (files(package) / "sql" / f"{name}.sql").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Queries:
    """The files in one package's `sql/`. Of several statements, only the last can take values."""

    package: str

    def text(self, name: str) -> str:
        """Return the contents of the file `sql/<name>.sql`."""
        return sql_text(name, self.package)

    def execute(self, connection: Connection, name: str, /, **parameters: object) -> None:
        connection.execute(self.text(name), parameters)

    def table(self, connection: Connection, name: str, /, **parameters: object) -> pa.Table:
        return connection.sql(self.text(name), params=parameters).to_arrow_table()

    def rows(self, connection: Connection, name: str, /, **parameters: object) -> list[Row]:
        """By way of Arrow, which gives times their zone."""
        found: list[Row] = with_whole_sums(self.table(connection, name, **parameters)).to_pylist()
        return found


_SQL = Queries("shadowloop.server.analytics")
execute, rows = _SQL.execute, _SQL.rows


def with_whole_sums(table: pa.Table) -> pa.Table:
    """DuckDB sums integers into 128 bits, which Arrow can only carry as a decimal."""
    for index, column in enumerate(table.schema):
        if column.type == pa.decimal128(38, 0):
            with contextlib.suppress(pa.ArrowInvalid):  # it really is that large
                table = table.set_column(index, column.name, table[index].cast(pa.int64()))
    return table


def fetch_rows(cursor: Connection) -> list[Row]:
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]


def limit_memory(warehouse: Warehouse) -> None:
    """For `serve`, whose queries share a process with ingest. A command's take what they need."""
    _SERVED.add(warehouse)


def with_views(warehouse: Warehouse, work: Callable[[Connection], T], turn: Turn = _AT_ONCE) -> T:
    """The views hold everything acknowledged before this call, and do not change during it."""

    def on_views(connection: Connection) -> T:
        execute(connection, "views")
        return work(connection)

    return with_tables(warehouse, (), on_views, turn)


def with_tables(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    turn: Turn = _AT_ONCE,
) -> T:
    """As `with_views`, but quicker: it has only these tables of the schema `stored`."""
    return when_current(warehouse, lambda reached: _query(warehouse, tables, work, turn, reached))


def with_whole_tables(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    turn: Turn = _AT_ONCE,
) -> T:
    """As `with_tables`, but it waits only for a rebuild, and not for the newest facts."""
    return when_readable(warehouse, lambda reached: _query(warehouse, tables, work, turn, reached))


def _query(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    turn: Turn,
    reached: Reached,
) -> T:
    """Return the result of `work`. What does not fit in memory goes to a scratch folder.

    Not everything can, so in `serve` work that outgrows its memory is run again with more.
    """
    memory_mb, spill = SERVED_MB, ""

    def prepared(connection: Connection) -> T:
        connection.execute("SET temp_directory = ?", [spill])
        if warehouse in _SERVED:
            connection.execute("SET threads = ?", [min(_SERVED_THREADS, os.cpu_count() or 1)])
            connection.execute("SET preserve_insertion_order = false; SET read_ahead_depth = 0")
            connection.execute("SET memory_limit = ?", [f"{memory_mb}MB"])
        execute(connection, "macros")
        return work(connection)

    with turn, contextlib.ExitStack() as owned:
        with contextlib.suppress(OSError):  # a full disk must not stop the queries that fit
            spill = str(owned.enter_context(scratch_folder()))
        while True:
            try:
                return warehouse.read(prepared, tables, reached)
            except duckdb.OutOfMemoryException:
                if warehouse not in _SERVED or memory_mb >= _MAX_SERVED_MB:
                    raise
                memory_mb *= 2
                log.debug("a query is run again with %s MB", memory_mb)
