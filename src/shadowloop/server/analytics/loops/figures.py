"""The types of an agent's loop figures, which are also its JSON. None is an unknown value."""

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
    implied: float | None
    """The success rate that the reliability per step predicts for these tasks."""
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
    """The chance that one step goes right, if all steps are alike and every one must succeed."""

    per_step: float
    low: float
    high: float
    tasks: int
    beats_flat_rate: bool
    """Whether it explains the outcomes better than one rate for all lengths."""


@dataclass(frozen=True)
class Retries:
    """What retries took. `time_s` covers the `timed` ones, and `cost_usd` the `priced` ones."""

    retries: int = 0
    timed: int = 0
    time_s: float | None = 0.0
    priced: int = 0
    cost_usd: float | None = 0.0


@dataclass(frozen=True)
class Recovery:
    """What happened after the errors of one tool, or of any tool if `tool` is None."""

    tool: str | None
    recovered: LoopRate
    success_after_error: LoopRate
    retries: Retries
    unchanged_retries: int
    unrecovered_run_id: str | None


@dataclass(frozen=True)
class Projection:
    """The cost of failures, projected from the `span_s` seconds that were observed."""

    span_s: float
    daily_usd: float
    daily_low_usd: float | None
    daily_high_usd: float | None
    yearly_usd: float


@dataclass(frozen=True)
class Costs:
    """What a slice's successes and failures cost."""

    priced_tasks: int
    spend_usd: float | None
    per_success_usd: float | None
    failures: int
    priced_failures: int
    failure_spend_usd: float | None
    failures_usd: float | None
    """The model spend on failures, plus `failure_cost_usd` for each."""
    projection: Projection | None


@dataclass(frozen=True)
class Slice:
    """The figures of one slice of the traffic, such as one version.

    Only a slice of kind `named` has a `name`. The kind `others` gathers the slices past the limit.
    """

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
    """The figures of one agent's live tasks, overall and in slices.

    A task is the runs that one success label covers.
    """

    agent: str
    by: str
    labels: list[str]
    basis: Basis
    failure_cost_usd: float | None
    why_no_projection: str | None
    notes: list[str]
    overall: Slice
    slices: list[Slice]
