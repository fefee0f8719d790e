"""How a measure stands against its limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from shadowloop.analytics.gate import betting
from shadowloop.analytics.gate.measures import Measure

Status = Literal["met", "broken", "undecided", "no_data"]

_LARGEST_RATIO = 1000.0
# Beside a control, the test as reviewed is a second chance, and its errors add to the first's.
_SECOND_CHANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class AsReviewed:
    """The net rate without the excused differences lies between `at_best` and `at_worst`, which
    meet once everything is reviewed. `low` and `high` are the bounds that the tests give.
    """

    status_before: Status
    at_best: float
    at_worst: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Standing:
    """`estimate`, `low` and `high` are a net rate, or for cost and latency a ratio.

    `high` is what promotion goes by, and `low` what rejection does. None is no bound.
    `total_ratio` is of the sums, where `estimate` gives each conversation the same say.
    """

    name: str
    status: Status
    conversations: int
    promote_below: float | None
    reject_above: float | None
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    noise_floor: float | None = None
    total_ratio: float | None = None
    as_reviewed: AsReviewed | None = None

    @property
    def is_overruled(self) -> bool:
        return self.as_reviewed is not None and self.as_reviewed.status_before != self.status


def _status(measure: Measure, alpha: float, tests: int) -> Status:
    """Promotion needs every limit, so each has all of alpha. Any one rejects, so they share it."""
    if not measure.conversations:
        return "no_data"
    if _is_broken(measure, alpha / tests):
        return "broken"
    return "met" if _is_met(measure, alpha) else "undecided"


def standing_of(measure: Measure, alpha: float, tests: int) -> Standing:
    def shown(share: float | None) -> float | None:
        return share if measure.totals is None or share is None else _ratio(share)

    standing = Standing(
        name=measure.name,
        status=_status(measure, alpha, tests),
        conversations=measure.conversations,
        promote_below=shown(measure.promote_below),
        reject_above=shown(measure.reject_above),
    )
    if not measure.conversations:
        return standing
    high = betting.upper_bound(measure.at_worst, alpha)
    standing = replace(
        standing,
        estimate=shown(measure.at_worst.rate),
        low=shown(betting.lower_bound(measure.at_best, alpha / tests)),
        high=None if measure.totals and high == 1 else shown(high),
        noise_floor=measure.noise_floor,
        total_ratio=measure.totals[0] / measure.totals[1] if measure.totals else None,
    )
    return (
        _reviewed(standing, measure.as_reviewed, alpha, tests) if measure.as_reviewed else standing
    )


def _reviewed(standing: Standing, measure: Measure, alpha: float, tests: int) -> Standing:
    """Reviews change a standing only by what they show whatever the lacking ones would say."""
    if measure.noise_floor is not None:
        alpha *= _SECOND_CHANCE
    low = betting.lower_bound(measure.at_best, alpha / tests)
    high = betting.upper_bound(measure.at_worst, alpha)
    status = standing.status
    if _is_broken(measure, alpha / tests):
        status = "broken"
    elif measure.promote_below is not None and _is_met(measure, alpha):
        status = "met"
    elif status == "met" and measure.promote_below is not None and low > measure.promote_below:
        status = "undecided"
    elif status == "broken" and measure.reject_above is not None and high < measure.reject_above:
        status = "met" if measure.promote_below is None else "undecided"
    as_reviewed = AsReviewed(
        status_before=standing.status,
        at_best=measure.at_best.rate,
        at_worst=measure.at_worst.rate,
        low=low,
        high=high,
    )
    return replace(standing, status=status, as_reviewed=as_reviewed)


def growth_to_verdict(undecided: Sequence[Measure], alpha: float, tests: int) -> float | None:
    """How many times the evidence would meet all of these or break one, at the present rates."""
    to_meet = [betting.growth_until(partial(_is_met, each, alpha)) for each in undecided]
    ends = [betting.growth_until(partial(_is_broken, each, alpha / tests)) for each in undecided]
    if None not in to_meet:
        ends.append(max(filter(None, to_meet), default=None))
    return min(filter(None, ends), default=None)


def _is_met(measure: Measure, alpha: float, growth: float = 1.0) -> bool:
    limit = measure.promote_below
    if limit is None:
        return True
    # A few runaways can multiply the bill while the typical conversation is as cheap as before.
    if measure.totals and measure.totals[0] > limit * sum(measure.totals):
        return False
    return betting.is_below(measure.at_worst, limit, alpha, growth)


def _is_broken(measure: Measure, alpha: float, growth: float = 1.0) -> bool:
    limit = measure.reject_above
    return limit is not None and betting.is_above(measure.at_best, limit, alpha, growth)


def _ratio(share: float) -> float:
    return round(share / max(1 - share, 1 / (1 + _LARGEST_RATIO)), 6)
