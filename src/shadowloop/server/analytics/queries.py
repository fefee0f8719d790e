"""The loader of `.sql` files, and the DuckDB connections that they run on.

Example:
    _SQL = Queries("shadowloop.server.gate")
    with_tables(warehouse, ["agents"], lambda db: _SQL.rows(db, "agent", agent=name))
"""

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
QueryLock = contextlib.AbstractContextManager[object]

SERVED_MB, _MAX_SERVED_MB = 128, 4096
# Each thread takes memory, and the other cores are needed for ingestion.
_SERVED_THREADS = 2

# Large queries wait for each other, or their memory would add up. Shadows and the quick alerts take
# no lock.
ANALYSING: QueryLock = threading.Lock()
"""The lock for queries that scan all of an agent's runs."""
BROWSING: QueryLock = threading.Semaphore(2)
"""The lock for the queries behind lists and single runs."""
_NO_LOCK: QueryLock = contextlib.nullcontext()
_SERVED: WeakSet[Warehouse] = WeakSet()


@cache
def sql_text(name: str, package: str = "shadowloop.server.analytics") -> str:
    """Return the contents of the file `sql/<name>.sql` in a package."""
    return (files(package) / "sql" / f"{name}.sql").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Queries:
    """The SQL files in one package's `sql/` folder, which are run by name.

    Keyword arguments are bound to `$name` parameters. In a file with several statements, only the
    last can have parameters.
    """

    package: str

    def text(self, name: str) -> str:
        """Return the contents of the file `sql/<name>.sql`."""
        return sql_text(name, self.package)

    def execute(self, connection: Connection, name: str, /, **parameters: object) -> None:
        """Run a file that returns nothing, such as one that creates a temporary table."""
        connection.execute(self.text(name), parameters)

    def table(self, connection: Connection, name: str, /, **parameters: object) -> pa.Table:
        """Run a query, and return its result as an Arrow table."""
        return connection.sql(self.text(name), params=parameters).to_arrow_table()

    def rows(self, connection: Connection, name: str, /, **parameters: object) -> list[Row]:
        """Run a query, and return its rows. They pass through Arrow, so times have a zone."""
        found: list[Row] = with_whole_sums(self.table(connection, name, **parameters)).to_pylist()
        return found


_SQL = Queries("shadowloop.server.analytics")
execute, rows = _SQL.execute, _SQL.rows


def with_whole_sums(table: pa.Table) -> pa.Table:
    """Return the table with its sums of integers as 64-bit integers.

    DuckDB sums integers into 128 bits, which Arrow can only carry as a decimal.
    """
    for index, column in enumerate(table.schema):
        if column.type == pa.decimal128(38, 0):
            with contextlib.suppress(pa.ArrowInvalid):  # The sum needs more than 64 bits.
                table = table.set_column(index, column.name, table[index].cast(pa.int64()))
    return table


def fetch_rows(cursor: Connection) -> list[Row]:
    """Return the rest of a cursor's result, as a dict for each row."""
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]


def limit_memory(warehouse: Warehouse) -> None:
    """Limit the memory and threads of this warehouse's queries.

    This is for `serve`, whose queries share a process with ingestion. Commands have no limit.
    """
    _SERVED.add(warehouse)


def with_views(
    warehouse: Warehouse, work: Callable[[Connection], T], lock: QueryLock = _NO_LOCK
) -> T:
    """Return the result of `work`, on a connection that has every table and public view.

    They hold everything that was acknowledged before this call, and do not change during it.
    """

    def on_views(connection: Connection) -> T:
        execute(connection, "views")
        return work(connection)

    return with_tables(warehouse, (), on_views, lock)


def with_tables(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    lock: QueryLock = _NO_LOCK,
) -> T:
    """Like `with_views`, but quicker, because it opens only these tables of the schema `stored`."""
    return when_current(warehouse, lambda reached: _query(warehouse, tables, work, lock, reached))


def with_whole_tables(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    lock: QueryLock = _NO_LOCK,
) -> T:
    """Like `with_tables`, but it waits only for a rebuild, and not for the newest facts."""
    return when_readable(warehouse, lambda reached: _query(warehouse, tables, work, lock, reached))


def _query(
    warehouse: Warehouse,
    tables: Collection[str],
    work: Callable[[Connection], T],
    lock: QueryLock,
    reached: Reached,
) -> T:
    """Return the result of `work`, spilling to a scratch folder what does not fit in memory.

    Not everything can spill, so in `serve` work that runs out of memory is retried with more.
    """
    memory_mb, spill_folder = SERVED_MB, ""

    def prepared(connection: Connection) -> T:
        connection.execute("SET temp_directory = ?", [spill_folder])
        if warehouse in _SERVED:
            connection.execute("SET threads = ?", [min(_SERVED_THREADS, os.cpu_count() or 1)])
            connection.execute("SET preserve_insertion_order = false; SET read_ahead_depth = 0")
            connection.execute("SET memory_limit = ?", [f"{memory_mb}MB"])
        execute(connection, "macros")
        return work(connection)

    with lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A full disk must not stop queries that fit.
            spill_folder = str(stack.enter_context(scratch_folder()))
        while True:
            try:
                return warehouse.read(prepared, tables, reached)
            except duckdb.OutOfMemoryException:
                if warehouse not in _SERVED or memory_mb >= _MAX_SERVED_MB:
                    raise
                memory_mb *= 2
                log.debug("a query is run again with %s MB", memory_mb)
