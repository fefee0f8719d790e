"""The geometry of the context chart. The template draws it, so that all text is escaped there."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shadowloop.analytics.display.cells import version_name
from shadowloop.analytics.queries import Row

WIDTH, HEIGHT = 900, 250
MOST_LINES = 6


@dataclass(frozen=True)
class Line:
    """`median` and `tail` are SVG point lists."""

    name: str
    median: str
    tail: str


@dataclass(frozen=True)
class Chart:
    lines: Sequence[Line]
    x_ticks: Sequence[tuple[float, int]]
    y_ticks: Sequence[tuple[float, int]]
    width: int = WIDTH
    height: int = HEIGHT


def context_chart(context_by_step: Sequence[Row]) -> Chart:
    versions: dict[str, list[Row]] = defaultdict(list)
    for row in context_by_step:
        versions[version_name(row)].append(row)
    busiest = sorted(versions.items(), key=lambda entry: -entry[1][0]["steps"])[:MOST_LINES]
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
            Line(name, points(rows, "p50_tokens"), points(rows, "p95_tokens"))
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
