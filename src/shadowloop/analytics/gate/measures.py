"""Settled conversations to one measure for each limit that is switched on."""

from collections.abc import Iterator
from dataclasses import dataclass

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
    """

    name: str
    promote_below: float | None
    reject_above: float | None
    at_worst: Tally
    at_best: Tally
    is_divergence: bool = False
    noise_floor: float | None = None
    totals: tuple[float, float] | None = None

    @property
    def conversations(self) -> int:
        return int(self.at_worst.counts.sum())


def measures(settled: Conversations, limits: GateLimits, has_control: bool) -> list[Measure]:
    return [
        *_divergence(settled, limits, has_control),
        *_added_rates(settled, limits),
        *_ratios(settled, limits),
    ]


def _directions(settled: Conversations, evidence: Evidence) -> dict[str, tuple[Floats, Floats]]:
    missed = settled.missed, settled.control_missed
    if evidence == "replies":
        return {"differing_replies": missed}
    return {
        f"missed_{evidence}": missed,
        f"extra_{evidence}": (settled.extra, settled.control_extra),
    }


def _divergence(settled: Conversations, limits: GateLimits, has_control: bool) -> Iterator[Measure]:
    if limits.promote_below is None and limits.reject_above is None:
        return
    counts = settled.acted > 0
    weights = settled.acted[counts]
    lowest = -1.0 if has_control else 0.0
    for name, (candidate, control) in _directions(settled, limits.evidence).items():
        rate = np.minimum(candidate[counts], weights)
        worst = np.minimum(rate + settled.unjudged[counts], weights)
        floor = ceiling = np.zeros_like(weights)
        if has_control:
            floor = control[counts]
            ceiling = np.minimum(floor + settled.control_unknown[counts], weights)
        yield Measure(
            name=name,
            promote_below=limits.promote_below,
            reject_above=limits.reject_above,
            at_worst=Tally.of(worst - floor, weights, lowest),
            at_best=Tally.of(rate - ceiling, weights, lowest),
            is_divergence=True,
            noise_floor=float(floor.sum() / weights.sum()) if has_control and len(floor) else None,
        )


def _added_rates(settled: Conversations, limits: GateLimits) -> Iterator[Measure]:
    rates = {
        "more_handoffs": (limits.max_handoff_change, settled.more_handoffs),
        "fewer_handoffs": (limits.max_handoff_change, settled.fewer_handoffs),
        "added_failures": (limits.max_added_failures, settled.failed - settled.reference_failed),
        "added_trips": (limits.max_added_trips, settled.tripped - settled.reference_tripped),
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
