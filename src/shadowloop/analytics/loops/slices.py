"""The rows of the queries to the figures of one slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from shadowloop.analytics.intervals import clustered_interval, effective_size
from shadowloop.analytics.loops import reliability
from shadowloop.analytics.loops.figures import (
    Costs,
    DepthBand,
    Rate,
    Recovery,
    Reliability,
    Retries,
    Slice,
    SliceKind,
    WindowBand,
)
from shadowloop.analytics.loops.projection import project
from shadowloop.analytics.loops.reliability import Length
from shadowloop.analytics.loops.slicing import MOST_SLICES
from shadowloop.analytics.queries import Row

# The lower edges of the bands.
DEPTH_EDGES = (0, 1, 2, 3, 4, 6, 11, 16, 21, 31, 51, 101)
SHARE_EDGES = (0.0, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9)
MOST_TOOLS = 50
_MOST_DEPTH = {least: following - 1 for least, following in pairwise(DEPTH_EDGES)}
_NEXT_SHARE = dict(pairwise(SHARE_EDGES))


@dataclass(frozen=True)
class SliceRows:
    """One slice's row of `slices.sql`, and its rows of three more queries."""

    totals: Row
    rates: list[Row] = field(default_factory=list)
    lengths: list[Row] = field(default_factory=list)
    retries: list[Row] = field(default_factory=list)


def build_slice(rows: SliceRows, failure_cost_usd: float | None, span_s: float | None) -> Slice:
    """`span_s` is the agent's, or None where it cannot carry a projection."""
    totals = rows.totals
    rates = {(row["measure"], row["tool"]): row for row in rows.rates if row["band"] is None}
    retries = {(row["kind"], row["tool"]): row for row in rows.retries}
    lengths = [Length(*(row[name] for name in Length._fields)) for row in rows.lengths]
    fitted = reliability.estimate(lengths, _worth(rates.get(("success", None))))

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
            unrecovered_run_id=recovered["missed_run_id"] if recovered else None,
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
        by_tool=[recovery(row["tool"]) for row in tools[:MOST_TOOLS]],
        model_retries=_retries(retries.get(("model", None))),
        costs=_costs(totals, failure_cost_usd, span_s),
    )


def _kind(totals: Row) -> SliceKind:
    if totals["place"] == 0:
        return "all"
    if totals["place"] > MOST_SLICES:
        return "others"
    return "unknown" if totals["name"] is None else "named"


def _rate(row: Row | None) -> Rate:
    if row is None:
        return Rate()
    hits, total = row["hits"], row["total"]
    low, high = clustered_interval(hits, total, row["cases"], row["products"])
    return Rate(hits, total, hits / total, low, high)


def _worth(success: Row | None) -> float:
    if success is None:
        return 1.0
    total: int = success["total"]
    rate = success["hits"] / total
    return effective_size(rate, total, success["cases"], success["products"]) / total


def _depth_band(row: Row, lengths: Sequence[Length], fitted: Reliability | None) -> DepthBand:
    if row["band"] is None:
        return DepthBand(None, None, _rate(row), None, row["missed_run_id"])
    least = int(row["band"])
    within = [each for each in lengths if least <= each.steps <= _MOST_DEPTH.get(least, math.inf)]
    implied = reliability.implied_success(within, fitted.per_step) if fitted else None
    return DepthBand(least, _MOST_DEPTH.get(least), _rate(row), implied, row["missed_run_id"])


def _window_band(row: Row) -> WindowBand:
    failures = row["total"] - row["hits"]
    low, high = clustered_interval(row["hits"], row["total"], row["cases"], row["products"])
    failure = Rate(failures, row["total"], failures / row["total"], 1 - high, 1 - low)
    return WindowBand(row["band"], _NEXT_SHARE.get(row["band"]), failure, row["missed_run_id"])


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
