"""Operators' decisions in CSV, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from shadowloop.ingest.decisions import Entry, gather, read_entry
from shadowloop.records.decisions import Decision
from shadowloop.records.errors import InputError

_COLUMNS = ("case", "tool", "arguments", "agent", "correction")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_QUOTING = "put the arguments in quotes, and double the quotes inside them"
_LIKE_ARGUMENTS = re.compile(r"(?<![a-z])(arg|param)")
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d+")
# Each may mean that nothing was done, or that nobody knows what was.
_PLACEHOLDERS = frozenset({"-", "?", "n/a", "#n/a", "na", "nan", "none", "null", "\\n"})


def read_csv(data: bytes, agent: str) -> list[Decision]:
    """`agent` is for rows that name none. An error begins with the line that is wrong."""
    try:
        lines = list(io.StringIO(data.decode("utf-8-sig"), newline=""))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text; save it as CSV UTF-8") from None
    return gather(_entries(lines, agent))


def _entries(lines: Sequence[str], agent: str) -> Iterator[Entry]:
    line, separator = _find_header(lines)
    titles = line - 1
    rows = csv.reader(lines[titles:], delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    try:
        for cells in rows:
            if _is_header(cells):  # files that were joined end to end have several
                header = _checked_header(cells)
            elif any(cell.strip() for cell in cells):
                yield _entry(header, cells, agent)
            line = titles + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: not valid CSV ({error}); {_QUOTING}") from None
    except InputError as error:
        raise InputError(f"line {line}: {error}") from None


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """Its line, counted from 1, and its separator."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1):
        start = line[: csv.field_size_limit()]
        for separator in _SEPARATORS:
            if _is_header(next(csv.reader([start], delimiter=separator, skipinitialspace=True))):
                return number, separator
    raise InputError(
        f'line 1: no header with the columns "case" and "tool" in the first {_MOST_TITLE_LINES} '
        "lines; operators' decisions begin with case,tool,arguments"
    )


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.removeprefix("\ufeff").strip().strip('"').lower() for cell in cells]


def _is_header(cells: Sequence[str]) -> bool:
    return {"case", "tool"} <= set(_names(cells))


def _checked_header(cells: Sequence[str]) -> list[str]:
    names = _names(cells)
    for name in names:
        if name in _COLUMNS and names.count(name) > 1:
            raise InputError(f'there are two columns named "{name}"')
        # Passing over it would compare only tools, and overstate the agreement.
        if "arguments" not in names and _LIKE_ARGUMENTS.search(name):
            raise InputError(f'name the column "{name}" "arguments", or take it out')
    return names


def _entry(header: Sequence[str], cells: Sequence[str], agent: str) -> Entry:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise InputError(f"the row has {len(cells)} cells and the header {len(header)}; {_QUOTING}")
    row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
    if "tool" not in row:
        raise InputError(f'the row ends before its "tool" (found {cells[0][:60]!r})')
    if not row.get("case"):
        raise InputError('"case" is empty; every row needs its own')
    if row["case"].lower() in _PLACEHOLDERS:
        raise InputError(f'"{row["case"]}" is no case; every row needs its own')
    if _ROUNDED_ID.fullmatch(row["case"]):
        raise InputError(f"a spreadsheet rounded the case to {row['case']}; format it as text")
    if row["tool"].lower() in _PLACEHOLDERS:
        raise InputError(
            f'"{row["tool"]}" is no tool; leave the cell empty if the operator did nothing'
        )
    given = {name: row[name] for name in _COLUMNS if row.get(name)}
    return read_entry({"agent": agent, "tool": None, **given})
