"""Run the queries in `sql/`."""

from collections.abc import Collection

from shadowloop.analytics.queries import Connection, Row, sql_text, with_tables
from shadowloop.assembly.derived import Derived


def query(derived: Derived, name: str, tables: Collection[str], **parameters: object) -> list[Row]:
    def run(connection: Connection) -> list[Row]:
        found = connection.sql(sql_text(name, "shadowloop.alerts.rules"), params=parameters)
        rows: list[Row] = found.to_arrow_table().to_pylist()
        return rows

    return with_tables(derived, tables, run)
