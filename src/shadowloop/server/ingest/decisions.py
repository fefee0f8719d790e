"""Reading operators' decisions from a request, a span or a CSV file."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, NamedTuple

import orjson
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shadowloop.records import attributes
from shadowloop.records.attributes import CORRECTION, TIMES
from shadowloop.records.errors import InputError, TooLarge
from shadowloop.records.runs import OperatorAction
from shadowloop.server.comparison.operators import column_name, numbers_in, with_decimal_point
from shadowloop.server.config.store import MAX_DECIDED_BYTES, MIB
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.ingest.entries import (
    EMPTY_CELLS,
    TOTAL,
    Header,
    at_line,
    check_not_rounded,
    read_entry,
    request_entries,
    span_entry,
    table_rows,
)
from shadowloop.server.ingest.limits import load_json

_MAX_TIMES = 100
_SPAN_KEYS = {
    attributes.AGENT_NAME: "agent",
    attributes.CASE: "case",
    attributes.TOOL_NAME: "tool",
    attributes.TOOL_ARGUMENTS: "arguments",
    CORRECTION: "correction",
    TIMES: "times",
}

_COLUMNS = ("case", "tool", "arguments", "agent", "correction")
_LIKE_ARGUMENTS = re.compile(r"(?<![a-z])(arg(ument)?|param(eter)?)s?(?![a-z])")
# Each may mean that nothing was done, or that nobody knows what was.
_PLACEHOLDERS = EMPTY_CELLS - {""} | {"na", "none"}
_NO_NUMBER = (None, None)
_SUMMARY_WORD = re.compile(
    r"(?<![\w-])(?:(?:sub)?totals?|sum|count|average)(?![\w-])", re.IGNORECASE
)


class ActionEntry(BaseModel):
    """One action of an operator. `tool` has no default, so that doing nothing is never assumed."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True
    )

    agent: Annotated[str, Field(min_length=1)]
    case: Annotated[str, Field(min_length=1)]
    tool: str | None
    arguments: str | None = None
    correction: Annotated[int, Field(ge=0, lt=2**63)] = 0
    times: Annotated[int, Field(ge=1, le=_MAX_TIMES)] = 1

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_json_object(cls, given: object) -> str | None:
        if given is None or given == "":
            return None
        try:
            value = load_json(given.encode()) if isinstance(given, str) else given
            written = orjson.dumps(value).decode()
        except orjson.JSONDecodeError as error:
            raise ValueError(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
        except orjson.JSONEncodeError:
            raise ValueError("the values are nested more than 250 deep") from None
        if not isinstance(value, dict):
            raise ValueError('write a JSON object, as in {"amount": 5}')
        # Text is kept as it came, since parsing rounds a very long number.
        return given if isinstance(given, str) else written

    @model_validator(mode="after")
    def _check_call(self) -> "ActionEntry":
        if not self.tool and self.arguments not in (None, "{}"):
            raise ValueError('there are arguments, but "tool" is empty')
        if self.size > MIB:
            raise ValueError('the tool and its arguments, "times" over, take more than 1 MiB')
        return self

    @property
    def size(self) -> int:
        """The number of characters that the action takes, with its repeats."""
        return self.times * (len(self.tool or "") + len(self.arguments or ""))

    @property
    def actions(self) -> list[OperatorAction]:
        return [OperatorAction(self.tool, self.arguments)] * self.times if self.tool else []


def group_by_case(entries: Iterable[ActionEntry]) -> list[OperatorDecision]:
    """Return one decision for each case. Entries that came together all count, equal or not."""
    cases: dict[tuple[str, str, int], list[OperatorAction]] = defaultdict(list)
    for entry in entries:
        cases[entry.agent, entry.case, entry.correction] += entry.actions
    return [
        OperatorDecision(agent, case, tuple(actions), correction)
        for (agent, case, correction), actions in cases.items()
    ]


def read_request(body: bytes) -> list[OperatorDecision]:
    """Return the decisions in a request, whose body is one entry in JSON or a list of them."""
    entries = request_entries(body, ActionEntry)
    check_decided(sum(entry.size for entry in entries))
    return group_by_case(entries)


def check_decided(size: int) -> None:
    """Raise `TooLarge` if a request's actions take too many bytes.

    With `times`, a request's actions can be a hundred times its own size.
    """
    if size > MAX_DECIDED_BYTES:
        raise TooLarge(f"the request's actions take over {MAX_DECIDED_BYTES // MIB} MiB")


def read_span(span: Span) -> OperatorDecision:
    """Return the decision in a span that `sl.decision` sent."""
    return group_by_case([span_entry(span, _SPAN_KEYS, ActionEntry)])[0]


class _Row(NamedTuple):
    line: int
    known: dict[str, str]
    """The cells under the columns that shadowloop knows."""
    extra: dict[str, str]
    """The other cells that are not empty, by the names of their columns."""


class _TableEntry(ActionEntry):
    """An action from a table, whose arguments may be in columns of their own."""

    columns: str | None = None

    @property
    def actions(self) -> list[OperatorAction]:
        return [replace(action, columns=self.columns) for action in super().actions]


def read_table(lines: Sequence[str], header: Header, agent: str) -> list[OperatorDecision]:
    """Return the decisions in a CSV file. `agent` is for rows that name none.

    An error begins with the line that is wrong.
    """
    rows = list(_without_totals(list(_rows(lines, header))))
    _resolve_decimal_marks(rows, header.separator)
    return group_by_case(_entry(row, agent) for row in rows)


def is_header(cells: Sequence[str]) -> bool:
    """Return whether these cells are the header of a table of decisions."""
    return {"case", "tool"} <= {cell.strip('\ufeff" \r\n').lower() for cell in cells}


def _rows(lines: Sequence[str], header: Header) -> Iterator[_Row]:
    for line, names, cells in table_rows(lines, header, is_header, _checked_header):
        named = list(zip(names, cells, strict=False))
        known = {name: cell for name, cell in named if name in _COLUMNS}
        extra = {
            name: cell
            for name, cell in named
            if name and name not in _COLUMNS and cell.lower() not in EMPTY_CELLS
        }
        if "arguments" in names:
            known.setdefault("arguments", "")
        yield _Row(line, known, extra)


def _checked_header(cells: Sequence[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    are_arguments = "arguments" not in names
    for name in filter(None, names):
        if (name in _COLUMNS or are_arguments) and names.count(name) > 1:
            raise InputError(f'there are two columns named "{name}"')
        # It would match no argument, so only tools would be compared.
        if are_arguments and _LIKE_ARGUMENTS.search(name):
            raise InputError(f'name the column "{name}" "arguments", or take it out')
    return names


def _without_totals(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Leave out the rows that sum up others."""
    for row in rows:
        case, tool = row.known.get("case", ""), row.known.get("tool")
        cells = [cell for cell in (case, tool, *row.extra.values()) if cell]
        words = [cell for cell in cells if not cell[0].isdigit() and numbers_in(cell) == _NO_NUMBER]
        # A row such as `Total,,,2020` or `ticket-17 Total,2`, unlike `total-recall,,`.
        has_figures = tool not in words and len(words) <= 1 and (cells != [case] or tool is None)
        is_total = TOTAL.fullmatch(case or tool or "") or (
            has_figures
            and (
                any(map(_SUMMARY_WORD.search, [case] if case else words))
                or (
                    row is rows[-1]
                    and not re.search(r"\d", case)
                    and _is_column_sum(row, rows[:-1])
                )
            )
        )
        if not is_total:
            yield row


def _is_column_sum(row: _Row, above: Sequence[_Row]) -> bool:
    """Return whether a cell is the sum of its column, which shows a total in any language."""
    for name, cell in row.extra.items():
        column = [numbers_in(other.extra.get(name, "")) for other in above]
        for mark, total in enumerate(numbers_in(cell)):
            amounts = [amount for numbers in column if (amount := numbers[mark])]
            if len(amounts) > 1 and sum(amounts) == total:
                return True
    return False


def _resolve_decimal_marks(rows: Sequence[_Row], separator: str) -> None:
    """Rewrite numbers such as `1.200` to have a decimal point, going by the rest of their column.

    Where the column does not show its mark, a file that is separated by semicolons is refused,
    since spreadsheets save that where the mark is a comma.
    """
    marks: dict[str, set[str]] = defaultdict(set)
    ambiguous = []
    for row in rows:
        for name, cell in row.extra.items() if "arguments" not in row.known else ():
            with_point, with_comma = numbers_in(cell)
            if (with_point is None) != (with_comma is None):
                marks[name].add("," if with_point is None else ".")
            elif with_point != with_comma:
                ambiguous.append((row, name, cell))
    for row, name, cell in ambiguous:
        if marks[name] == {","}:
            row.extra[name] = with_decimal_point(cell)
        elif marks[name] != {"."} and (marks[name] or separator == ";"):
            with_point, with_comma = numbers_in(cell)
            raise InputError(
                f'line {row.line}: "{cell}" under "{name}" may be {with_point} or {with_comma}; '
                "save the column with two decimals, or with no thousands separator"
            )


def _entry(row: _Row, agent: str) -> ActionEntry:
    known = row.known
    extra = row.extra if known.get("tool") and "arguments" not in known else {}
    with at_line(row.line):
        if "tool" not in known:
            found = next(filter(None, (*known.values(), *row.extra.values())), "")
            raise InputError(f'the row ends before its "tool" (found {found[:60]!r})')
        if not known.get("case"):
            raise InputError('"case" is empty; every row needs its own')
        if known["case"].lower() in _PLACEHOLDERS:
            raise InputError(f'"{known["case"]}" is no case; every row needs its own')
        for name, cell in {"case": known["case"], **extra}.items():
            check_not_rounded(name, cell)
        if known["tool"].lower() in _PLACEHOLDERS or known["tool"].isdigit():
            raise InputError(
                f'"{known["tool"]}" is no tool; leave the cell empty if the operator did nothing'
            )
        given = {name: cell for name, cell in known.items() if cell}
        if extra:
            values = {name: _plain_value(cell) for name, cell in extra.items()}
            given["columns"] = json.dumps(values, ensure_ascii=False)
        return read_entry({"agent": agent, "tool": None, **given}, _TableEntry)


def _plain_value(cell: str) -> str | int | float:
    """Return a cell as a number if that loses nothing of its text."""
    with suppress(ValueError):
        number = json.loads(cell) if re.fullmatch(r"-?[\d.]{1,15}", cell) else cell
        if str(number) == cell:
            return number
    return cell
