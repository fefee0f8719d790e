"""The limits that a candidate must keep to be promoted. None is a limit that is switched off."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shadowloop.records.config_table import Table

Evidence = Literal["writes", "calls", "replies"]


def _false_switches_off(value: object) -> object:
    if value is True:
        raise ValueError("give a number, or false to switch this limit off")
    return None if value is False else value


_OFF = BeforeValidator(_false_switches_off)
_Share = Annotated[Annotated[float, Field(gt=0, lt=1)] | None, _OFF]
_Ratio = Annotated[Annotated[float, Field(gt=0, le=1000)] | None, _OFF]


class GateLimits(Table):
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
