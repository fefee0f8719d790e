"""Prints a query's result as a table, as JSON or as CSV."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from shadowloop.records.errors import InputError
from shadowloop.server.cli.options import printable, printable_json
from shadowloop.server.cli.terminal import console, grid

MAX_TABLE_ROWS = 1_000
_MAX_CELL_LENGTH = 200
# Where spreadsheets separate by semicolons or tabs, a cell begins after each of those too. They
# then see no quote open after a comma, so a line break in the text begins a row.
_FORMULA = re.compile(
    r"""(?:\A|(?<=[;\t\r\n]))(?=(?:[^\S\t\r\n]|["\x00\ufeff])*+[-=+@\uff0d\uff1d\uff0b\uff20])"""
    r"""|\A(?=[\t\r])"""
)


def print_table(result: pa.Table) -> None:
    """Print the first rows as an aligned table."""

    def cell(value: object) -> str:
        text = (
            "NULL"
            if value is None
            else f"{value:.6g}"
            if isinstance(value, float)
            else _text(value)
        )
        return text if len(text) <= _MAX_CELL_LENGTH else text[:_MAX_CELL_LENGTH] + "..."

    cells = [[cell(value) for value in row] for row in _rows(result.slice(0, MAX_TABLE_ROWS))]
    is_text = [
        not (pa.types.is_integer(kind) or pa.types.is_floating(kind))
        for kind in result.schema.types
    ]
    table = grid(result.column_names, is_text, cells)
    output = console()
    # Too wide for the screen, a table is better scrolled than squeezed.
    output.width = max(
        output.width, output.measure(table, options=output.options.update_width(10**6)).maximum
    )
    output.print(table)
    if result.num_rows > MAX_TABLE_ROWS:
        print(
            f"{MAX_TABLE_ROWS:,} of {result.num_rows:,} rows; --format csv or json gives all",
            file=sys.stderr,
        )


def print_json(result: pa.Table) -> None:
    """Print all rows as a JSON array, with one object on each line."""
    names = _unique_names(result.column_names)
    write = sys.stdout.write
    write("[")
    for index, row in enumerate(_rows(result)):
        write(
            ("," if index else "")
            + "\n"
            + printable_json(_json(dict(zip(names, row, strict=True))))
        )
    write("\n]\n" if result.num_rows else "]\n")


def print_csv(result: pa.Table) -> None:
    """Print all rows as CSV that is safe to open in a spreadsheet."""
    is_terminal = sys.stdout.isatty()
    for row in itertools.chain([result.column_names], _rows(result)):
        line = _csv_line(map(_escape_formula, row))
        print(printable(line) if is_terminal else line)


def _csv_line(cells: Iterable[str]) -> str:
    """Return one line of CSV.

    The writer quotes only the line breaks that are in its terminator, so it is given both kinds.
    """
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _escape_formula(value: object) -> str:
    """Return a cell's text, with an apostrophe wherever a spreadsheet would start a formula."""
    is_number = isinstance(value, (int, float, Decimal))
    return _text(value) if is_number else _FORMULA.sub("'", _text(value))


def _rows(result: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in result.to_batches(max_chunksize=10_000):
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (OverflowError, ValueError) as error:
            raise InputError(f"a value cannot be shown ({error}); cast it to TEXT") from None
        yield from zip(*columns, strict=True)


def _unique_names(names: list[str]) -> list[str]:
    return [
        name if name not in names[:index] else f"{name}_{index + 1}"
        for index, name in enumerate(names)
    ]


def _text(value: object) -> str:
    if value is None:
        return ""
    return _json(value) if isinstance(value, (bool, list, dict)) else str(value)


def _json(value: object) -> str:
    return orjson.dumps(value, default=_as_json).decode()


def _as_json(value: object) -> object:
    if isinstance(value, Decimal):
        return orjson.Fragment(str(value))
    if isinstance(value, pa.MonthDayNano):
        return (
            timedelta(days=30 * value.months + value.days).total_seconds() + value.nanoseconds / 1e9
        )
    return value.hex() if isinstance(value, bytes) else str(value)
