"""The search for runs, and the summaries of runs and findings that it returns."""

from collections import defaultdict
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field

from shadowloop.records.errors import InputError
from shadowloop.records.runs import Mode, Source, Status
from shadowloop.server.analytics.links import parse_since
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.pipeline.warehouse import Warehouse

FindingKind = Literal["trip", "assertion", "warning", "side_effect"]

_MAX_EVIDENCE_LENGTH = 600
_MAX_EVIDENCE_FIELDS = 12


_SQL = Queries("shadowloop.server.analytics.browsing")
Sort = Literal["newest", "oldest", "duration", "steps", "cost", "context"]

_TABLES = ("runs", "findings", "steps", "tool_calls")
_MAX_NUMBER = 10**9


@dataclass(frozen=True)
class RunRow:
    """The summary of one run. `seen_at` is its start, or else when it was received."""

    run_id: str
    trace_id: str
    agent: str
    version: str
    source: Source
    mode: Mode | None
    case_id: str
    trial: int | None
    conversation_id: str | None
    parent_run_id: str | None
    mirrored_run_id: str | None
    definition: str | None
    started_at: datetime | None
    seen_at: datetime
    duration_s: float | None
    complete: bool
    status: Status | None
    success: bool | None
    steps: int
    tool_calls: int
    input_tokens: int | None
    output_tokens: int | None
    peak_context_tokens: int | None
    cost_usd: float | None
    labels: dict[str, str]

    @classmethod
    def of(cls, row: Row) -> "RunRow":
        values = {field.name: row[field.name] for field in fields(cls)}
        return cls(**{**values, "labels": orjson.loads(row["labels"])})


@dataclass(frozen=True)
class FindingRow:
    """One finding. It is model-labelled if it has a `judge_model`, and `evidence` may be cut."""

    step: int | None
    rule: str
    kind: FindingKind
    detail: str
    evidence: dict[str, str]
    judge_model: str | None

    @classmethod
    def of(cls, row: Row) -> "FindingRow":
        given = list(orjson.loads(row["evidence"] or "{}").items())[:_MAX_EVIDENCE_FIELDS]
        evidence = {name: _as_text(value) for name, value in given if value not in (None, [])}
        return cls(
            row["step"], row["rule"], row["kind"], row["detail"], evidence, row["judge_model"]
        )


@dataclass(frozen=True)
class RuleCount:
    """How many runs have a finding of one rule."""

    rule: str
    kind: FindingKind
    runs: int
    model_labelled: bool


class RunSearch(BaseModel):
    """The filters, order and page of a search. A run must pass every filter that is given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    agent: str | None = None
    version: str | None = None
    source: Source | None = None
    mode: Mode | None = Field(None, description="Of a shadow")
    status: Literal[Status, "incomplete"] | None = None
    success: bool | None = None
    flagged: FindingKind | None = Field(None, description="It has a finding of this kind")
    rule: str | None = Field(None, description="It has a finding of this rule")
    tool: str | None = Field(None, description="It called this tool")
    model: str | None = Field(None, description="A step used this model")
    case: str | None = None
    conversation: str | None = None
    label: list[str] = Field([], description="name=value; may be repeated", max_length=20)
    since: str | None = Field(None, description="A length of time such as 24h, or an ISO time")
    until: str | None = Field(None, description="As since; the moment itself is left out")
    min_steps: int | None = Field(None, ge=0, le=_MAX_NUMBER)
    max_steps: int | None = Field(None, ge=0, le=_MAX_NUMBER)
    min_duration_s: float | None = Field(None, ge=0, le=_MAX_NUMBER)
    sort: Sort = Field("newest", description="A figure sorts from the largest, unknown last")
    page: int = Field(1, ge=1, le=_MAX_NUMBER)
    limit: int = Field(50, ge=1, le=500, description="Runs on a page")


@dataclass(frozen=True)
class ListedRun:
    """A run in a list, with the first finding of each rule but without its evidence."""

    run: RunRow
    findings: list[FindingRow]


@dataclass(frozen=True)
class RunList:
    """One page of runs.

    `total` and `rules` cover all the runs that match. `agents` are the busiest in the store.
    """

    total: int
    runs: list[ListedRun]
    next_page: int | None
    rules: list[RuleCount]
    agents: list[str]


def find_runs(warehouse: Warehouse, search: RunSearch, now: datetime) -> RunList:
    """Return one page of the runs that match. Raises `InputError` for a bad time or label."""
    filters = {
        **search.model_dump(exclude={"label", "page", "limit"}),
        "labels": _labels_json(search.label),
        "since": _parse_time("since", search.since, now),
        "until": _parse_time("until", search.until, now),
    }
    offset = (search.page - 1) * search.limit

    def read(connection: Connection) -> RunList:
        _SQL.execute(connection, "views")
        _SQL.execute(connection, "matching", **filters)
        total = _SQL.rows(connection, "matching_count")[0]["total"]
        page = _SQL.rows(connection, "matching_page", limit=search.limit, offset=offset)
        findings = defaultdict(list)
        for row in _SQL.rows(connection, "first_findings", run_ids=[run["run_id"] for run in page]):
            findings[row["run_id"]].append(FindingRow.of(row))
        return RunList(
            total=total,
            runs=[ListedRun(RunRow.of(row), findings[row["run_id"]]) for row in page],
            next_page=search.page + 1 if offset + search.limit < total else None,
            rules=[RuleCount(**row) for row in _SQL.rows(connection, "matching_rules")],
            agents=[row["agent"] for row in _SQL.rows(connection, "agent_names")],
        )

    return with_tables(warehouse, _TABLES, read, BROWSING)


def _parse_time(name: str, text: str | None, now: datetime) -> datetime | None:
    try:
        return parse_since(text, now).astimezone(UTC) if text else None
    except (InputError, OverflowError):
        raise InputError(
            f'"{name}": cannot read "{text}": write 90m, 24h, 7d or a time like 2026-01-31T09:30'
        ) from None


def _labels_json(pairs: list[str]) -> str | None:
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f'"label": write name=value, not "{pair}"')
        if labels.setdefault(name, value) != value:
            raise InputError(f'"label": "{name}" is given twice, and a run has one value for it')
    return orjson.dumps(labels).decode() if labels else None


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return text if len(text) <= _MAX_EVIDENCE_LENGTH else text[:_MAX_EVIDENCE_LENGTH] + "…"
