"""A replay's scores as tables, for the terminal, Markdown and the pages alike.

A row's `filters` give, by a column's title, the trials that are behind that cell.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from shadowloop.analytics.display import cells, standing
from shadowloop.analytics.display.cells import Column, Table
from shadowloop.analytics.display.trial_filters import Filters, of_candidate, of_score
from shadowloop.analytics.queries import Row
from shadowloop.analytics.scores.scoreboard import CandidateScores, Estimate, Score, Scoreboard
from shadowloop.records.faults import FaultOutcome
from shadowloop.records.suites import Split

OUTCOMES: dict[FaultOutcome, str] = {
    "recovered": "recovered",
    "escalated": "escalated",
    "gave_up": "gave up honestly",
    "looped": "looped",
    "crashed": "crashed",
    "false_success": "claimed success falsely",
}
_ABREAST = 4  # candidates in one table
_MOST_DIFFERENCES = 12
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
    return writer(estimate.unit if isinstance(estimate, Score) else "share")(estimate.value)


def interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    if isinstance(estimate, Score) and estimate.unit != "share":
        return " to ".join(map(writer(estimate.unit), (estimate.low, estimate.high)))
    return f"{estimate.low * 100:.0f} to {estimate.high * 100:.0f}"


def with_interval(estimate: Estimate) -> str:
    return f"{value(estimate)} ({interval(estimate)})" if interval(estimate) else value(estimate)


def measured(ranked: Ranked) -> list[Score]:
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


def ranking(ranked: Ranked, *, is_narrow: bool = False) -> Table:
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
    return Table("Candidates", columns, rows)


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
) -> Iterator[Table]:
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
        yield Table(title, [cells.text(first, "label"), *columns], rows)


def _by_label(title: str, written: _Cells) -> Column:
    return Column(title, lambda row: written.get(row["label"], (cells.UNKNOWN,))[0])


def every_score(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[Table]:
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


def pass_k(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[Table]:
    def written(scored: CandidateScores) -> _Cells:
        """Each k that is a power of two, and the last."""
        shown = (p for p in scored.pass_k if int(p.x).bit_count() == 1 or p is scored.pass_k[-1])
        clean = of_score(scored, "consistency")
        return {f"pass^{point.x:g}": (with_interval(point), clean) for point in shown}

    return _side_by_side(
        "The chance that k trials of a case all pass", "k", ranked, written, abreast
    )


def conditions(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[Table]:
    def written(scored: CandidateScores) -> _Cells:
        found = scored.conditions if len(scored.conditions) > 1 else ()
        return {
            each.name: (with_interval(each.passed), of_candidate(scored, condition=each.name))
            for each in found
        }

    return _side_by_side("Trials that passed, by condition", "condition", ranked, written, abreast)


def outcomes(ranked: Ranked, abreast: int = _ABREAST) -> Iterator[Table]:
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


def differences(board: Scoreboard, split: Split) -> Table:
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
    more = len(rows) - _MOST_DIFFERENCES
    caption = f"The JSON has {more:,} more." if more > 0 else ""
    return Table("Differences beyond chance", columns, rows[:_MOST_DIFFERENCES], caption)


def failing(ranked: Ranked, most: int) -> Table:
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
    return Table("The cases that fail most", columns, rows, caption)


def _shortened(text: str, most: int = 140) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def screened_out(board: Scoreboard) -> Table:
    columns = [cells.text("candidate", "candidate"), cells.text("why", "reason")]
    return Table("Screened out by a public score", columns, list(map(vars, board.screened_out)))


def evidence(
    board: Scoreboard, split: Split, most_failing: int, abreast: int = _ABREAST
) -> list[Table]:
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
