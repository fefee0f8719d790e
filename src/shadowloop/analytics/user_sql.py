"""A user's own query: one SELECT, which can read the views and no other file."""

import contextlib

import duckdb
import pyarrow as pa

from shadowloop.analytics.queries import Connection, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError

VIEWS = ("runs", "steps", "tool_calls", "comparisons", "findings", "shadow_steps", "reviews")


def select(derived: Derived, query: str, parameters: object = None) -> pa.Table:
    def run(connection: Connection) -> pa.Table:
        connection.execute("SET allowed_directories = ?", [[str(derived.segments.folder)]])
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
        try:
            statements = connection.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise InputError(f"the query must be one SELECT on {', '.join(VIEWS)}")
            return _with_whole_sums(connection.sql(query, params=parameters).to_arrow_table())
        except duckdb.IOException:
            raise  # a table's file was compacted away, and the store will run this again
        except duckdb.Error as error:
            raise InputError(str(error)) from None

    return with_views(derived, run)


def _with_whole_sums(table: pa.Table) -> pa.Table:
    """DuckDB sums integers into 128 bits, which Arrow can only carry as a decimal."""
    for index, column in enumerate(table.schema):
        if column.type == pa.decimal128(38, 0):
            with contextlib.suppress(pa.ArrowInvalid):  # it really is that large
                table = table.set_column(index, column.name, table[index].cast(pa.int64()))
    return table
