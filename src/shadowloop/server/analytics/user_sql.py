"""A user's own query, restricted to one SELECT that can read the views and no other file."""

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from shadowloop.records.errors import InputError
from shadowloop.server.analytics.history import history_table
from shadowloop.server.analytics.queries import (
    Connection,
    sql_text,
    with_tables,
    with_views,
    with_whole_sums,
)
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.warehouse import Warehouse

VIEWS = (
    *("runs", "steps", "tool_calls", "comparisons", "findings", "shadow_steps", "reviews"),
    *("judged_runs", "replays", "replay_trials", "replay_turns"),
    *("feedback", "candidate_history"),
)

# A query that lists the catalog must see every view, whichever of them it names.
_LISTS_CATALOG = re.compile(r"\b(?:information_schema|show)\b|\b(?:duckdb|pg|sqlite|pragma)_")
_VIEW_STATEMENT = re.compile(r"^(CREATE VIEW (\w+) .*?;)$", re.MULTILINE | re.DOTALL)
_READ_FROM = re.compile(r"(?:stored\.|(?:FROM|JOIN)\s+(?!stored\.))(\w+)")


@dataclass(frozen=True, kw_only=True)
class QueryLimits:
    """The limits of a query that runs unattended.

    Rows past `rows` are left out. Passing any other limit is an error.
    """

    seconds: float
    rows: int
    memory_mb: int


def select(
    warehouse: Warehouse, query: str, parameters: object = None, bounds: QueryLimits | None = None
) -> pa.Table:
    """Run a user's query, and return its result.

    Raises `InputError` if it is not one valid SELECT, or if it passes one of `bounds`.
    """

    def run(connection: Connection) -> pa.Table:
        if "candidate_history" in query.lower() or _LISTS_CATALOG.search(query.lower()):
            connection.register("candidate_history", history_table(warehouse.store))
        if bounds:
            connection.execute("SET threads = 1; SET temp_directory = ''")
            connection.execute("SET memory_limit = ?", [f"{bounds.memory_mb}MB"])
        folder = warehouse.store.root / warehouse.segments.folder
        connection.execute("SET allowed_directories = ?", [[str(folder)]])
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            statements = connection.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise InputError(f"the query must be one SELECT on {', '.join(VIEWS)}")
            with _time_limit(connection, bounds.seconds) if bounds else contextlib.nullcontext():
                rows = connection.sql(_without_semicolon(query), params=parameters)
                rows = rows.limit(bounds.rows) if bounds else rows
                return with_whole_sums(rows.to_arrow_table())
        except duckdb.IOException:
            raise  # A table's file was compacted away, and the warehouse will retry.
        except duckdb.Error as error:
            raise InputError(str(error)) from error

    def run_on_named_views(connection: Connection) -> pa.Table:
        for statement in view_statements:
            connection.execute(statement)
        return run(connection)

    view_statements, tables = _views_and_tables_for(query)
    if tables:
        try:
            return with_tables(warehouse, tables, run_on_named_views)
        except InputError as error:
            # A name may be misspelt or computed, and DuckDB then needs to see all of them.
            if not isinstance(error.__cause__, duckdb.CatalogException):
                raise
    return with_views(warehouse, run)


def _views_and_tables_for(query: str) -> tuple[list[str], set[str]]:
    """Return the statements that create the views that `query` names, and the tables it reads.

    Opening every table takes about as long as a small query. No tables means that all are needed.
    """
    text = query.lower()
    if _LISTS_CATALOG.search(text):
        return [], set()
    names = set(re.findall(r"\w+", text))
    statements: list[str] = []
    # A view can only read the views before it, so one pass from the end finds them all.
    for statement, view in reversed(_VIEW_STATEMENT.findall(sql_text("views"))):
        if view in names:
            statements.insert(0, statement)
            names.update(_READ_FROM.findall(statement))
    return statements, names & SCHEMAS.keys()


def _without_semicolon(query: str) -> str:
    """Return the query without its semicolon, so that it can be the subquery of a limit."""
    text = query.encode()
    ends = (
        offset
        for offset, _ in duckdb.tokenize(query)
        if offset and text[offset : offset + 1] == b";"
    )
    return text[: next(ends, None)].decode()


@contextlib.contextmanager
def _time_limit(connection: Connection, seconds: float) -> Iterator[None]:
    done = threading.Event()

    def interrupt() -> None:
        done.wait(seconds)
        while not done.wait(0.05):  # An interrupt between two of DuckDB's phases is lost.
            connection.interrupt()

    timer = threading.Thread(target=interrupt, name="query-timer", daemon=True)
    timer.start()
    try:
        yield
    except duckdb.InterruptException:
        raise InputError(f"the query took longer than {seconds:g} s") from None
    finally:
        done.set()
        timer.join()
