"""The figures of an agent's loop, as docs/loops.md defines them. None is an unknown value."""

from dataclasses import dataclass
from typing import Literal

Basis = Literal["labels", "endings"]
SliceKind = Literal["all", "named", "unknown", "others"]


@dataclass(frozen=True)
class LoopRate:
    """`hits` of `total`, with a 95% interval that allows for repeats of a case."""

    hits: int = 0
    total: int = 0
    rate: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class DepthBand:
    """The tasks of `least` to `most` steps or turns. Without `least`, the depth is unknown."""

    least: int | None
    most: int | None
    success: LoopRate
    implied: float | None  # the success that the per-step reliability gives these tasks
    failed_run_id: str | None


@dataclass(frozen=True)
class WindowBand:
    """The tasks whose fullest context took from `least` up to `below` of the window."""

    least: float | None
    below: float | None
    failure: LoopRate
    failed_run_id: str | None


@dataclass(frozen=True)
class Reliability:
    """The chance that a step goes right, if every step must and all are alike."""

    per_step: float
    low: float
    high: float
    tasks: int
    beats_flat_rate: bool  # whether it explains the outcomes better than one rate for all lengths


@dataclass(frozen=True)
class Retries:
    """Time is of the `timed` retries, and cost of the `priced` ones."""

    retries: int = 0
    timed: int = 0
    time_s: float | None = 0.0
    priced: int = 0
    cost_usd: float | None = 0.0


@dataclass(frozen=True)
class Recovery:
    """After the errors of one tool, or without `tool` of any."""

    tool: str | None
    recovered: LoopRate
    success_after_error: LoopRate
    retries: Retries
    unchanged_retries: int
    unrecovered_run_id: str | None


@dataclass(frozen=True)
class Projection:
    """Failures' cost at the pace of the `span_s` seconds observed."""

    span_s: float
    daily_usd: float
    daily_low_usd: float | None
    daily_high_usd: float | None
    yearly_usd: float


@dataclass(frozen=True)
class Costs:
    """`failures_usd` is the model spend on failures plus `failure_cost_usd` for each."""

    priced_tasks: int
    spend_usd: float | None
    per_success_usd: float | None
    failures: int
    priced_failures: int
    failure_spend_usd: float | None
    failures_usd: float | None
    projection: Projection | None


@dataclass(frozen=True)
class Slice:
    """Only a `named` slice has a `name`. `others` holds those past the limit."""

    kind: SliceKind
    name: str | None
    tasks: int
    runs: int
    labelled: int
    success: LoopRate
    reliability: Reliability | None
    by_steps: list[DepthBand]
    by_turns: list[DepthBand]
    by_window_share: list[WindowBand]
    estimated_shares: int
    recovery: Recovery
    success_without_error: LoopRate
    by_tool: list[Recovery]
    model_retries: Retries
    costs: Costs


@dataclass(frozen=True)
class Loops:
    """One agent's live tasks, whole and in slices. A task is the runs that one label speaks for."""

    agent: str
    by: str
    labels: list[str]
    basis: Basis
    failure_cost_usd: float | None
    why_no_projection: str | None
    notes: list[str]
    overall: Slice
    slices: list[Slice]
