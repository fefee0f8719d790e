"""Reading the entries that people send, decisions and feedback, from JSON, a span or a CSV file."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import orjson
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from pydantic import BaseModel, ValidationError

from shadowloop.records.errors import InputError
from shadowloop.records.tables import explain
from shadowloop.server.ingest.limits import load_json

Entry = TypeVar("Entry", bound=BaseModel)
HeaderTest = Callable[[Sequence[str]], bool]

MAX_TITLE_LINES = 50
EMPTY_CELLS = frozenset({"", "-", "?", "n/a", "#n/a", "nan", "null", "\\n"})
TOTAL = re.compile(r"(?:(?:grand|sub)[ -]?)?totals?:?|sum:?", re.IGNORECASE)

_SEPARATORS = ",;\t|"
_QUOTING = "put such a cell in quotes, and double the quotes inside it"
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+")


class Header(NamedTuple):
    """Where a table's header is, counted from 1, and what separates its cells."""

    line: int
    separator: str


def read_entry(document: object, model: type[Entry]) -> Entry:
    """Validate one entry. Raises `InputError`."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def request_entries(body: bytes, model: type[Entry]) -> list[Entry]:
    """Return the entries in a request, whose body is one entry in JSON or a list of them."""
    try:
        document = load_json(body)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, list):
        return [read_entry(document, model)]
    entries = []
    for number, item in enumerate(document, start=1):
        try:
            entries.append(read_entry(item, model))
        except InputError as error:
            raise InputError(f"entry {number} of the list: {error}") from None
    return entries


def span_entry(span: Span, fields: Mapping[str, str], model: type[Entry]) -> Entry:
    """Return the entry in a span. `fields` has the field that each attribute stands for."""
    given = {
        fields[pair.key]: getattr(pair.value, pair.value.WhichOneof("value") or "string_value")
        for pair in span.attributes
        if pair.key in fields
    }
    return read_entry(given, model)


def csv_lines(data: bytes) -> list[str]:
    """Return the lines of a CSV file."""
    try:
        return list(io.StringIO(data.decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text; save it as CSV UTF-8") from None


def find_header(lines: Sequence[str], is_header: HeaderTest) -> Header | None:
    """Return the first header below any titles, or None if there is none."""
    for number, line in enumerate(lines[:MAX_TITLE_LINES], start=1):
        start = line[: csv.field_size_limit()]
        for separator in _SEPARATORS:
            if is_header(next(csv.reader([start], delimiter=separator, skipinitialspace=True))):
                return Header(number, separator)
    return None


def table_rows(
    lines: Sequence[str],
    header: Header,
    is_header: HeaderTest,
    column_names: Callable[[Sequence[str]], list[str]],
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line, the columns' names and the cells of each row that is not empty."""
    below_titles = lines[header.line - 1 :]
    reader = csv.reader(
        below_titles, delimiter=header.separator, skipinitialspace=True, strict=True
    )
    names: list[str] = []
    while reader.line_num < len(below_titles):
        line = header.line + reader.line_num
        with at_line(line):
            cells = [cell.strip() for cell in next(reader)]
            if is_header(cells):  # Files that were joined end to end have several.
                names = column_names(cells)
                continue
            if any(cells[len(names) :]):
                counts = f"the row has {len(cells)} cells and the header {len(names)}"
                raise InputError(f"{counts}; put a cell that holds a separator in quotes")
        if any(cells):
            yield line, names, cells


def check_not_rounded(name: str, cell: str) -> None:
    """Raise `InputError` if a spreadsheet has turned a long id into a number such as 1.2E+15."""
    if _ROUNDED_ID.fullmatch(cell):
        raise InputError(f"a spreadsheet rounded the {name} to {cell}; format it as text")


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Begin the message of any error in the block with the line."""
    try:
        yield
    except csv.Error as error:
        raise InputError(f"line {line}: not valid CSV ({error}); {_QUOTING}") from None
    except InputError as error:
        raise InputError(f"line {line}: {error}") from None
