"""Run this package's queries."""

from shadowloop.analytics.queries import Connection, Row, sql_text

_PACKAGE = "shadowloop.analytics.browsing"


def execute(connection: Connection, name: str, /, **parameters: object) -> None:
    connection.execute(sql_text(name, _PACKAGE), parameters)


def rows(connection: Connection, name: str, /, **parameters: object) -> list[Row]:
    """By way of Arrow, which gives times their zone."""
    table = connection.sql(sql_text(name, _PACKAGE), params=parameters).to_arrow_table()
    found: list[Row] = table.to_pylist()
    return found
