"""How far a suite is from the traffic that has come since it was drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.analytics.drift.reading import compare_runs
from shadowloop.analytics.drift.shifts import Shift
from shadowloop.assembly.derived import Derived
from shadowloop.records.drift_settings import DriftSettings
from shadowloop.replay.suite.traffic import Traffic


@dataclass(frozen=True)
class Gap:
    """The shares of cases with a trait."""

    trait: str
    suite: float
    traffic: float


@dataclass(frozen=True)
class Staleness:
    """`distance` is 0 for the same mix of traits, and 1 where none is shared.

    `gaps` has the widest first. `shifts` are those beyond chance, or None with too few to test.
    """

    distance: float
    gaps: Sequence[Gap]
    shifts: Sequence[Shift] | None


def measure(derived: Derived, traffic: Traffic, settings: DriftSettings) -> Staleness | None:
    """None without new cases, or where the store has none of the suite's."""
    suite, new = traffic.drawn, traffic.new
    if not suite.cases or not new.cases:
        return None
    gaps = [Gap(each, suite.share(each), new.share(each)) for each in {*suite.traits, *new.traits}]
    gaps.sort(key=lambda gap: (-abs(gap.suite - gap.traffic), gap.trait))
    apart = sum(abs(gap.suite - gap.traffic) for gap in gaps)
    shifts = compare_runs(derived, traffic.drawn_runs, traffic.new_runs, settings)
    return Staleness(
        distance=apart / sum(gap.suite + gap.traffic for gap in gaps),
        gaps=[gap for gap in gaps if gap.suite != gap.traffic],
        shifts=[shift for shift in shifts if shift.drifted] if shifts else None,
    )
