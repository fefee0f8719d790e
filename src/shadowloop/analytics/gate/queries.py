"""Run the gate's queries, which are in `sql/`."""

import pyarrow as pa

from shadowloop.analytics.queries import Connection, Row, sql_text

_PACKAGE = "shadowloop.analytics.gate"


def execute(connection: Connection, name: str, **parameters: object) -> None:
    connection.execute(sql_text(name, _PACKAGE), parameters)


def table(connection: Connection, name: str, **parameters: object) -> pa.Table:
    return connection.sql(sql_text(name, _PACKAGE), params=parameters).to_arrow_table()


def rows(connection: Connection, name: str, **parameters: object) -> list[Row]:
    found: list[Row] = table(connection, name, **parameters).to_pylist()
    return found
