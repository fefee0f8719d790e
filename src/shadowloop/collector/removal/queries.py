"""Run the queries in `sql/`."""

from shadowloop.analytics.queries import Connection, Row, fetch_rows, sql_text

# Those that `words.sql` reads.
WORD_TABLES = ("runs", "steps", "tool_calls", "findings", "shadow_steps", "judged_runs", "reviews")


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    text = sql_text(name, "shadowloop.collector.removal")
    return fetch_rows(connection.execute(text, parameters))
