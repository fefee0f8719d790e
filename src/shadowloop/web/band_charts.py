"""The geometry of a rate by band, with its intervals. The template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shadowloop.analytics.display import loops
from shadowloop.analytics.queries import Row

HEIGHT = 200
_WIDEST_GAP = 14  # between the slices' marks in one band
_MOST_SERIES = 4
_FEW = 10  # a mark of fewer tasks is drawn faintly


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    top: float
    bottom: float
    is_faint: bool
    title: str
    row: Row  # the band with its slice, from which a link is made


@dataclass(frozen=True)
class Series:
    """`implied` is an SVG point list."""

    name: str
    marks: Sequence[Mark]
    implied: str


@dataclass(frozen=True)
class BandChart:
    series: Sequence[Series]
    bands: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    is_partial: bool
    width: int
    height: int = HEIGHT


def band_chart(
    figures: Row, key: str, rate: str, name_of: Callable[[Row], str], width: int
) -> BandChart:
    """`key` names the slices' list of bands, and `rate` what is drawn of each."""
    shown = [part for part in figures["slices"] if part[key]]
    if is_partial := len(shown) > _MOST_SERIES:
        shown = [figures["overall"], *shown[: _MOST_SERIES - 1]]
    edges = {name_of(band): band["least"] for part in shown for band in part[key]}
    names = sorted(edges, key=lambda name: math.inf if edges[name] is None else edges[name])
    band_width = width / max(len(names), 1)
    centres = {name: round((index + 0.5) * band_width, 1) for index, name in enumerate(names)}
    gap = min(_WIDEST_GAP, 0.7 * band_width / max(len(shown), 1))

    def series(index: int, part: Row) -> Series:
        name, marks, implied = loops.slice_name(part), [], []
        for band in part[key]:
            x = round(centres[name_of(band)] + (index - (len(shown) - 1) / 2) * gap, 1)
            found = band[rate]
            title = f"{name}, {name_of(band)}: {rate} {loops.share_and_interval(found)}"
            y, top, bottom = (_y(found[end]) for end in ("rate", "high", "low"))
            marks.append(Mark(x, y, top, bottom, found["total"] < _FEW, title, {**part, **band}))
            if band.get("implied") is not None:
                implied.append(f"{x},{_y(band['implied'])}")
        return Series(name, marks, " ".join(implied))

    return BandChart(
        series=[series(index, part) for index, part in enumerate(shown)],
        bands=[(x, name) for name, x in centres.items()],
        y_ticks=[(_y(quarter / 4), f"{quarter / 4:.0%}") for quarter in range(5)],
        is_partial=is_partial,
        width=width,
    )


def _y(rate: float) -> float:
    return round(HEIGHT * (1 - rate), 1)
