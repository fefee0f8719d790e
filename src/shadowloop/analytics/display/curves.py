"""What a replay's charts show: a row of points for each candidate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from shadowloop.analytics.display import scores, standing
from shadowloop.analytics.display.trial_filters import Filters, of_candidate
from shadowloop.analytics.scores import scoreboard
from shadowloop.analytics.scores.scoreboard import CandidateScores, Estimate, Scoreboard
from shadowloop.records.suites import Split


@dataclass(frozen=True)
class Point:
    """A share with its interval. `filters` find the trials behind it."""

    candidate: str
    at: float
    at_name: str
    value: float
    low: float
    high: float
    written: str
    filters: Filters
    is_beaten: bool = False


@dataclass(frozen=True)
class Curves:
    """`points` has a row for every candidate, in the ranking's order. A row may be empty."""

    title: str
    axis: str
    caption: str
    points: Sequence[Sequence[Point]]
    unit: str = "share"


def fronts(board: Scoreboard, split: Split) -> Iterator[Curves]:
    """Accuracy against cost, and against latency, where any candidate has those."""
    ranked = standing.of_split(board, split)
    for name, title in (("cost_usd", "cost"), ("latency_s", "latency")):
        points = [_against(each, name) for each in ranked]
        lacking = [each.candidate for each, own in zip(ranked, points, strict=True) if not own]
        caption = f"Not known for {', '.join(lacking)}." if lacking else ""
        score = ranked[0].scores[name]
        if any(points):
            yield Curves(
                f"Accuracy against {title}", score.title.lower(), caption, points, score.unit
            )


def _against(scored: CandidateScores, name: str) -> list[Point]:
    amount, accuracy = scored.scores[name], scored.scores["accuracy"]
    if amount.value is None or accuracy.value is None:
        return []
    filters = of_candidate(scored, kind="clean")
    at_name = scores.value(amount)
    return [_point(scored, amount.value, at_name, accuracy, filters, not scored.on_front)]


def breakdowns(board: Scoreboard, split: Split) -> Iterator[Curves]:
    """Those with two places or more, and the probes with any."""
    ranked = standing.of_split(board, split)
    for field, (title, axis, filters_at) in _BREAKDOWNS.items():
        points = [
            [
                _point(each, at.x, at.label, at, of_candidate(each, **filters_at(at)))
                for at in getattr(each, field)
                if at.value is not None
            ]
            for each in ranked
        ]
        if max(map(len, points)) >= (1 if field == "probes_by_steps" else 2):
            yield Curves(title, axis, board.definitions[field], points)


def _point(
    scored: CandidateScores,
    at: float,
    at_name: str,
    share: Estimate,
    filters: Filters,
    is_beaten: bool = False,
) -> Point:
    value = share.value or 0.0
    low, high = (value if end is None else end for end in (share.low, share.high))
    written = scores.with_interval(share)
    return Point(scored.candidate, at, at_name, value, low, high, written, filters, is_beaten)


def _at_rate(point: scoreboard.Point) -> Filters:
    return {"kind": "faults", "level": point.x} if point.x else {"kind": "clean"}


def _at_turn(point: scoreboard.Point) -> Filters:
    """The label is one turn, a range such as 10-14, or open as in 50+."""
    last = None if point.label.endswith("+") else point.label.rpartition("-")[2]
    return {"kind": "clean", "min_turn": int(point.x), "max_turn": last}


_FiltersAt = Callable[[scoreboard.Point], Filters]
_BREAKDOWNS: Mapping[str, tuple[str, str, _FiltersAt]] = {
    "pass_k": ("pass^k", "k", lambda _: {"kind": "clean"}),
    "by_fault_rate": ("Tolerance as faults rise", "fault rate", _at_rate),
    "by_turn": ("Accuracy by turn", "turn", _at_turn),
    "probes_by_steps": (
        "Recall in long sessions",
        "steps before the probe",
        lambda _: {"kind": "long"},
    ),
}
