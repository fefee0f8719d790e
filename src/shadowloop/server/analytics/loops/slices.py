"""The loop figures of one slice of the traffic, with its reliability and projected cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shadowloop.records.errors import InputError, counted
from shadowloop.server.analytics.loops.figures import (
    Costs,
    DepthBand,
    LoopRate,
    Projection,
    Recovery,
    Reliability,
    Retries,
    Slice,
    SliceKind,
    WindowBand,
)
from shadowloop.server.analytics.queries import Row
from shadowloop.server.stats.intervals import clustered_interval, effective_size, poisson_interval

_HALF_CHI_SQUARE = 1.920729
"""Half the 95% quantile of chi-squared with one degree of freedom."""
_EPSILON = 1e-12
"""Keeps logarithms finite."""


DAY_S = 86_400
_MIN_SPAN_S = 20 * 3600
"""This is under a day, so that the last 24 hours of a quiet agent still count."""
_MIN_TASKS = 20


MAX_SLICES = 12
_LABEL = "label:"


# The lower edges of the bands.
DEPTH_EDGES = (0, 1, 2, 3, 4, 6, 11, 16, 21, 31, 51, 101)
SHARE_EDGES = (0.0, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9)
MAX_TOOLS = 50
_MAX_DEPTH = {lower: following - 1 for lower, following in pairwise(DEPTH_EDGES)}
_NEXT_SHARE = dict(pairwise(SHARE_EDGES))


class TaskLength(NamedTuple):
    """The tasks that took this many steps. One that `crashed` ended at the step that went wrong."""

    steps: int
    succeeded: int
    failed: int
    crashed: int


@dataclass(frozen=True)
class Slicing:
    """What to slice the traffic by: `version`, `model` or `label:NAME`."""

    by: str = "version"

    def __post_init__(self) -> None:
        if self.by not in ("version", "model") and not self.label:
            raise InputError(
                f'cannot slice by "{self.by}": write version, model or label:NAME, '
                "such as label:tenant"
            )

    @property
    def label(self) -> str | None:
        return self.by.removeprefix(_LABEL) if self.by.startswith(_LABEL) else None

    @property
    def noun(self) -> str:
        return self.label or self.by

    @property
    def label_pointer(self) -> str | None:
        """The label as a JSON pointer, in which dots and quotes have no special meaning."""
        return self.label and "/" + self.label.replace("~", "~0").replace("/", "~1")


@dataclass(frozen=True)
class SliceRows:
    """One slice's rows of `slices.sql`, `rates.sql`, `lengths.sql` and `retries.sql`."""

    totals: Row
    rates: list[Row] = field(default_factory=list)
    lengths: list[Row] = field(default_factory=list)
    retries: list[Row] = field(default_factory=list)


def build_slice(rows: SliceRows, failure_cost_usd: float | None, span_s: float | None) -> Slice:
    """Return one slice's figures.

    `span_s` is the agent's time span, or None if that is too short for a projection.
    """
    totals = rows.totals
    rates = {(row["measure"], row["tool"]): row for row in rows.rates if row["band"] is None}
    retries = {(row["kind"], row["tool"]): row for row in rows.retries}
    lengths = [TaskLength(*(row[name] for name in TaskLength._fields)) for row in rows.lengths]
    fitted = estimate_reliability(lengths, _task_weight(rates.get(("success", None))))

    def bands(measure: str) -> list[Row]:
        return [row for row in rows.rates if row["measure"] == measure]

    def recovery(tool: str | None) -> Recovery:
        recovered, retried = rates.get(("recovered", tool)), retries.get(("tool", tool))
        return Recovery(
            tool=tool,
            recovered=_rate(recovered),
            success_after_error=_rate(rates.get(("after_error", tool))),
            retries=_retries(retried),
            unchanged_retries=retried["unchanged"] if retried else 0,
            unrecovered_run_id=recovered["failed_run_id"] if recovered else None,
        )

    tools = [row for row in bands("recovered") if row["tool"] is not None]
    tools.sort(key=lambda row: -row["total"])
    kind = _kind(totals)
    return Slice(
        kind=kind,
        name=totals["name"] if kind == "named" else None,
        tasks=totals["tasks"],
        runs=totals["runs"],
        labelled=totals["labelled"],
        success=_rate(rates.get(("success", None))),
        reliability=fitted,
        by_steps=[_depth_band(row, lengths, fitted) for row in bands("steps")],
        by_turns=[_depth_band(row, (), None) for row in bands("turns")],
        by_window_share=[_window_band(row) for row in bands("window_share")],
        estimated_shares=totals["estimated_shares"],
        recovery=recovery(None),
        success_without_error=_rate(rates.get(("without_error", None))),
        by_tool=[recovery(row["tool"]) for row in tools[:MAX_TOOLS]],
        model_retries=_retries(retries.get(("model", None))),
        costs=_costs(totals, failure_cost_usd, span_s),
    )


def estimate_reliability(
    lengths: Sequence[TaskLength], task_weight: float = 1.0
) -> Reliability | None:
    """Return the maximum-likelihood reliability per step, with a likelihood-ratio interval.

    `task_weight` is what one task counts for. It is under 1 if a case's trials are correlated.
    """
    if not lengths:
        return None
    steps, succeeded, failed, crashed = np.array(lengths, dtype=float).T
    good_steps = steps @ succeeded + (steps - 1) @ crashed

    def log_likelihood(r: float) -> float:
        failures = failed @ np.log1p(-(r**steps)) + crashed.sum() * math.log1p(-r)
        return task_weight * float(good_steps * math.log(r) + failures)

    def is_rising(r: float) -> bool:
        """Return whether the slope in log r is positive. The likelihood is concave in log r."""
        failures = failed @ (steps * r**steps / (1 - r**steps)) + crashed.sum() * r / (1 - r)
        return bool(good_steps > failures)

    best = _bisect(is_rising, _EPSILON, 1 - _EPSILON)
    floor = log_likelihood(best) - _HALF_CHI_SQUARE

    def fit(chance: np.ndarray) -> float:
        chance = np.clip(chance, _EPSILON, 1 - _EPSILON)
        return float(succeeded @ np.log(chance) + (failed + crashed) @ np.log1p(-chance))

    tasks = int((succeeded + failed + crashed).sum())
    flat = np.full_like(steps, succeeded.sum() / tasks)
    return Reliability(
        per_step=round(best, 9),
        low=round(_bisect(lambda r: log_likelihood(r) < floor, _EPSILON, best), 9),
        high=round(_bisect(lambda r: log_likelihood(r) >= floor, best, 1 - _EPSILON), 9),
        tasks=tasks,
        beats_flat_rate=fit(best**steps) > fit(flat) + 1e-6,
    )


def implied_success(lengths: Sequence[TaskLength], per_step: float) -> float | None:
    """Return the share of these tasks that would succeed at this reliability."""
    counts = [
        (length.steps, length.succeeded + length.failed + length.crashed) for length in lengths
    ]
    tasks = sum(count for _, count in counts)
    return sum(count * per_step**steps for steps, count in counts) / tasks if tasks else None


def why_no_projection(span_s: float | None, timed_tasks: int) -> str | None:
    """Return why the traffic is too little to project its cost, or None if it is enough."""
    if span_s is None:
        return "these runs carry no times"
    if span_s < _MIN_SPAN_S:
        return (
            f"the runs span {length_of_time(span_s)}, and it takes "
            f"{length_of_time(_MIN_SPAN_S)} to see how traffic varies through a day"
        )
    if timed_tasks < _MIN_TASKS:
        return f"{counted(timed_tasks, 'task')} cannot show a pace; it takes {_MIN_TASKS}"
    return None


def project(total_usd: float, squares: float, span_s: float) -> Projection:
    """Project the cost of failures to a day and a year.

    `squares` is the sum of each failure's cost squared. The interval is for a Poisson count of as
    many equal failures as would have the same variance.
    """
    daily = total_usd * DAY_S / span_s
    low = high = None
    if squares:
        count = total_usd**2 / squares
        low, high = (daily * bound / count for bound in poisson_interval(count))
    return Projection(span_s, daily, low, high, daily * 365)


def length_of_time(seconds: float) -> str:
    """Return a length of time in words, such as "3 hours"."""
    if seconds >= 2 * DAY_S:
        return f"{round(seconds / DAY_S, 1):,g} days"
    for unit, size in (("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(int(seconds / size), unit)
    return counted(int(seconds), "second")


def _kind(totals: Row) -> SliceKind:
    if totals["slice_rank"] == 0:
        return "all"
    if totals["slice_rank"] > MAX_SLICES:
        return "others"
    return "unknown" if totals["name"] is None else "named"


def _rate(row: Row | None) -> LoopRate:
    if row is None:
        return LoopRate()
    hits, total = row["hits"], row["total"]
    low, high = clustered_interval(hits, total, row["cases"], row["products"])
    return LoopRate(hits, total, hits / total, low, high)


def _task_weight(success: Row | None) -> float:
    """Return the effective sample size divided by the number of tasks."""
    if success is None:
        return 1.0
    total: int = success["total"]
    rate = success["hits"] / total
    return effective_size(rate, total, success["cases"], success["products"]) / total


def _depth_band(row: Row, lengths: Sequence[TaskLength], fitted: Reliability | None) -> DepthBand:
    if row["band"] is None:
        return DepthBand(None, None, _rate(row), None, row["failed_run_id"])
    lower = int(row["band"])
    within = [
        length for length in lengths if lower <= length.steps <= _MAX_DEPTH.get(lower, math.inf)
    ]
    implied = implied_success(within, fitted.per_step) if fitted else None
    return DepthBand(lower, _MAX_DEPTH.get(lower), _rate(row), implied, row["failed_run_id"])


def _window_band(row: Row) -> WindowBand:
    failures = row["total"] - row["hits"]
    low, high = clustered_interval(row["hits"], row["total"], row["cases"], row["products"])
    failure = LoopRate(failures, row["total"], failures / row["total"], 1 - high, 1 - low)
    return WindowBand(row["band"], _NEXT_SHARE.get(row["band"]), failure, row["failed_run_id"])


def _retries(row: Row | None) -> Retries:
    if row is None:
        return Retries()
    return Retries(row["retries"], row["timed"], row["time_s"], row["priced"], row["cost_usd"])


def _costs(totals: Row, failure_cost_usd: float | None, span_s: float | None) -> Costs:
    failures = totals["failures"]
    spend = totals["failure_spend_usd"] if failures else 0.0 if totals["judged"] else None
    stated = failures * failure_cost_usd if failures and failure_cost_usd is not None else None
    known = [part for part in (spend, stated) if part is not None]
    projection = None
    if known and span_s and totals["timed"]:
        projection = project(totals["timed_usd"], totals["timed_squares"], span_s)
    return Costs(
        priced_tasks=totals["priced"],
        spend_usd=totals["cost_usd"],
        per_success_usd=totals["cost_per_success_usd"],
        failures=failures,
        priced_failures=totals["priced_failures"],
        failure_spend_usd=spend,
        failures_usd=sum(known) if known else None,
        projection=projection,
    )


def _bisect(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the end of the stretch from `low` in which `holds` is true."""
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
