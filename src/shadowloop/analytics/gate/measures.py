"""Settled conversations to one measure for each limit that is switched on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shadowloop.analytics.gate.betting import Floats, Tally
from shadowloop.analytics.gate.conversations import Conversations, Flags
from shadowloop.records.gate_limits import Evidence, GateLimits

_LATENCY_GRACE_S = 0.25  # a step; without it, 20 ms against 5 would be four times too slow


@dataclass(frozen=True, kw_only=True)
class Measure:
    """Where a control or the judge gave no answer, the truth is between `at_worst` and `at_best`.

    A ratio r has no upper end to bet on, so it is tallied and limited as the share r / (1 + r).
    `totals` are then what the candidate and the reference took in all.

    `as_reviewed` counts only the differences that no review excused.
    """

    name: str
    promote_below: float | None
    reject_above: float | None
    at_worst: Tally
    at_best: Tally
    is_divergence: bool = False
    noise_floor: float | None = None
    totals: tuple[float, float] | None = None
    as_reviewed: "Measure | None" = None

    @property
    def conversations(self) -> int:
        return int(self.at_worst.counts.sum())


def measures(settled: Conversations, limits: GateLimits, has_control: bool) -> list[Measure]:
    return [
        *_divergence(settled, limits, has_control),
        *_added_rates(settled, limits),
        *_ratios(settled, limits),
    ]


class Share(NamedTuple):
    """Of each conversation: how much one side differed in one direction, and that as reviewed."""

    compared: Floats
    at_least: Floats
    at_most: Floats


def directions(each: Conversations, evidence: Evidence) -> dict[str, tuple[Share, Share]]:
    """The candidate's share and the control's, by the name of the limit."""
    missed = (
        Share(each.missed, each.missed_at_least, each.missed_at_most),
        Share(each.control_missed, each.control_missed_at_least, each.control_missed_at_most),
    )
    extra = (
        Share(each.extra, each.extra_at_least, each.extra_at_most),
        Share(each.control_extra, each.control_extra_at_least, each.control_extra_at_most),
    )
    if evidence == "replies":
        return {"differing_replies": missed}
    return {f"missed_{evidence}": missed, f"extra_{evidence}": extra}


def _divergence(settled: Conversations, limits: GateLimits, has_control: bool) -> Iterator[Measure]:
    if limits.promote_below is None and limits.reject_above is None:
        return
    counts = settled.acted > 0
    weights = settled.acted[counts]
    lowest = -1.0 if has_control else 0.0
    has_reviews = (settled.reviewed + settled.control_reviewed > 0).any()

    def net(candidate: Floats, control: Floats) -> Tally:
        ours, floor = (np.minimum(side[counts], weights) for side in (candidate, control))
        return Tally.of(ours - floor if has_control else ours, weights, lowest)

    for name, (candidate, control) in directions(settled, limits.evidence).items():
        floor = control.compared[counts]
        measure = Measure(
            name=name,
            promote_below=limits.promote_below,
            reject_above=limits.reject_above,
            at_worst=net(candidate.compared + settled.unjudged, control.compared),
            at_best=net(candidate.compared, control.compared + settled.control_unknown),
            is_divergence=True,
            noise_floor=float(floor.sum() / weights.sum()) if has_control and len(floor) else None,
        )
        if has_reviews:
            # Each lacking review is taken to go the way that is worst for the claim, so no choice
            # of what to review, and when to stop, does better than reviewing everything.
            as_reviewed = replace(
                measure,
                at_worst=net(candidate.at_most, control.at_least),
                at_best=net(candidate.at_least, control.at_most + settled.control_unknown),
            )
            measure = replace(measure, as_reviewed=as_reviewed)
        yield measure


def _added_rates(settled: Conversations, limits: GateLimits) -> Iterator[Measure]:
    rates = {
        "more_handoffs": (limits.max_handoff_change, settled.more_handoffs),
        "fewer_handoffs": (limits.max_handoff_change, settled.fewer_handoffs),
        "added_failures": (limits.max_added_failures, settled.failed - settled.reference_failed),
        "added_trips": (limits.max_added_trips, settled.tripped - settled.reference_tripped),
        "added_assertion_failures": (
            limits.max_added_assertion_failures,
            settled.broke_assertion - settled.baseline_broke_assertion,
        ),
    }
    for name, (limit, added) in rates.items():
        if limit is not None:
            tally = _evenly(added[settled.is_compared & ~np.isnan(added)], lowest=-1.0)
            yield Measure(
                name=name, promote_below=limit, reject_above=limit, at_worst=tally, at_best=tally
            )


def _ratios(settled: Conversations, limits: GateLimits) -> Iterator[Measure]:
    delay_s = settled.model_s - settled.reference_model_s
    excused_s = np.clip(delay_s, 0, _LATENCY_GRACE_S * settled.timed_steps)
    ratios = {
        "cost": (limits.max_cost_ratio, settled.cost_usd, settled.reference_cost_usd),
        "latency": (
            limits.max_latency_ratio,
            settled.model_s - excused_s,
            settled.reference_model_s,
        ),
    }
    for name, (limit, ours, theirs) in ratios.items():
        if limit is not None:
            known: Flags = (ours >= 0) & (theirs > 0) & np.isfinite(ours + theirs)
            ours, theirs = ours[known], theirs[known]
            tally = _evenly(np.round(ours / (ours + theirs), 3), lowest=0.0)
            share = limit / (1 + limit)
            yield Measure(
                name=name,
                promote_below=share,
                reject_above=share,
                at_worst=tally,
                at_best=tally,
                totals=(float(ours.sum()), float(theirs.sum())),
            )


def _evenly(amounts: Floats, lowest: float) -> Tally:
    return Tally.of(amounts, np.ones_like(amounts), lowest)
