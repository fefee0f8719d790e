"""Run the queries in `sql/`."""

from shadowloop.analytics.queries import Connection, Row, fetch_rows, sql_text


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    text = sql_text(name, "shadowloop.collector.removal")
    return fetch_rows(connection.execute(text, parameters))
