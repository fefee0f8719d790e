"""The rows of a Parquet or CSV file, as JSON objects."""

import ast
import csv
import io
import re
from collections.abc import Iterator
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from shadowloop.formats.values import parse_json
from shadowloop.records.errors import InputError
from shadowloop.server.config.store import MAX_DOCUMENT_BYTES
from shadowloop.server.ingest.files.file_format import Located

_BATCH_ROWS = 64  # A row can hold a whole trace.
_MAX_HEADER_BYTES = 1_000_000
# Outside strings: how NumPy wraps an array, and the space that it puts between the items of one.
_NUMPY = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<gap>(?<=\})\s+(?=\{))"""
    r"|array\(|,\s*dtype=\w+\)|(?<=\])\)"
)


def is_parquet(file: Any) -> bool:
    """Return whether a file begins as Parquet does, without reading from it."""
    return bool(file.peek(4).startswith(b"PAR1"))


def parquet_rows(file: io.BufferedIOBase) -> Iterator[Located]:
    """Yield each row. A time becomes ISO 8601 text, a map an object, and NaN null."""
    try:
        batches = pq.ParquetFile(file).iter_batches(_BATCH_ROWS)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, start=1):
            written = orjson.dumps(row, default=_plain, option=orjson.OPT_NON_STR_KEYS)
            yield Located(f"row {number}", orjson.loads(written))
    except (pa.ArrowException, orjson.JSONEncodeError, ValueError, OverflowError) as error:
        raise InputError(f"cannot be read as Parquet: {error}") from None


def csv_columns(file: io.BufferedIOBase) -> list[str]:
    """Return the names in a CSV file's first line, and go back to its start."""
    line = file.readline(_MAX_HEADER_BYTES).decode("utf-8-sig", errors="replace")
    file.seek(0)
    return [name.strip('"\r\n') for name in line.split(",")]


def csv_rows(file: Any) -> Iterator[Located]:
    """Yield each row, with its cells as text. An empty cell is null."""
    limit = csv.field_size_limit(MAX_DOCUMENT_BYTES)
    reader = csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", newline=""), strict=True)
    try:
        for number, row in enumerate(reader, start=1):
            if None in row or None in row.values():
                raise InputError(f"row {number}: it does not have one cell for each column")
            yield Located(f"row {number}", {name: cell or None for name, cell in row.items()})
    except (csv.Error, UnicodeDecodeError) as error:
        raise InputError(f"line {reader.line_num}: this is not CSV in UTF-8: {error}") from None
    finally:
        csv.field_size_limit(limit)


def parse_cell(cell: object) -> Any:
    """Return the list or the object in a cell, where that is JSON or as pandas prints it.

    A value that is not text is returned unchanged.
    """
    if not isinstance(cell, str) or (parsed := parse_json(cell)) is not None:
        return parsed if isinstance(cell, str) else cell
    literal = _NUMPY.sub(lambda found: found["string"] or ("," if found["gap"] else ""), cell)
    try:
        value = ast.literal_eval(literal)
        return orjson.loads(orjson.dumps(value))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise InputError(
            "a cell does not hold a whole list or object; export JSON Lines or Parquet instead"
        ) from None


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if hasattr(value, "isoformat") else float(value)  # or a decimal
