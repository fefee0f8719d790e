"""Run the queries in this package's `sql/`."""

from shadowloop.analytics.queries import Connection, Queries, Row, sql_text
from shadowloop.collector.metrics.names import LONGEST, OTHER

_SQL = Queries("shadowloop.collector.metrics")


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    return _SQL.rows(connection, name, **parameters, **_standing(name))


def create(connection: Connection, name: str, **parameters: object) -> None:
    _SQL.execute(connection, name, **parameters, **_standing(name))


def _standing(name: str) -> dict[str, object]:
    """`$other` and `$longest` are given to any query that has them."""
    text = sql_text(name, _SQL.package)
    standing = {"other": OTHER, "longest": LONGEST}
    return {key: value for key, value in standing.items() if f"${key}" in text}
