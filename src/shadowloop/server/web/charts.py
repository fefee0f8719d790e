"""The geometry of every chart. The templates draw them as SVG, so all text is escaped there."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shadowloop.server.analytics.cells import version_name
from shadowloop.server.analytics.queries import Row
from shadowloop.server.gate.results import LimitResult
from shadowloop.server.gate.rollout.summary import Trend, TrendGroup
from shadowloop.server.report import loops
from shadowloop.server.report.scores import CurvePoint, Curves

_CONTEXT_WIDTH, _CONTEXT_HEIGHT = 900, 250
_MAX_CONTEXT_LINES = 6

_BAND_HEIGHT = 200
_MAX_SLICE_GAP = 14
"""The most space between the slices' marks in one band."""

_MAX_SERIES = 4
_MIN_TASKS = 10
"""A mark that stands for fewer tasks is drawn faintly."""

_TREND_WIDTH, _TREND_HEIGHT = 500, 190

_MAX_TREND_LABELS = 6

_PLOT_WIDTH, _PLOT_HEIGHT = 480, 200

_MAX_CANDIDATE_GAP = 7
"""The most space between the candidates' marks at one position."""

_MAX_TICKS = 10

_LETTER_WIDTH, _LINE_HEIGHT = 6.8, 14

_MAX_LABEL_LENGTH = 22

_FLOORS = (0.9, 0.75, 0.5, 0.0)
"""Where the accuracy axis may start, so that close values are spread out."""

Ticks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class ChartLine:
    """One version's median and 95th percentile, each as an SVG point list."""

    name: str
    median: str
    tail: str


@dataclass(frozen=True)
class ContextChart:
    """A chart of context size by step. Each tick is a position with its value."""

    lines: Sequence[ChartLine]
    x_ticks: Sequence[tuple[float, int]]
    y_ticks: Sequence[tuple[float, int]]
    width: int = _CONTEXT_WIDTH
    height: int = _CONTEXT_HEIGHT


def context_chart(context_by_step: Sequence[Row]) -> ContextChart:
    """Return the chart of context size by step, for the busiest versions."""
    versions: dict[str, list[Row]] = defaultdict(list)
    for row in context_by_step:
        versions[version_name(row)].append(row)
    busiest = sorted(versions.items(), key=lambda entry: -entry[1][0]["steps"])[:_MAX_CONTEXT_LINES]
    steps = ticks(max(row["step"] for _, rows in busiest for row in rows))
    tokens = ticks(max(row["p95_tokens"] for _, rows in busiest for row in rows))

    def x(step: int) -> float:
        return round(step / steps[-1] * _CONTEXT_WIDTH, 1)

    def y(size: int) -> float:
        return round(_CONTEXT_HEIGHT - size / tokens[-1] * _CONTEXT_HEIGHT, 1)

    def points(rows: list[Row], column: str) -> str:
        # A lone point is given twice, which SVG draws as a dot.
        return " ".join(f"{x(row['step'])},{y(row[column])}" for row in [rows[0], *rows])

    return ContextChart(
        lines=[
            ChartLine(name, points(rows, "p50_tokens"), points(rows, "p95_tokens"))
            for name, rows in busiest
        ],
        x_ticks=[(x(step), step) for step in steps],
        y_ticks=[(y(size), size) for size in tokens],
    )


@dataclass(frozen=True)
class GrowthChart:
    """A chart of one run's context size.

    `marks` are the step, x and y of the steps with findings.
    """

    points: str
    marks: Sequence[tuple[int, float, float]]
    x_ticks: Sequence[tuple[float, int]]
    y_ticks: Sequence[tuple[float, int]]
    width: int
    height: int


def growth_chart(
    context: Sequence[tuple[int, int]], flagged: Collection[int | None]
) -> GrowthChart:
    """Return the chart of a run's context size by step, with the `flagged` steps marked."""
    width, height = 250, 130
    steps, tokens = ticks(context[-1][0]), ticks(max(size for _, size in context))

    def x(step: int) -> float:
        return round(step / steps[-1] * width, 1)

    def y(size: int) -> float:
        return round(height - size / tokens[-1] * height, 1)

    return GrowthChart(
        points=" ".join(f"{x(step)},{y(size)}" for step, size in [context[0], *context]),
        marks=[(step, x(step), y(size)) for step, size in context if step in flagged],
        x_ticks=[(x(step), step) for step in steps],
        y_ticks=[(y(size), size) for size in tokens],
        width=width,
        height=height,
    )


@dataclass(frozen=True)
class BandMark:
    """One slice's rate in one band, with the ends of its interval."""

    x: float
    y: float
    top: float
    bottom: float
    is_faint: bool
    title: str
    row: Row
    """The band with its slice, from which a link is made."""


@dataclass(frozen=True)
class BandSeries:
    """One slice's marks. `implied` is an SVG point list."""

    name: str
    marks: Sequence[BandMark]
    implied: str


@dataclass(frozen=True)
class BandChart:
    """A chart of a rate by band, such as success by number of steps."""

    series: Sequence[BandSeries]
    bands: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    is_partial: bool
    width: int
    height: int = _BAND_HEIGHT


def band_chart(
    figures: Row, key: str, rate: str, name_of: Callable[[Row], str], width: int
) -> BandChart:
    """Return the chart of `rate` over the bands that each slice lists under `key`."""
    shown = [part for part in figures["slices"] if part[key]]
    if is_partial := len(shown) > _MAX_SERIES:
        shown = [figures["overall"], *shown[: _MAX_SERIES - 1]]
    edges = {name_of(band): band["least"] for part in shown for band in part[key]}
    names = sorted(edges, key=lambda name: math.inf if edges[name] is None else edges[name])
    band_width = width / max(len(names), 1)
    centres = {name: round((index + 0.5) * band_width, 1) for index, name in enumerate(names)}
    gap = min(_MAX_SLICE_GAP, 0.7 * band_width / max(len(shown), 1))

    def series(index: int, part: Row) -> BandSeries:
        name, marks, implied = loops.slice_name(part), [], []
        for band in part[key]:
            x = round(centres[name_of(band)] + (index - (len(shown) - 1) / 2) * gap, 1)
            found = band[rate]
            title = f"{name}, {name_of(band)}: {rate} {loops.share_and_interval(found)}"
            y, top, bottom = (_band_y(found[end]) for end in ("rate", "high", "low"))
            marks.append(
                BandMark(x, y, top, bottom, found["total"] < _MIN_TASKS, title, {**part, **band})
            )
            if band.get("implied") is not None:
                implied.append(f"{x},{_band_y(band['implied'])}")
        return BandSeries(name, marks, " ".join(implied))

    return BandChart(
        series=[series(index, part) for index, part in enumerate(shown)],
        bands=[(x, name) for name, x in centres.items()],
        y_ticks=[(_band_y(quarter / 4), f"{quarter / 4:.0%}") for quarter in range(5)],
        is_partial=is_partial,
        width=width,
    )


def _band_y(rate: float) -> float:
    return round(_BAND_HEIGHT * (1 - rate), 1)


@dataclass(frozen=True)
class Gauge:
    """A limit's interval and thresholds on a bar, each in percent of the bar's width."""

    low: float
    estimate: float
    high: float
    promote_below: float | None
    reject_above: float | None


def gauge(limit: LimitResult, limits: Sequence[LimitResult]) -> Gauge | None:
    """Return the gauge of `limit`, or None if it has no estimate.

    Among `limits`, the rates share one scale and the ratios another. An interval is cut off at its
    ends.
    """
    if limit.estimate is None:
        return None
    is_ratio = limit.total_ratio is not None
    values = [
        1.1 * value
        for other in limits
        if other.estimate is not None and (other.total_ratio is not None) == is_ratio
        for value in (other.estimate, other.promote_below or 0, other.reject_above or 0)
    ]
    default_start, default_end = (0.0, 4.0) if is_ratio else (-0.2, 0.4)
    start, end = min(default_start, *values), max(default_end, *values)

    def place(value: float) -> float:
        return round(100 * min(max((value - start) / (end - start), 0), 1), 1)

    return Gauge(
        low=place(start if limit.low is None else limit.low),
        estimate=place(limit.estimate),
        high=place(end if limit.high is None else limit.high),
        promote_below=None if limit.promote_below is None else place(limit.promote_below),
        reject_above=None if limit.reject_above is None else place(limit.reject_above),
    )


@dataclass(frozen=True)
class TrendColumn:
    group: TrendGroup
    x: float
    label: str | None


@dataclass(frozen=True)
class TrendChart:
    """A chart of divergence over time. Its groups hold equal evidence, so they are equally wide."""

    columns: Sequence[TrendColumn]
    percents: Sequence[int]
    width: int = _TREND_WIDTH
    height: int = _TREND_HEIGHT

    @property
    def column_width(self) -> float:
        return round(_TREND_WIDTH / len(self.columns), 1)

    def y(self, rate: float) -> float:
        return round(_TREND_HEIGHT * (1 - 100 * rate / self.percents[-1]), 1)


def trend_chart(trend: Trend, all_trends: Sequence[Trend]) -> TrendChart:
    """Return the chart of `trend`, on a scale that it shares with `all_trends`."""
    rates = [
        rate
        for other in all_trends
        for group in other.groups
        for rate in (group.candidate, group.noise_floor)
        if rate
    ]
    groups = trend.groups
    label_every = -(-len(groups) // _MAX_TREND_LABELS)
    columns = [
        TrendColumn(
            group,
            round(_TREND_WIDTH * (index + 0.5) / len(groups), 1),
            None if index % label_every else _trend_label(group, groups),
        )
        for index, group in enumerate(groups)
    ]
    return TrendChart(columns, ticks(min(int(100 * max(rate.high for rate in rates)) + 1, 100)))


def _trend_label(group: TrendGroup, groups: Sequence[TrendGroup]) -> str:
    start, end = groups[0].began_at, groups[-1].began_at
    if not (group.began_at and start and end):
        return f"{group.first:,}"
    span_s = (end - start).total_seconds()
    if span_s > 12 * 86_400:
        return f"{group.began_at:%b %d}"
    if start.date() != end.date():
        return f"{group.began_at:%b %d %H:%M}"
    return f"{group.began_at:%H:%M}" if span_s > 900 else f"{group.began_at:%H:%M:%S}"


@dataclass(frozen=True)
class PlotMark:
    """A point of a replay's chart, with the ends of its interval."""

    x: float
    y: float
    top: float
    bottom: float
    point: CurvePoint


@dataclass(frozen=True)
class PlotLabel:
    """A candidate's name on a chart. `x` is its left end."""

    text: str
    x: float
    y: float

    @property
    def right(self) -> float:
        return self.x + len(self.text) * _LETTER_WIDTH

    def overlaps(self, other: "PlotLabel") -> bool:
        is_level = abs(self.y - other.y) < _LINE_HEIGHT
        return is_level and self.x < other.right and other.x < self.right


@dataclass(frozen=True)
class PlotSeries:
    """One candidate's marks.

    `place` is its index among all, which gives it one colour in every chart.
    """

    place: int
    marks: Sequence[PlotMark]
    label: PlotLabel | None = None

    @property
    def line(self) -> str:
        return " ".join(f"{mark.x},{mark.y}" for mark in self.marks)


@dataclass(frozen=True)
class Plot:
    """A chart of a replay's scores. `front` is the Pareto front, as an SVG path."""

    series: Sequence[PlotSeries]
    x_ticks: Ticks
    y_ticks: Ticks
    front: str = ""
    width: int = _PLOT_WIDTH
    height: int = _PLOT_HEIGHT


def line_plot(curves: Curves) -> Plot:
    """Return a plot with evenly spaced positions, where the candidates stand side by side."""
    names = dict(
        sorted({(point.at, point.at_name) for points in curves.points for point in points})
    )
    band = _PLOT_WIDTH / max(len(names), 1)
    centres = {at: (index + 0.5) * band for index, at in enumerate(names)}
    count = len(curves.points)
    gap = min(_MAX_CANDIDATE_GAP, 0.6 * band / max(count, 1))
    series = [
        PlotSeries(
            place, [_mark(centres[p.at] + (place - (count - 1) / 2) * gap, p) for p in points]
        )
        for place, points in enumerate(curves.points)
    ]
    x_ticks = [(round(centres[at], 1), name) for at, name in names.items()]
    return Plot(series, x_ticks[:: max(math.ceil(len(x_ticks) / _MAX_TICKS), 1)], _y_ticks(0))


def scatter_plot(curves: Curves, show: Callable[[float], str]) -> Plot:
    """Return a plot with a named mark for each candidate, and their Pareto front."""
    placed = [(place, points[0]) for place, points in enumerate(curves.points) if points]
    values = _round_values(max((point.at for _, point in placed), default=0))
    lowest = min((point.low for _, point in placed), default=0)
    floor = next(start for start in _FLOORS if start <= max(lowest, 0))
    marks = {
        place: _mark(point.at / values[-1] * _PLOT_WIDTH, point, floor) for place, point in placed
    }
    taken = [PlotLabel("o", mark.x - _LETTER_WIDTH / 2, mark.y + 4) for mark in marks.values()]
    series = []
    for place, mark in marks.items():
        taken.append(_free_label(mark, taken))
        series.append(PlotSeries(place, [mark], taken[-1]))
    x_ticks = [(round(value / values[-1] * _PLOT_WIDTH, 1), show(value)) for value in values]
    return Plot(series, x_ticks, _y_ticks(floor), _pareto_path(list(marks.values())))


def _y_ticks(floor: float) -> Ticks:
    return [
        (_PLOT_HEIGHT * (1 - part / 5), f"{floor + (1 - floor) * part / 5:.0%}")
        for part in range(6)
    ]


def _mark(x: float, point: CurvePoint, floor: float = 0) -> PlotMark:
    y, top, bottom = (
        round(_PLOT_HEIGHT * (1 - value) / (1 - floor), 1)
        for value in (point.value, point.high, point.low)
    )
    return PlotMark(round(x, 1), y, top, bottom, point)


def _round_values(largest: float) -> list[float]:
    """Return round numbers from 0 to past `largest`, in at most five steps."""
    largest = largest * 1.05 or 1
    magnitude = 10.0 ** math.floor(math.log10(largest / 5))
    gap = next(
        magnitude * factor for factor in (1, 2, 5, 10, 20) if largest <= 5 * magnitude * factor
    )
    return [gap * index for index in range(math.ceil(largest / gap) + 1)]


def _free_label(mark: PlotMark, taken: Sequence[PlotLabel]) -> PlotLabel:
    """Return the label nearest to `mark` that overlaps none of those already `taken`."""
    name = mark.point.candidate
    text = name if len(name) <= _MAX_LABEL_LENGTH else f"{name[: _MAX_LABEL_LENGTH - 1]}…"
    lines = sorted(range(-12, 13), key=abs)
    options = [
        PlotLabel(text, round(x, 1), mark.y + 4 + line * _LINE_HEIGHT)
        for line in lines
        for x in (mark.x + 10, mark.x - 10 - len(text) * _LETTER_WIDTH)
    ]
    inside = [label for label in options if label.x >= 0 and label.right <= _PLOT_WIDTH]
    inside = [label for label in inside if 0 <= label.y <= _PLOT_HEIGHT + 4]
    return next((label for label in inside if not any(map(label.overlaps, taken))), inside[0])


def _pareto_path(marks: Sequence[PlotMark]) -> str:
    path, best = "", math.inf
    for mark in sorted(marks, key=lambda mark: (mark.x, mark.y)):
        if mark.y < best:
            path += f"H{mark.x}V{mark.y}" if path else f"M{mark.x} {mark.y}"
            best = mark.y
    return path and f"{path}H{_PLOT_WIDTH}"


def ticks(largest: int) -> list[int]:
    """Return at most seven round numbers, from 0 to `largest` or just past it."""
    magnitude = 10 ** max(len(str(largest)) - 2, 0)
    gaps = (magnitude * factor for factor in (1, 2, 5, 10, 20))
    gap = next(gap for gap in gaps if largest <= 6 * gap)
    return [gap * index for index in range(max(math.ceil(largest / gap), 1) + 1)]
