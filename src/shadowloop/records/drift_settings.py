"""What an agent's recent traffic is compared with, and how large a change matters."""

from datetime import UTC, datetime
from typing import Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from shadowloop.records.config_table import Table, refuse_unknown_keys

Metric = Literal[
    "tools",
    "steps",
    "context",
    "latency",
    "cost",
    "errors",
    "finish_reasons",
    "input_length",
    "labels",
    "divergence",
]


class DriftSettings(Table):
    baseline_version: str | None = None
    baseline_since: datetime | None = None
    baseline_until: datetime | None = None
    trailing_days: float = Field(default=7.0, gt=0, le=90)
    window_hours: float = Field(default=24.0, ge=0.01, le=24 * 30)
    settle_after_s: float = Field(default=600.0, ge=0, le=7 * 86400)
    min_conversations: int = Field(default=30, ge=5, le=2000)

    min_change: float = Field(default=0.2, ge=0, le=1000)
    min_latency_change: float = Field(default=0.5, ge=0, le=1000)  # providers' speed wanders
    min_share_change: float = Field(default=0.02, ge=0, lt=1)
    days_per_false_alarm: float = Field(default=100.0, ge=1, le=1e9)
    ignore: tuple[str, ...] = ()

    @field_validator("baseline_since", "baseline_until")
    @classmethod
    def _in_utc(cls, moment: datetime | None) -> datetime | None:
        return moment.replace(tzinfo=UTC) if moment and not moment.tzinfo else moment

    @field_validator("ignore")
    @classmethod
    def _known_metrics(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        refuse_unknown_keys({each.partition(".")[0]: None for each in patterns}, get_args(Metric))
        return patterns

    @model_validator(mode="after")
    def _a_whole_range(self) -> Self:
        if self.baseline_since and not self.baseline_until:
            raise ValueError('"baseline_since" needs "baseline_until"')
        since, until = self.baseline_since, self.baseline_until
        if since and until and since >= until:
            raise ValueError('"baseline_since" must be before "baseline_until"')
        return self

    @property
    def is_pinned(self) -> bool:
        return self.baseline_version is not None or self.baseline_until is not None
