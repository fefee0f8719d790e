"""The limits that a candidate must keep to be promoted."""

from pydantic import Field

from shadowloop.records.config_table import Table


class GateLimits(Table):
    promote_below: float = Field(default=0.05, gt=0, lt=1)
    reject_above: float = Field(default=0.20, gt=0, lt=1)
    alpha: float = Field(default=0.05, gt=0, lt=0.5)
