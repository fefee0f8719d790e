"""How a replay's scores are weighed, and what they are held to."""

import re
from typing import Annotated, Literal

from pydantic import Field, field_validator

from shadowloop.records.config_table import Table, refuse_unknown_keys

_Weight = Annotated[float, Field(ge=0, le=1e6, strict=True)]
_Number = Annotated[float, Field(strict=True)]
_PASS_K = re.compile(r"pass\^[1-9][0-9]{0,5}")


class Weights(Table):
    """Of each score in the total."""

    accuracy: _Weight = 1
    consistency: _Weight = 1
    robustness: _Weight = 1
    tolerance: _Weight = 1
    graceful_degradation: _Weight = 1
    recovery: _Weight = 3
    long_sessions: _Weight = 1
    load: _Weight = 1


# Shares, of which more is better, and amounts, of which less is.
SHARES = ("total", *Weights.model_fields, "typos", "paraphrase", "persona", "isolation")
AMOUNTS = ("cost_usd", "latency_s", "p95_latency_s", "slowdown")


class Threshold(Table):
    """The least for a share, and the most for an amount. `bound` is the interval's worse end."""

    limit: _Number = Field(ge=0)
    on: Literal["estimate", "bound"] = "estimate"


class Benchmark(Table):
    """A public benchmark's `scores` by candidate. One below `minimum` is not replayed."""

    scores: dict[str, _Number]
    minimum: _Number | None = None


class ScoreSettings(Table):
    weights: Weights = Weights()
    thresholds: dict[str, Threshold] = {}
    benchmarks: dict[str, Benchmark] = {}

    @field_validator("weights")
    @classmethod
    def _something_counts(cls, weights: Weights) -> Weights:
        if not any(weights.model_dump().values()):
            raise ValueError("at least one weight must be above 0")
        return weights

    @field_validator("thresholds", mode="before")
    @classmethod
    def _a_number_is_a_limit(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        named = {name: None for name in table if not _PASS_K.fullmatch(name)}
        refuse_unknown_keys(named, (*SHARES, *AMOUNTS, "pass^1", "pass^4", "pass^8"))
        return {
            name: each if isinstance(each, dict | Threshold) else {"limit": each}
            for name, each in table.items()
        }

    @field_validator("thresholds")
    @classmethod
    def _shares_are_fractions(cls, thresholds: dict[str, Threshold]) -> dict[str, Threshold]:
        for name, threshold in thresholds.items():
            if name not in AMOUNTS and threshold.limit > 1:
                raise ValueError(f'"{name}" is a fraction from 0 to 1, so write 0.8 for 80%')
        return thresholds
