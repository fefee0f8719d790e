"""Run the queries in `sql/`."""

from collections.abc import Collection

from shadowloop.analytics.queries import Connection, Queries, Row, execute, sql_text, with_tables
from shadowloop.assembly.derived import Derived

_SQL = Queries("shadowloop.alerts.rules")
_CORRECTED_RUNS = "runs_by_server_clock"


def query(derived: Derived, name: str, tables: Collection[str], **parameters: object) -> list[Row]:
    def read(connection: Connection) -> list[Row]:
        if _CORRECTED_RUNS in sql_text(name, _SQL.package):
            execute(connection, _CORRECTED_RUNS)
        return _SQL.rows(connection, name, **parameters)

    return with_tables(derived, tables, read)
