"""The geometry of the rollout page's figures, and what its numbers link to."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.server.gate.results import LimitResult
from shadowloop.server.gate.rollout.pairs import Show
from shadowloop.server.gate.rollout.summary import Trend, TrendGroup
from shadowloop.server.web.charts import ticks

WIDTH, HEIGHT = 500, 190
_MAX_LABELS = 6

SHOWN: dict[Show, str] = {
    "diverged": "diverged",
    "evidence": "all evidence",
    "missed": "missed writes",
    "extra": "extra writes",
    "reads": "reads",
    "stopping": "stopped early or late",
    "texts": "replies and prose",
    "more_handoffs": "handed off alone",
    "fewer_handoffs": "did not hand off",
    "failed": "no answer",
    "tripped": "tripped",
    "broke_assertion": "broke an assertion",
    "forgiven": "forgiven",
    "reviewed": "reviewed",
}
BEHIND: dict[str, Show] = {
    "lost_success": "diverged",
    "missed_writes": "missed",
    "extra_writes": "extra",
    "missed_reads": "reads",
    "extra_reads": "reads",
    "stopped_early": "stopping",
    "kept_going": "stopping",
    "differing_replies": "texts",
    "differing_prose": "texts",
    "added_refusals": "texts",
    "added_cut_replies": "texts",
    "more_handoffs": "more_handoffs",
    "fewer_handoffs": "fewer_handoffs",
    "added_failures": "failed",
    "added_trips": "tripped",
    "added_assertion_failures": "broke_assertion",
}
"""The pairs that count against each limit. The other limits are about whole runs."""


@dataclass(frozen=True)
class Gauge:
    """Places in percent of its width. The range is cut off far from the limits."""

    low: float
    estimate: float
    high: float
    promote_below: float | None
    reject_above: float | None


def gauge(standing: LimitResult, standings: Sequence[LimitResult]) -> Gauge | None:
    """The rates share one scale, and the ratios another."""
    if standing.estimate is None:
        return None
    is_ratio = standing.total_ratio is not None
    values = [
        1.1 * value
        for each in standings
        if each.estimate is not None and (each.total_ratio is not None) == is_ratio
        for value in (each.estimate, each.promote_below or 0, each.reject_above or 0)
    ]
    least, most = (0.0, 4.0) if is_ratio else (-0.2, 0.4)
    start, end = min(least, *values), max(most, *values)

    def place(value: float) -> float:
        return round(100 * min(max((value - start) / (end - start), 0), 1), 1)

    return Gauge(
        low=place(start if standing.low is None else standing.low),
        estimate=place(standing.estimate),
        high=place(end if standing.high is None else standing.high),
        promote_below=None if standing.promote_below is None else place(standing.promote_below),
        reject_above=None if standing.reject_above is None else place(standing.reject_above),
    )


@dataclass(frozen=True)
class TrendColumn:
    group: TrendGroup
    x: float
    label: str | None


@dataclass(frozen=True)
class TrendChart:
    """Groups hold equal evidence, so they are equally wide however long each took."""

    columns: Sequence[TrendColumn]
    percents: Sequence[int]
    width: int = WIDTH
    height: int = HEIGHT

    @property
    def column_width(self) -> float:
        return round(WIDTH / len(self.columns), 1)

    def y(self, rate: float) -> float:
        return round(HEIGHT * (1 - 100 * rate / self.percents[-1]), 1)


def trend_chart(trend: Trend, all_trends: Sequence[Trend]) -> TrendChart:
    """The charts of one page share their scale."""
    rates = [
        rate
        for each in all_trends
        for group in each.groups
        for rate in (group.candidate, group.noise_floor)
        if rate
    ]
    groups = trend.groups
    every = -(-len(groups) // _MAX_LABELS)
    columns = [
        TrendColumn(
            group,
            round(WIDTH * (place + 0.5) / len(groups), 1),
            None if place % every else _label(group, groups),
        )
        for place, group in enumerate(groups)
    ]
    return TrendChart(columns, ticks(min(int(100 * max(rate.high for rate in rates)) + 1, 100)))


def _label(group: TrendGroup, groups: Sequence[TrendGroup]) -> str:
    start, end = groups[0].began_at, groups[-1].began_at
    if not (group.began_at and start and end):
        return f"{group.first:,}"
    span_s = (end - start).total_seconds()
    if span_s > 12 * 86_400:
        return f"{group.began_at:%b %d}"
    if start.date() != end.date():
        return f"{group.began_at:%b %d %H:%M}"
    return f"{group.began_at:%H:%M}" if span_s > 900 else f"{group.began_at:%H:%M:%S}"
