"""A run, and what was found in it, as every page and the API give them."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Literal

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.records.runs import Mode, Source, Status

FindingKind = Literal["trip", "assertion", "warning", "side_effect"]

_LONGEST_EVIDENCE = 600
_MOST_EVIDENCE = 12


@dataclass(frozen=True)
class RunSummary:
    """`seen_at` is the start, or where that is unknown, when the run was received."""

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
    def of(cls, row: Row) -> "RunSummary":
        values = {field.name: row[field.name] for field in fields(cls)}
        return cls(**{**values, "labels": orjson.loads(row["labels"])})


@dataclass(frozen=True)
class Found:
    """A finding. One that names a `judge_model` is model-labelled. `evidence` may be cut."""

    step: int | None
    rule: str
    kind: FindingKind
    detail: str
    evidence: dict[str, str]
    judge_model: str | None

    @classmethod
    def of(cls, row: Row) -> "Found":
        given = list(orjson.loads(row["evidence"] or "{}").items())[:_MOST_EVIDENCE]
        evidence = {name: _as_text(value) for name, value in given if value not in (None, [])}
        return cls(
            row["step"], row["rule"], row["kind"], row["detail"], evidence, row["judge_model"]
        )


@dataclass(frozen=True)
class RuleCount:
    rule: str
    kind: FindingKind
    runs: int
    model_labelled: bool


def _as_text(value: object) -> str:
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return text if len(text) <= _LONGEST_EVIDENCE else text[:_LONGEST_EVIDENCE] + "…"
