"""Tables and curves of a replay's scores, for the terminal, Markdown and the web pages.

A table's row may have `filters`, which map a column's title to the search for the trials behind
that cell. `ranked` is always the candidates of one split, the best first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from shadowloop.records.faults import FaultOutcome
from shadowloop.server.analytics import cells
from shadowloop.server.analytics.cells import Column, DisplayTable
from shadowloop.server.analytics.queries import Row
from shadowloop.server.facts.suites import Split
from shadowloop.server.report import replay_summary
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
_CONDITION_KINDS: Mapping[str, tuple[str, ...]] = {
    "total": (),
    "robustness": INPUT_CHANGES,
    **{kind: (kind,) for kind in INPUT_CHANGES},
    **dict.fromkeys(("tolerance", "graceful_degradation", "recovery"), ("faults",)),
    "long_sessions": ("long",),
    **dict.fromkeys(("load", "isolation", "slowdown"), ("load",)),
}


OUTCOMES: dict[FaultOutcome, str] = {
    "recovered": "recovered",
    "escalated": "escalated",
    "gave_up": "gave up honestly",
    "looped": "looped",
    "crashed": "crashed",
    "false_success": "claimed success falsely",
}
_CANDIDATES_PER_TABLE = 4
_MAX_DIFFERENCES = 12
_RANKED_BY = {
    "total": "total",
    "accuracy": "accuracy",
    "cost_usd": "cost a trial",
    "latency_s": "latency a turn",
}
Ranked = Sequence[CandidateScores]
_Cells = dict[str, tuple[str, Filters]]
"""One candidate's cells, by the label of the row."""


_FiltersAt = Callable[[scoreboard.ScorePoint], Filters]


def of_candidate(scored: CandidateScores, /, **more: object) -> Filters:
    """Return the filters that find one candidate's trials."""
    return {"candidate": scored.candidate, "split": scored.split, **more}


def of_score(scored: CandidateScores, name: str) -> Filters:
    """Return the filters that find the trials behind one score."""
    return of_candidate(scored, kind=_CONDITION_KINDS.get(name, ("clean",)))


def writer(unit: str) -> Callable[[float | None], str]:
    """Return the function that formats a value in this unit."""
    if unit == "times":
        return lambda value: cells.UNKNOWN if value is None else f"{value:.2f}x"
    return {"share": cells.percent, "usd": cells.dollars, "seconds": cells.seconds}[unit]


def tick_writer(unit: str) -> Callable[[float], str]:
    """Return the function that formats an axis's round values in this unit."""

    def written(value: float) -> str:
        whole, _, fraction = f"{value:,.9f}".rstrip("0").partition(".")
        if unit == "usd":
            return f"${whole}.{fraction:0<2}" if fraction else f"${whole}"
        return f"{whole}.{fraction} s" if fraction else f"{whole} s"

    return written


def value(estimate: Estimate) -> str:
    """Return an estimate's value as text in its unit."""
    return writer(estimate.unit if isinstance(estimate, CandidateScore) else "share")(
        estimate.value
    )


def interval(estimate: Estimate) -> str:
    """Return an estimate's interval as text, or an empty string if it has none."""
    if estimate.low is None or estimate.high is None:
        return ""
    if isinstance(estimate, CandidateScore) and estimate.unit != "share":
        return " to ".join(map(writer(estimate.unit), (estimate.low, estimate.high)))
    return f"{estimate.low * 100:.0f} to {estimate.high * 100:.0f}"


def with_interval(estimate: Estimate) -> str:
    """Return an estimate's value, followed by its interval in brackets."""
    return f"{value(estimate)} ({interval(estimate)})" if interval(estimate) else value(estimate)


def measured(ranked: Ranked) -> list[CandidateScore]:
    """Return the first candidate's scores, of those for which any candidate has a value."""
    return [
        score
        for name, score in ranked[0].scores.items()
        if any(scored.scores[name].value is not None for scored in ranked)
    ]


def left_out(ranked: Ranked) -> str:
    """Return a sentence on the weighted scores that no candidate has, or an empty string."""
    shown = {score.name for score in measured(ranked)}
    lacking = [
        score for score in ranked[0].scores.values() if score.weight and score.name not in shown
    ]
    names = ", ".join(score.title.lower() for score in lacking)
    return names and f"Not measured, and so not in the total: {names}."


def ranking(ranked: Ranked, *, is_narrow: bool = False) -> DisplayTable:
    """Return the table of candidates with their main scores."""

    def score(name: str, title: str) -> Column:
        show = with_interval if name == "total" and not is_narrow else value
        return Column(title, lambda row: show(row["scores"][name]))

    columns = [cells.text("candidate", "candidate")]
    if any(replay_summary.status(scored) != "unchecked" for scored in ranked):
        columns.append(cells.text("verdict", "status"))
    columns += (score(name, title) for name, title in _RANKED_BY.items())
    if len(ranked) > 1:
        columns.append(Column("Pareto front", lambda row: "yes" if row["on_front"] else "no"))
    benchmarks = dict.fromkeys(public.benchmark for scored in ranked for public in scored.public)
    columns += map(_benchmark, benchmarks)
    rows = [
        {
            **vars(scored),
            "status": replay_summary.status(scored),
            "filters": {title: of_score(scored, name) for name, title in _RANKED_BY.items()},
        }
        for scored in ranked
    ]
    return DisplayTable("Candidates", columns, rows)


def _benchmark(name: str) -> Column:
    def entered(row: Row) -> str:
        found = (f"{public.score:g}" for public in row["public"] if public.benchmark == name)
        return next(found, cells.UNKNOWN)

    return Column(f"{name} (public)", entered)


def _side_by_side(
    title: str,
    first: str,
    ranked: Ranked,
    cells_of: Callable[[CandidateScores], _Cells],
    per_table: int,
) -> Iterator[DisplayTable]:
    """Yield tables with a column for each candidate, and at most `per_table` candidates in each."""
    for start in range(0, len(ranked), per_table):
        by_candidate = {
            scored.candidate: cells_of(scored) for scored in ranked[start : start + per_table]
        }
        labels = dict.fromkeys(label for written in by_candidate.values() for label in written)
        columns = [_by_label(name, written) for name, written in by_candidate.items()]
        rows = [
            {
                "label": label,
                "filters": {
                    name: candidate_cells[label][1]
                    for name, candidate_cells in by_candidate.items()
                    if label in candidate_cells
                },
            }
            for label in labels
        ]
        yield DisplayTable(title, [cells.text(first, "label"), *columns], rows)


def _by_label(title: str, written: _Cells) -> Column:
    return Column(title, lambda row: written.get(row["label"], (cells.UNKNOWN,))[0])


def every_score(ranked: Ranked, per_table: int = _CANDIDATES_PER_TABLE) -> Iterator[DisplayTable]:
    """Yield tables of every measured score, with its interval."""
    titles = {
        score.name: score.title + (f" x{score.weight:g}" if score.weight not in (0, 1) else "")
        for score in measured(ranked)
    }
    return _side_by_side(
        "Scores, with 95% intervals",
        "score",
        ranked,
        lambda scored: {
            title: (with_interval(scored.scores[name]), of_score(scored, name))
            for name, title in titles.items()
        },
        per_table,
    )


def pass_k(ranked: Ranked, per_table: int = _CANDIDATES_PER_TABLE) -> Iterator[DisplayTable]:
    """Yield tables of pass^k."""

    def written(scored: CandidateScores) -> _Cells:
        """Return the cells for each k that is a power of two, and for the last."""
        shown = (
            point
            for point in scored.pass_k
            if int(point.x).bit_count() == 1 or point is scored.pass_k[-1]
        )
        clean = of_score(scored, "consistency")
        return {f"pass^{point.x:g}": (with_interval(point), clean) for point in shown}

    return _side_by_side(
        "The chance that k trials of a case all pass", "k", ranked, written, per_table
    )


def conditions(ranked: Ranked, per_table: int = _CANDIDATES_PER_TABLE) -> Iterator[DisplayTable]:
    """Yield tables of the pass rate under each condition."""

    def written(scored: CandidateScores) -> _Cells:
        found = scored.conditions if len(scored.conditions) > 1 else ()
        return {
            condition.name: (
                with_interval(condition.passed),
                of_candidate(scored, condition=condition.name),
            )
            for condition in found
        }

    return _side_by_side(
        "Trials that passed, by condition", "condition", ranked, written, per_table
    )


def outcomes(ranked: Ranked, per_table: int = _CANDIDATES_PER_TABLE) -> Iterator[DisplayTable]:
    """Yield tables of how the trials that met a fault ended."""
    met = [name for name in OUTCOMES if any(scored.outcomes[name] for scored in ranked)]
    return _side_by_side(
        "Trials that met a fault",
        "outcome",
        ranked,
        lambda scored: {
            OUTCOMES[name]: (cells.whole(scored.outcomes[name]), of_candidate(scored, outcome=name))
            for name in met
        },
        per_table,
    )


def differences(board: Scoreboard, split: Split) -> DisplayTable:
    """Return the differences that are beyond chance, with those of the totals first."""
    named = {scored.candidate: scored for scored in replay_summary.of_split(board, split)}
    significant = [
        difference
        for difference in board.differences
        if difference.split == split and difference.better is not None
    ]
    rows = []
    for difference in sorted(significant, key=lambda difference: difference.score != "total"):
        better, worse = named[difference.first], named[difference.second]
        if difference.better != difference.first:
            better, worse = worse, better
        rows.append(
            {
                "score": better.scores[difference.score].title,
                "better": better.candidate,
                "worse": worse.candidate,
                "margin": replay_summary.margin(difference),
                "filters": {
                    "better": of_score(better, difference.score),
                    "than": of_score(worse, difference.score),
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


def failing(ranked: Ranked, max_rows: int) -> DisplayTable:
    """Return the cases that fail most.

    They are taken from each candidate in turn, so that the worst one does not fill the table.
    """
    worst_first = (
        [
            {
                **vars(case),
                "candidate": scored.candidate,
                "filters": {
                    "failed": of_candidate(scored, case=case.case_id, condition=case.condition)
                },
            }
            for case in sorted(
                scored.failing, key=lambda case: (-case.failed, case.condition != "clean")
            )
        ]
        for scored in ranked
    )
    rows = [row for turn in zip_longest(*worst_first) for row in turn if row][:max_rows]
    ranks = {scored.candidate: place for place, scored in enumerate(ranked)}
    rows.sort(key=lambda row: ranks[row["candidate"]])
    columns = [
        cells.text("candidate", "candidate"),
        cells.text("case", "case_id"),
        cells.text("condition", "condition"),
        Column("failed", lambda row: f"{row['failed']:,} of {row['trials']:,}"),
        Column("why", lambda row: _truncate(next(iter(row["details"]), "")), is_text=True),
    ]
    total = sum(scored.failing_count for scored in ranked)
    caption = f"The worst {len(rows):,} of {total:,}." if total > len(rows) else ""
    return DisplayTable("The cases that fail most", columns, rows, caption)


def _truncate(text: str, max_length: int = 140) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_length else f"{line[: max_length - 3]}..."


def screened_out(board: Scoreboard) -> DisplayTable:
    """Return the table of the candidates that a public score kept out of the replay."""
    columns = [cells.text("candidate", "candidate"), cells.text("why", "reason")]
    return DisplayTable(
        "Screened out by a public score", columns, list(map(vars, board.screened_out))
    )


def evidence(
    board: Scoreboard, split: Split, most_failing: int, per_table: int = _CANDIDATES_PER_TABLE
) -> list[DisplayTable]:
    """Return the tables that follow the ranking, leaving out the empty ones."""
    ranked = replay_summary.of_split(board, split)
    tables = [
        *every_score(ranked, per_table),
        differences(board, split),
        *pass_k(ranked, per_table),
        *conditions(ranked, per_table),
        *outcomes(ranked, per_table),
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
    """Whether the candidate is off the Pareto front."""


@dataclass(frozen=True)
class Curves:
    """The data of one chart."""

    title: str
    axis: str
    caption: str
    points: Sequence[Sequence[CurvePoint]]
    """A row for every candidate, in the ranking's order. A row may be empty."""
    unit: str = "share"


def fronts(board: Scoreboard, split: Split) -> Iterator[Curves]:
    """Yield charts of accuracy against cost and against latency, where any candidate has those."""
    ranked = replay_summary.of_split(board, split)
    for name, title in (("cost_usd", "cost"), ("latency_s", "latency")):
        points = [_accuracy_against(scored, name) for scored in ranked]
        lacking = [
            scored.candidate
            for scored, candidate_points in zip(ranked, points, strict=True)
            if not candidate_points
        ]
        caption = f"Not known for {', '.join(lacking)}." if lacking else ""
        score = ranked[0].scores[name]
        if any(points):
            yield Curves(
                f"Accuracy against {title}", score.title.lower(), caption, points, score.unit
            )


def _accuracy_against(scored: CandidateScores, name: str) -> list[CurvePoint]:
    amount, accuracy = scored.scores[name], scored.scores["accuracy"]
    if amount.value is None or accuracy.value is None:
        return []
    filters = of_candidate(scored, kind="clean")
    at_name = value(amount)
    return [_point(scored, amount.value, at_name, accuracy, filters, not scored.on_front)]


def breakdowns(board: Scoreboard, split: Split) -> Iterator[Curves]:
    """Yield the charts that have at least two points, and that of probes if it has any."""
    ranked = replay_summary.of_split(board, split)
    for field, (title, axis, filters_at) in _BREAKDOWNS.items():
        points = [
            [
                _point(scored, at.x, at.label, at, of_candidate(scored, **filters_at(at)))
                for at in getattr(scored, field)
                if at.value is not None
            ]
            for scored in ranked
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
    """Return the filters for a label that is one turn, a range such as 10-14, or open as in 50+."""
    last = None if point.label.endswith("+") else point.label.rpartition("-")[2]
    return {"kind": "clean", "min_turn": int(point.x), "max_turn": last}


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
