"""A query's result as a table, JSON or CSV."""

import csv
import sys
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from shadowloop.cli.terminal import console, grid
from shadowloop.records.errors import InputError

MOST_TABLE_ROWS = 1_000
_LONGEST_CELL = 200
_FORMULA_STARTS = ("=", "+", "-", "@")


def print_table(result: pa.Table) -> None:
    def cell(value: object) -> str:
        text = (
            "NULL"
            if value is None
            else f"{value:.6g}"
            if isinstance(value, float)
            else _text(value)
        )
        return text if len(text) <= _LONGEST_CELL else text[:_LONGEST_CELL] + "..."

    cells = [[cell(value) for value in row] for row in _rows(result.slice(0, MOST_TABLE_ROWS))]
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
    if result.num_rows > MOST_TABLE_ROWS:
        print(
            f"{MOST_TABLE_ROWS:,} of {result.num_rows:,} rows; --format csv or json gives all",
            file=sys.stderr,
        )


def print_json(result: pa.Table) -> None:
    names = _distinct(result.column_names)
    write = sys.stdout.write
    write("[")
    for index, row in enumerate(_rows(result)):
        write(("," if index else "") + "\n" + _json(dict(zip(names, row, strict=True))))
    write("\n]\n" if result.num_rows else "]\n")


def print_csv(result: pa.Table) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_inert(name) for name in result.column_names)
    for row in _rows(result):
        writer.writerow(_inert(value) if isinstance(value, str) else _text(value) for value in row)


def _inert(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    dangerous = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if dangerous else text


def _rows(result: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in result.to_batches(max_chunksize=10_000):
        try:
            columns = [column.to_pylist() for column in batch.columns]
        except (OverflowError, ValueError) as error:
            raise InputError(f"a value cannot be shown ({error}); cast it to TEXT") from None
        yield from zip(*columns, strict=True)


def _distinct(names: list[str]) -> list[str]:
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
