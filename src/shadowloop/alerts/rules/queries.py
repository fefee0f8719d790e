"""Run the queries in `sql/`."""

from collections.abc import Collection

from shadowloop.analytics.queries import Queries, Row, with_tables
from shadowloop.assembly.derived import Derived

_SQL = Queries("shadowloop.alerts.rules")


def query(derived: Derived, name: str, tables: Collection[str], **parameters: object) -> list[Row]:
    return with_tables(derived, tables, lambda each: _SQL.rows(each, name, **parameters))
