"""Reading feedback from a request, a span or a CSV file."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Self

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shadowloop.records import attributes
from shadowloop.records.errors import InputError
from shadowloop.records.settings import read_switch
from shadowloop.server.facts.feedback import Feedback, Level
from shadowloop.server.ingest import entries
from shadowloop.server.ingest.entries import EMPTY_CELLS, TOTAL, Header

_LEVELS: dict[str, Level] = {"conversation": "conversation", "case": "case", "run_id": "run"}
_SPAN_KEYS = {
    attributes.AGENT_NAME: "agent",
    attributes.CONVERSATION: "conversation",
    attributes.CASE: "case",
    attributes.FEEDBACK_RUN: "run_id",
    attributes.SUCCESS: "success",
    attributes.FEEDBACK_COMMENT: "comment",
}
# The views' names for the columns, which a file that was made from a query has.
_VIEW_COLUMNS = {"conversation_id": "conversation", "case_id": "case"}
_WHOLE_NUMBER = re.compile(r"(\d+)[.,]0+")

_Name = Annotated[str, Field(min_length=1, max_length=2_000)]


class FeedbackEntry(BaseModel):
    """The outcome of a run, a conversation or a case. Name exactly one of the three."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    agent: _Name
    conversation: _Name | None = None
    case: _Name | None = None
    run_id: _Name | None = None
    success: bool
    comment: Annotated[str, Field(max_length=50_000)] | None = None

    @field_validator("success", mode="before")
    @classmethod
    def _as_switch(cls, given: object) -> object:
        switch = read_switch(given)
        return given if switch is None else switch

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        named = [f'"{name}"' for name in _LEVELS if getattr(self, name)]
        if len(named) != 1:
            found = " and ".join(named) or "none"
            raise ValueError(f'give one of "conversation", "case" and "run_id"; it has {found}')
        return self

    def given_at(self, given_ns: int) -> Feedback:
        name = next(name for name in _LEVELS if getattr(self, name))
        level, target_id = _LEVELS[name], getattr(self, name)
        return Feedback(self.agent, level, target_id, self.success, self.comment or None, given_ns)


def read_request(body: bytes) -> list[Feedback]:
    """Return the feedback in a request, whose body is one entry in JSON or a list of them."""
    return _in_order(entries.request_entries(body, FeedbackEntry))


def read_span(span: Span) -> Feedback:
    """Return the feedback in a span that `sl.feedback` sent."""
    entry = entries.span_entry(span, _SPAN_KEYS, FeedbackEntry)
    return entry.given_at(span.start_time_unix_nano or time.time_ns())


def is_header(cells: Sequence[str]) -> bool:
    """Return whether these cells are the header of a table of feedback."""
    names = set(map(_column_name, cells))
    return "success" in names and not names.isdisjoint(_LEVELS)


def read_table(lines: Sequence[str], header: Header, agent: str) -> list[Feedback]:
    """Return the feedback in a CSV file. `agent` is for rows that name none.

    An error begins with the line that is wrong.
    """
    return _in_order(_table_entries(lines, header, agent))


def _in_order(given: Iterable[FeedbackEntry]) -> list[Feedback]:
    """Return the entries as feedback that is given now, each later than the one before it."""
    return [entry.given_at(at_ns) for at_ns, entry in enumerate(given, start=time.time_ns())]


def _table_entries(lines: Sequence[str], header: Header, agent: str) -> Iterator[FeedbackEntry]:
    rows = dict(_judged_rows(lines, header))
    for name in _LEVELS:
        # pandas writes 17 as 17.0 in a column that has gaps.
        filled = [row for row in rows.values() if name in row]
        if all(re.fullmatch(r"\d+\.0", row[name]) for row in filled):
            for row in filled:
                row[name] = row[name].removesuffix(".0")
    for line, row in rows.items():
        with entries.at_line(line):
            entry = _table_entry({"agent": agent, **row})
        yield entry


def _judged_rows(lines: Sequence[str], header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line and the cells of each row that has an outcome and is not a total."""
    for line, names, cells in entries.table_rows(lines, header, is_header, _column_names):
        row = {
            name: cell
            for name, cell in zip(names, cells, strict=False)
            if name in FeedbackEntry.model_fields and cell.lower() not in EMPTY_CELLS
        }
        if "success" in row and not TOTAL.fullmatch(next(filter(None, cells))):
            yield line, row


def _table_entry(row: dict[str, str]) -> FeedbackEntry:
    cell = row["success"]
    success = read_switch(number[1] if (number := _WHOLE_NUMBER.fullmatch(cell)) else cell)
    if success is None:
        raise InputError(
            f'"success" must be true or false, yes or no, 1 or 0 (found {cell[:60]!r})'
        )
    for name in _LEVELS:
        entries.check_not_rounded(name, row.get(name, ""))
    return entries.read_entry({**row, "success": success}, FeedbackEntry)


def _column_names(cells: Sequence[str]) -> list[str]:
    names = list(map(_column_name, cells))
    for name in FeedbackEntry.model_fields:
        if names.count(name) > 1:
            raise InputError(f'there are two columns named "{name}"')
    return names


def _column_name(cell: str) -> str:
    name = "_".join(re.findall(r"[^\W_]+", cell.lower()))
    return _VIEW_COLUMNS.get(name, name)
