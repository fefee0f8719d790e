"""Run the queries in this package's `sql/`."""

from shadowloop.analytics.queries import Connection, Row, fetch_rows, sql_text
from shadowloop.collector.metrics.names import LONGEST, OTHER


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    """`$other` and `$longest` are given to any query that has them."""
    text = sql_text(name, "shadowloop.collector.metrics")
    standing = {"other": OTHER, "longest": LONGEST}
    parameters |= {key: value for key, value in standing.items() if f"${key}" in text}
    return fetch_rows(connection.execute(text, parameters))
