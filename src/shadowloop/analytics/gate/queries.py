"""Run the gate's queries, which are in `sql/`."""

from functools import cache
from importlib.resources import files

import pyarrow as pa

from shadowloop.analytics.queries import Connection, Row


@cache
def _text(name: str) -> str:
    return (files("shadowloop.analytics.gate") / "sql" / f"{name}.sql").read_text(encoding="utf-8")


def execute(connection: Connection, name: str, **parameters: object) -> None:
    connection.execute(_text(name), parameters)


def table(connection: Connection, name: str, **parameters: object) -> pa.Table:
    return connection.sql(_text(name), params=parameters).to_arrow_table()


def rows(connection: Connection, name: str, **parameters: object) -> list[Row]:
    found: list[Row] = table(connection, name, **parameters).to_pylist()
    return found
