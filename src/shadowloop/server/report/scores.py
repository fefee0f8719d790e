"""A replay's scores as tables and curves, for the terminal, Markdown and the pages alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from shadowloop.records.faults import FaultOutcome
from shadowloop.server.analytics import cells
from shadowloop.server.analytics.cells import Column, DisplayTable
from shadowloop.server.analytics.queries import Row
from shadowloop.server.facts.suites import Split
from shadowloop.server.report import standing
from shadowloop.server.scores import scoreboard
from shadowloop.server.scores.measures import INPUT_CHANGES
from shadowloop.server.scores.scoreboard import (
    CandidateScore,
    CandidateScores,
    Estimate,
    Scoreboard,
)

Filters = Mapping[str, object]

# Every other score is of the clean trials.
_KINDS: Mapping[str, tuple[str, ...]] = {
    "total": (),
    "robustness": INPUT_CHANGES,
    **{kind: (kind,) for kind in INPUT_CHANGES},
    **dict.fromkeys(("tolerance", "graceful_degradation", "recovery"), ("faults",)),
    "long_sessions": ("long",),
    **dict.fromkeys(("load", "isolation", "slowdown"), ("load",)),
}


def of_candidate(scored: CandidateScores, /, **more: object) -> Filters:
    return {"candidate": scored.candidate, "split": scored.split, **more}


def of_score(scored: CandidateScores, name: str) -> Filters:
    return of_candidate(scored, kind=_KINDS.get(name, ("clean",)))


# A replay's scores as tables, for the terminal, Markdown and the pages alike.
#
# A row's `filters` give, by a column's title, the trials that are behind that cell.


OUTCOMES: dict[FaultOutcome, str] = {
    "recovered": "recovered",
    "escalated": "escalated",
    "gave_up": "gave up honestly",
    "looped": "looped",
    "crashed": "crashed",
    "false_success": "claimed success falsely",
}
_ABREAST = 4  # candidates in one table
_MAX_DIFFERENCES = 12
_RANKED_BY = {
    "total": "total",
    "accuracy": "accuracy",
    "cost_usd": "cost a trial",
    "latency_s": "latency a turn",
}
Ranked = Sequence[CandidateScores]
_Cells = dict[str, tuple[str, Filters]]  # one candidate's, by the label of the row


def writer(unit: str) -> Callable[[float | None], str]:
    """How a value in that unit is written."""
    if unit == "times":
        return lambda value: cells.UNKNOWN if value is None else f"{value:.2f}x"
    return {"share": cells.percent, "usd": cells.dollars, "seconds": cells.seconds}[unit]


def tick_writer(unit: str) -> Callable[[float], str]:
    """For an axis, whose values are round."""

    def written(value: float) -> str:
        whole, _, fraction = f"{value:,.9f}".rstrip("0").partition(".")
        if unit == "usd":
            return f"${whole}.{fraction:0<2}" if fraction else f"${whole}"
        return f"{whole}.{fraction} s" if fraction else f"{whole} s"

    return written


def value(estimate: Estimate) -> str:
    return writer(estimate.unit if isinstance(estimate, CandidateScore) else "share")(
        estimate.value
    )


def interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    if isinstance(estimate, CandidateScore) and estimate.unit != "share":
        return " to ".join(map(writer(estimate.unit), (estimate.low, estimate.high)))
    return f"{estimate.low * 100:.0f} to {estimate.high * 100:.0f}"


def with_interval(estimate: Estimate) -> str:
    return f"{value(estimate)} ({interval(estimate)})" if interval(estimate) else value(estimate)


def measured(ranked: Ranked) -> list[CandidateScore]:
    """The first candidate's, of the scores that any has a value of."""
    return [
        score
        for name, score in ranked[0].scores.items()
        if any(each.scores[name].value is not None for each in ranked)
    ]


def left_out(ranked: Ranked) -> str:
    """A sentence on the weighted scores that no candidate has, or nothing."""
    shown = {score.name for score in measured(ranked)}
    lacking = [each for each in ranked[0].scores.values() if each.weight and each.name not in shown]
    names = ", ".join(each.title.lower() for each in lacking)
    return names and f"Not measured, and so not in the total: {names}."


def ranking(ranked: Ranked, *, is_narrow: bool = False) -> DisplayTable:
    def score(name: str, title: str) -> Column:
        show = with_interval if name == "total" and not is_narrow else value
        return Column(title, lambda row: show(row["scores"][name]))

    columns = [cells.text("candidate", "candidate")]
    if any(standing.status(each) != "unchecked" for each in ranked):
        columns.append(cells.text("verdict", "status"))
    columns += (score(name, title) for name, title in _RANKED_BY.items())
    if len(ranked) > 1:
        columns.append(Column("Pareto front", lambda row: "yes" if row["on_front"] else "no"))
    benchmarks = dict.fromkeys(public.benchmark for each in ranked for public in each.public)
    columns += map(_benchmark, benchmarks)
    rows = [
        {
            **vars(each),
            "status": standing.status(each),
            "filters": {title: of_score(each, name) for name, title in _RANKED_BY.items()},
        }
        for each in ranked
    ]
    return DisplayTable("Candidates", columns, rows)


def _benchmark(name: str) -> Column:
    def entered(row: Row) -> str:
        found = (f"{each.score:g}" for each in row["public"] if each.benchmark == name)
        return next(found, cells.UNKNOWN)

    return Column(f"{name} (public)", entered)


def _side_by_side(
    title: str,
    first: str,
    ranked: Ranked,
    cells_of: Callable[[CandidateScores], _Cells],
    abreast: int,
) -> Iterator[DisplayTable]:
    """A column for each candidate, and as many tables as that takes."""
    for start in range(0, len(ranked), abreast):
        own = {each.candidate: cells_of(each) for each in ranked[start : start + abreast]}
        labels = dict.fromkeys(label for written in own.values() for label in written)
        columns = [_by_label(name, written) for name, written in own.items()]
        rows = [
            {
                "label": label,
                "filters": {name: its[label][1] for name, its in own.items() if label in its},
            }
            for label in labels
        ]
        yield DisplayTable(title, [cells.text(first, "label"), *columns], rows)


def _by_label(title: str, written: _Cells) -> Column:
    return Column(title, lambda row: written.get(row["label"], (cells.UNKNOWN,))[0])


def every_score(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[DisplayTable]:
    titles = {
        score.name: score.title + (f" x{score.weight:g}" if score.weight not in (0, 1) else "")
        for score in measured(ranked)
    }
    return _side_by_side(
        "Scores, with 95% intervals",
        "score",
        ranked,
        lambda each: {
            title: (with_interval(each.scores[name]), of_score(each, name))
            for name, title in titles.items()
        },
        abreast,
    )


def pass_k(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[DisplayTable]:
    def written(scored: CandidateScores) -> _Cells:
        """Each k that is a power of two, and the last."""
        shown = (p for p in scored.pass_k if int(p.x).bit_count() == 1 or p is scored.pass_k[-1])
        clean = of_score(scored, "consistency")
        return {f"pass^{point.x:g}": (with_interval(point), clean) for point in shown}

    return _side_by_side(
        "The chance that k trials of a case all pass", "k", ranked, written, abreast
    )


def conditions(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[DisplayTable]:
    def written(scored: CandidateScores) -> _Cells:
        found = scored.conditions if len(scored.conditions) > 1 else ()
        return {
            each.name: (with_interval(each.passed), of_candidate(scored, condition=each.name))
            for each in found
        }

    return _side_by_side("Trials that passed, by condition", "condition", ranked, written, abreast)


def outcomes(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[DisplayTable]:
    met = [name for name in OUTCOMES if any(each.outcomes[name] for each in ranked)]
    return _side_by_side(
        "Trials that met a fault",
        "outcome",
        ranked,
        lambda each: {
            OUTCOMES[name]: (cells.whole(each.outcomes[name]), of_candidate(each, outcome=name))
            for name in met
        },
        abreast,
    )


def differences(board: Scoreboard, split: Split) -> DisplayTable:
    """Those of the totals come first."""
    named = {each.candidate: each for each in standing.of_split(board, split)}
    found = [each for each in board.differences if each.split == split and each.better is not None]
    rows = []
    for each in sorted(found, key=lambda each: each.score != "total"):
        better, worse = named[each.first], named[each.second]
        if each.better != each.first:
            better, worse = worse, better
        rows.append(
            {
                "score": better.scores[each.score].title,
                "better": better.candidate,
                "worse": worse.candidate,
                "margin": standing.margin(each),
                "filters": {
                    "better": of_score(better, each.score),
                    "than": of_score(worse, each.score),
                },
            }
        )
    columns = [
        cells.text("score", "score"),
        cells.text("better", "better"),
        cells.text("than", "worse"),
        Column("by", lambda row: str(row["margin"])),
    ]
    more = len(rows) - _MAX_DIFFERENCES
    caption = f"The JSON has {more:,} more." if more > 0 else ""
    return DisplayTable("Differences beyond chance", columns, rows[:_MAX_DIFFERENCES], caption)


def failing(ranked: Ranked, most: int) -> DisplayTable:
    """The candidates take turns, so that the worst one does not fill the table."""
    worst_first = (
        [
            {
                **vars(case),
                "candidate": each.candidate,
                "filters": {
                    "failed": of_candidate(each, case=case.case_id, condition=case.condition)
                },
            }
            for case in sorted(each.failing, key=lambda c: (-c.failed, c.condition != "clean"))
        ]
        for each in ranked
    )
    rows = [row for turn in zip_longest(*worst_first) for row in turn if row][:most]
    places = {each.candidate: place for place, each in enumerate(ranked)}
    rows.sort(key=lambda row: places[row["candidate"]])
    columns = [
        cells.text("candidate", "candidate"),
        cells.text("case", "case_id"),
        cells.text("condition", "condition"),
        Column("failed", lambda row: f"{row['failed']:,} of {row['trials']:,}"),
        Column("why", lambda row: _shortened(next(iter(row["details"]), "")), is_text=True),
    ]
    every = sum(each.failing_count for each in ranked)
    caption = f"The worst {len(rows):,} of {every:,}." if every > len(rows) else ""
    return DisplayTable("The cases that fail most", columns, rows, caption)


def _shortened(text: str, most: int = 140) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def screened_out(board: Scoreboard) -> DisplayTable:
    columns = [cells.text("candidate", "candidate"), cells.text("why", "reason")]
    return DisplayTable(
        "Screened out by a public score", columns, list(map(vars, board.screened_out))
    )


def evidence(
    board: Scoreboard, split: Split, most_failing: int, abreast: int = _ABREAST
) -> list[DisplayTable]:
    """What follows the ranking. None of these is empty."""
    ranked = standing.of_split(board, split)
    tables = [
        *every_score(ranked, abreast),
        differences(board, split),
        *pass_k(ranked, abreast),
        *conditions(ranked, abreast),
        *outcomes(ranked, abreast),
        failing(ranked, most_failing),
    ]
    return [table for table in tables if table.rows]


@dataclass(frozen=True)
class CurvePoint:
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
    points: Sequence[Sequence[CurvePoint]]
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


def _against(scored: CandidateScores, name: str) -> list[CurvePoint]:
    amount, accuracy = scored.scores[name], scored.scores["accuracy"]
    if amount.value is None or accuracy.value is None:
        return []
    filters = of_candidate(scored, kind="clean")
    at_name = value(amount)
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
) -> CurvePoint:
    value = share.value or 0.0
    low, high = (value if end is None else end for end in (share.low, share.high))
    written = with_interval(share)
    return CurvePoint(scored.candidate, at, at_name, value, low, high, written, filters, is_beaten)


def _at_rate(point: scoreboard.ScorePoint) -> Filters:
    return {"kind": "faults", "level": point.x} if point.x else {"kind": "clean"}


def _at_turn(point: scoreboard.ScorePoint) -> Filters:
    """The label is one turn, a range such as 10-14, or open as in 50+."""
    last = None if point.label.endswith("+") else point.label.rpartition("-")[2]
    return {"kind": "clean", "min_turn": int(point.x), "max_turn": last}


_FiltersAt = Callable[[scoreboard.ScorePoint], Filters]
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
