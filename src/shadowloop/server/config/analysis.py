"""The settings of the gate and of drift."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from shadowloop.records.tables import ConfigTable, refuse_unknown_keys

Evidence = Literal["writes", "calls", "replies"]


def _false_switches_off(value: object) -> object:
    if value is True:
        raise ValueError("give a number, or false to switch this limit off")
    return None if value is False else value


_OFF = BeforeValidator(_false_switches_off)
_Share = Annotated[Annotated[float, Field(gt=0, lt=1)] | None, _OFF]
_Ratio = Annotated[Annotated[float, Field(gt=0, le=1000)] | None, _OFF]


class GateLimits(ConfigTable):
    evidence: Evidence | None = None
    promote_below: _Share = 0.05
    reject_above: _Share = 0.20
    alpha: float = Field(default=0.05, gt=0, lt=0.5)

    max_success_loss: _Share = 0.05
    new_write_tools: tuple[str, ...] = ()

    max_handoff_change: _Share = 0.05
    max_added_failures: _Share = 0.02
    max_added_trips: _Share = 0.02
    max_added_assertion_failures: _Share = 0.05
    max_cost_ratio: _Ratio = 2.0
    max_latency_ratio: _Ratio = 2.0

    max_blocked_runs: Annotated[Annotated[int, Field(ge=0)] | None, _OFF] = 0
    min_coverage: _Share = 0.8
    max_failed_controls: _Share = 0.2
    max_noise_floor: _Share = 0.8  # above it, no candidate could be 0.20 worse than the control
    stale_after_s: Annotated[Annotated[float, Field(gt=0)] | None, _OFF] = 24 * 3600.0

    settle_after_s: float = Field(default=1800.0, ge=0)
    longest_wait_s: float = Field(default=4 * 3600.0, gt=0)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.promote_below and self.reject_above and self.promote_below > self.reject_above:
            raise ValueError(
                f'"promote_below" ({self.promote_below:g}) is above '
                f'"reject_above" ({self.reject_above:g}); set both'
            )
        if self.settle_after_s > self.longest_wait_s:
            raise ValueError(
                f'"settle_after_s" ({self.settle_after_s:g}) is above '
                f'"longest_wait_s" ({self.longest_wait_s:g}); raise that too'
            )
        return self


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


class DriftSettings(ConfigTable):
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
