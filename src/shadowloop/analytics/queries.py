"""Run the queries in `sql/` on up-to-date views."""

from collections.abc import Callable, Collection
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

import duckdb

from shadowloop.assembly.assembler import when_current
from shadowloop.assembly.derived import Derived

T = TypeVar("T")
Row = dict[str, Any]
Connection = duckdb.DuckDBPyConnection


@cache
def sql_text(name: str, package: str = "shadowloop.analytics") -> str:
    return (files(package) / "sql" / f"{name}.sql").read_text(encoding="utf-8")


def rows(connection: Connection, name: str, **parameters: object) -> list[Row]:
    return fetch_rows(connection.execute(sql_text(name), parameters))


def fetch_rows(cursor: Connection) -> list[Row]:
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]


def with_views(derived: Derived, work: Callable[[Connection], T]) -> T:
    """The views hold everything acknowledged before this call, and do not change during it."""

    def on_views(connection: Connection) -> T:
        connection.execute(sql_text("views"))
        return work(connection)

    return with_tables(derived, (), on_views)


def with_tables(derived: Derived, tables: Collection[str], work: Callable[[Connection], T]) -> T:
    """As `with_views`, but quicker: it has only these tables of the schema `stored`."""

    def with_macros(connection: Connection) -> T:
        connection.execute(sql_text("macros"))
        return work(connection)

    return when_current(derived, lambda: derived.segments.read(with_macros, tables))
