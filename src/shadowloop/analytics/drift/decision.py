"""From the looks at several windows to one list of shifts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from shadowloop.analytics.drift.comparison import Comparison, compare
from shadowloop.analytics.drift.looks import Look
from shadowloop.analytics.drift.samples import Sample, Series
from shadowloop.analytics.drift.shifts import Shift
from shadowloop.records.drift_settings import DriftSettings

_SHOWN = 8  # of each metric's shifts that did not drift
_NO_EFFECT = {"min_change": 0, "min_latency_change": 0, "min_share_change": 0}
_STILL_THERE, _WENT_BACK = 1.0, 5.0  # evidence


def decide(sample: Sample, looks: Sequence[Look], settings: DriftSettings) -> tuple[Shift, ...]:
    """`looks` has the shortest window first. A series is shown in the window where it moved most
    surely, and else in the longest."""
    compared = [compare(sample, each.baseline, each.recent, settings, each.alpha) for each in looks]
    chosen: dict[Series, Shift] = {}
    for place, (look, comparison) in enumerate(zip(looks, compared, strict=True)):
        returns = _Returns(comparison, compared[:place])
        for series, shift in comparison.shifts().items():
            earlier = chosen.get(series)
            if earlier and earlier.drifted and earlier.strength >= shift.strength:
                continue
            if not shift.drifted or _stands(series, shift, comparison, returns):
                chosen[series] = replace(
                    shift, baseline=look.baseline_period, recent=look.recent_period
                )
    return ranked(chosen.items())


def _stands(series: Series, shift: Shift, comparison: Comparison, returns: "_Returns") -> bool:
    """An incident that has passed into a trailing baseline must not make normal traffic drift."""
    is_echo = not (
        comparison.settings.is_pinned or comparison.is_against_most(series, shift.direction)
    )
    return not is_echo and not returns.has_returned(series, shift)


def ranked(shifts: Iterable[tuple[Series, Shift]]) -> tuple[Shift, ...]:
    """Drifted ones first, and each tool once."""
    kept: dict[Series, Shift] = {}
    shown = Counter[str]()
    for series, shift in sorted(shifts, key=lambda each: _rank(*each)):
        key = series._replace(value=None) if series.metric == "tools" else series
        if key not in kept and (shift.drifted or shown[shift.metric] < _SHOWN):
            kept[key] = shift
            shown[shift.metric] += not shift.drifted
    return tuple(kept.values())


def _rank(series: Series, shift: Shift) -> tuple[bool, float, int]:
    times_called = int(series.value or 0) if series.metric == "tools" else 0
    return not shift.drifted, -shift.strength, times_called


class _Returns:
    """A long window remembers a change that is over. A shorter one can show that it is."""

    def __init__(self, longer: Comparison, shorter: Sequence[Comparison]) -> None:
        plain = longer.settings.model_copy(update=_NO_EFFECT)
        self._pairs = [
            (each, compare(each.sample, each.recent, longer.recent, plain, each.alpha))
            for each in (shorter if longer.has_drift else ())
        ]

    def has_returned(self, series: Series, shift: Shift) -> bool:
        return any(
            against_baseline.evidence_for(series, shift.direction) < _STILL_THERE
            and against_longer.evidence_for(series, shift.direction) > _WENT_BACK
            for against_baseline, against_longer in self._pairs
        )
