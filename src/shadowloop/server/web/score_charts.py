"""The geometry of a replay's charts. The template draws them, so that all text is escaped there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shadowloop.server.report.scores import CurvePoint, Curves

WIDTH, HEIGHT = 480, 200
_WIDEST_GAP = 7  # between the candidates' marks at one place
_MAX_TICKS = 10
_LETTER_WIDTH, _LINE_HEIGHT = 6.8, 14
_LONGEST_LABEL = 22
_FLOORS = (0.9, 0.75, 0.5, 0.0)  # where the front's axis may start, to spread close accuracies

Ticks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    top: float
    bottom: float
    point: CurvePoint


@dataclass(frozen=True)
class Label:
    """A candidate's name, from its left end."""

    text: str
    x: float
    y: float

    @property
    def right(self) -> float:
        return self.x + len(self.text) * _LETTER_WIDTH

    def overlaps(self, other: "Label") -> bool:
        is_level = abs(self.y - other.y) < _LINE_HEIGHT
        return is_level and self.x < other.right and other.x < self.right


@dataclass(frozen=True)
class Series:
    """`place` is the candidate's among all, which gives it one colour in every chart."""

    place: int
    marks: Sequence[Mark]
    label: Label | None = None

    @property
    def line(self) -> str:
        return " ".join(f"{mark.x},{mark.y}" for mark in self.marks)


@dataclass(frozen=True)
class Plot:
    """`front` is an SVG path."""

    series: Sequence[Series]
    x_ticks: Ticks
    y_ticks: Ticks
    front: str = ""
    width: int = WIDTH
    height: int = HEIGHT


def line_plot(curves: Curves) -> Plot:
    """The places are evenly spaced, and the candidates stand side by side at each."""
    names = dict(sorted({(each.at, each.at_name) for own in curves.points for each in own}))
    band = WIDTH / max(len(names), 1)
    centres = {at: (index + 0.5) * band for index, at in enumerate(names)}
    count = len(curves.points)
    gap = min(_WIDEST_GAP, 0.6 * band / max(count, 1))
    series = [
        Series(place, [_mark(centres[p.at] + (place - (count - 1) / 2) * gap, p) for p in own])
        for place, own in enumerate(curves.points)
    ]
    ticks = [(round(centres[at], 1), name) for at, name in names.items()]
    return Plot(series, ticks[:: max(math.ceil(len(ticks) / _MAX_TICKS), 1)], _y_ticks(0))


def scatter_plot(curves: Curves, show: Callable[[float], str]) -> Plot:
    """A named mark for each candidate, and the steps of the best accuracy that a price buys."""
    placed = [(place, own[0]) for place, own in enumerate(curves.points) if own]
    values = _round_values(max((point.at for _, point in placed), default=0))
    lowest = min((point.low for _, point in placed), default=0)
    floor = next(each for each in _FLOORS if each <= max(lowest, 0))
    marks = {place: _mark(point.at / values[-1] * WIDTH, point, floor) for place, point in placed}
    taken = [Label("o", mark.x - _LETTER_WIDTH / 2, mark.y + 4) for mark in marks.values()]
    series = []
    for place, mark in marks.items():
        taken.append(_free_label(mark, taken))
        series.append(Series(place, [mark], taken[-1]))
    ticks = [(round(value / values[-1] * WIDTH, 1), show(value)) for value in values]
    return Plot(series, ticks, _y_ticks(floor), _steps(list(marks.values())))


def _y_ticks(floor: float) -> Ticks:
    return [(HEIGHT * (1 - part / 5), f"{floor + (1 - floor) * part / 5:.0%}") for part in range(6)]


def _mark(x: float, point: CurvePoint, floor: float = 0) -> Mark:
    y, top, bottom = (
        round(HEIGHT * (1 - each) / (1 - floor), 1) for each in (point.value, point.high, point.low)
    )
    return Mark(round(x, 1), y, top, bottom, point)


def _round_values(largest: float) -> list[float]:
    """From 0 to past `largest`, in at most five steps."""
    largest = largest * 1.05 or 1
    magnitude = 10.0 ** math.floor(math.log10(largest / 5))
    gap = next(magnitude * each for each in (1, 2, 5, 10, 20) if largest <= 5 * magnitude * each)
    return [gap * index for index in range(math.ceil(largest / gap) + 1)]


def _free_label(mark: Mark, taken: Sequence[Label]) -> Label:
    name = mark.point.candidate
    text = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"
    lines = sorted(range(-12, 13), key=abs)
    tried = [
        Label(text, round(x, 1), mark.y + 4 + line * _LINE_HEIGHT)
        for line in lines
        for x in (mark.x + 10, mark.x - 10 - len(text) * _LETTER_WIDTH)
    ]
    inside = [each for each in tried if each.x >= 0 and each.right <= WIDTH]
    inside = [each for each in inside if 0 <= each.y <= HEIGHT + 4]
    return next((each for each in inside if not any(map(each.overlaps, taken))), inside[0])


def _steps(marks: Sequence[Mark]) -> str:
    path, best = "", math.inf
    for mark in sorted(marks, key=lambda mark: (mark.x, mark.y)):
        if mark.y < best:
            path += f"H{mark.x}V{mark.y}" if path else f"M{mark.x} {mark.y}"
            best = mark.y
    return path and f"{path}H{WIDTH}"
