"""The geometry of the charts of context and of rates by band. Templates draw them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shadowloop.server.analytics.cells import version_name
from shadowloop.server.analytics.queries import Row
from shadowloop.server.report import loops

WIDTH, HEIGHT = 900, 250
MAX_LINES = 6


@dataclass(frozen=True)
class ChartLine:
    """`median` and `tail` are SVG point lists."""

    name: str
    median: str
    tail: str


@dataclass(frozen=True)
class Chart:
    lines: Sequence[ChartLine]
    x_ticks: Sequence[tuple[float, int]]
    y_ticks: Sequence[tuple[float, int]]
    width: int = WIDTH
    height: int = HEIGHT


def context_chart(context_by_step: Sequence[Row]) -> Chart:
    versions: dict[str, list[Row]] = defaultdict(list)
    for row in context_by_step:
        versions[version_name(row)].append(row)
    busiest = sorted(versions.items(), key=lambda entry: -entry[1][0]["steps"])[:MAX_LINES]
    steps = ticks(max(row["step"] for _, rows in busiest for row in rows))
    tokens = ticks(max(row["p95_tokens"] for _, rows in busiest for row in rows))

    def x(step: int) -> float:
        return round(step / steps[-1] * WIDTH, 1)

    def y(size: int) -> float:
        return round(HEIGHT - size / tokens[-1] * HEIGHT, 1)

    def points(rows: list[Row], column: str) -> str:
        # A lone point is given twice, which SVG draws as a dot.
        return " ".join(f"{x(row['step'])},{y(row[column])}" for row in [rows[0], *rows])

    return Chart(
        lines=[
            ChartLine(name, points(rows, "p50_tokens"), points(rows, "p95_tokens"))
            for name, rows in busiest
        ],
        x_ticks=[(x(step), step) for step in steps],
        y_ticks=[(y(size), size) for size in tokens],
    )


@dataclass(frozen=True)
class Growth:
    """One run's context. `marks` are the step, x and y of the steps that have findings."""

    points: str
    marks: Sequence[tuple[int, float, float]]
    x_ticks: Sequence[tuple[float, int]]
    y_ticks: Sequence[tuple[float, int]]
    width: int
    height: int


def growth_chart(context: Sequence[tuple[int, int]], flagged: Collection[int | None]) -> Growth:
    width, height = 250, 130
    steps, tokens = ticks(context[-1][0]), ticks(max(size for _, size in context))

    def x(step: int) -> float:
        return round(step / steps[-1] * width, 1)

    def y(size: int) -> float:
        return round(height - size / tokens[-1] * height, 1)

    return Growth(
        points=" ".join(f"{x(step)},{y(size)}" for step, size in [context[0], *context]),
        marks=[(step, x(step), y(size)) for step, size in context if step in flagged],
        x_ticks=[(x(step), step) for step in steps],
        y_ticks=[(y(size), size) for size in tokens],
        width=width,
        height=height,
    )


def ticks(largest: int) -> list[int]:
    """At most seven round numbers, from 0 to `largest` or just past it."""
    magnitude = 10 ** max(len(str(largest)) - 2, 0)
    gaps = (magnitude * factor for factor in (1, 2, 5, 10, 20))
    gap = next(gap for gap in gaps if largest <= 6 * gap)
    return [gap * index for index in range(max(math.ceil(largest / gap), 1) + 1)]


BAND_HEIGHT = 200
_WIDEST_GAP = 14  # between the slices' marks in one band
_MAX_SERIES = 4
_FEW = 10  # a mark of fewer tasks is drawn faintly


@dataclass(frozen=True)
class BandMark:
    x: float
    y: float
    top: float
    bottom: float
    is_faint: bool
    title: str
    row: Row  # the band with its slice, from which a link is made


@dataclass(frozen=True)
class BandSeries:
    """`implied` is an SVG point list."""

    name: str
    marks: Sequence[BandMark]
    implied: str


@dataclass(frozen=True)
class BandChart:
    series: Sequence[BandSeries]
    bands: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    is_partial: bool
    width: int
    height: int = BAND_HEIGHT


def band_chart(
    figures: Row, key: str, rate: str, name_of: Callable[[Row], str], width: int
) -> BandChart:
    """`key` names the slices' list of bands, and `rate` what is drawn of each."""
    shown = [part for part in figures["slices"] if part[key]]
    if is_partial := len(shown) > _MAX_SERIES:
        shown = [figures["overall"], *shown[: _MAX_SERIES - 1]]
    edges = {name_of(band): band["least"] for part in shown for band in part[key]}
    names = sorted(edges, key=lambda name: math.inf if edges[name] is None else edges[name])
    band_width = width / max(len(names), 1)
    centres = {name: round((index + 0.5) * band_width, 1) for index, name in enumerate(names)}
    gap = min(_WIDEST_GAP, 0.7 * band_width / max(len(shown), 1))

    def series(index: int, part: Row) -> BandSeries:
        name, marks, implied = loops.slice_name(part), [], []
        for band in part[key]:
            x = round(centres[name_of(band)] + (index - (len(shown) - 1) / 2) * gap, 1)
            found = band[rate]
            title = f"{name}, {name_of(band)}: {rate} {loops.share_and_interval(found)}"
            y, top, bottom = (_y(found[end]) for end in ("rate", "high", "low"))
            marks.append(
                BandMark(x, y, top, bottom, found["total"] < _FEW, title, {**part, **band})
            )
            if band.get("implied") is not None:
                implied.append(f"{x},{_y(band['implied'])}")
        return BandSeries(name, marks, " ".join(implied))

    return BandChart(
        series=[series(index, part) for index, part in enumerate(shown)],
        bands=[(x, name) for name, x in centres.items()],
        y_ticks=[(_y(quarter / 4), f"{quarter / 4:.0%}") for quarter in range(5)],
        is_partial=is_partial,
        width=width,
    )


def _y(rate: float) -> float:
    return round(BAND_HEIGHT * (1 - rate), 1)
