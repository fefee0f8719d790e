"""The summary of a replay in words: whether its thresholds hold, and which candidate leads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from shadowloop.records.errors import counted
from shadowloop.records.prices import cost_clause
from shadowloop.server.analytics import cells
from shadowloop.server.facts.suites import Split
from shadowloop.server.scores.scoreboard import (
    CandidateScores,
    ReplaySummary,
    Scoreboard,
    ScoreDifference,
    ThresholdCheck,
)

Status = Literal["fail", "undecided", "pass", "unchecked"]
_WORST_FIRST: tuple[Status, ...] = ("fail", "undecided", "pass", "unchecked")
_MAX_NAMED = 3


def check_status(check: ThresholdCheck, scored: CandidateScores) -> Status:
    """Return one threshold's status, which is undecided while trials are unfinished."""
    if scored.unfinished or check.value is None:
        return "undecided"
    return "pass" if check.passed else "fail"


def status(scored: CandidateScores) -> Status:
    """Return a candidate's status, which is the worst of its thresholds'."""
    if scored.unfinished:
        return "undecided"
    return _worst(check_status(check, scored) for check in scored.checks)


def overall(board: Scoreboard) -> Status:
    """Return the replay's status, which is the worst of its candidates'."""
    return _worst(map(status, board.candidates))


def _worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=_WORST_FIRST.index, default="unchecked")


def headline(board: Scoreboard) -> str:
    """Return the clause that follows the word that `overall` gives."""
    answer = overall(board)
    names = list(
        dict.fromkeys(scored.candidate for scored in board.candidates if status(scored) == answer)
    )
    is_one = len(names) == 1
    if answer == "fail":
        return f"{_listed(names)} {'misses' if is_one else 'miss'} a threshold"
    if answer == "pass":
        return f"{_listed(names)} {'meets' if is_one else 'meet'} every threshold"
    if answer == "unchecked":
        return "no thresholds are set"
    if board.replay.is_finished:
        return f"a threshold has no data for {_listed(names)}"
    left = board.replay.planned - board.replay.finished
    return f"{left:,} of {counted(board.replay.planned, 'trial')} did not finish"


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMED:
        return counted(len(names), "candidate")
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def of_split(board: Scoreboard, split: Split) -> list[CandidateScores]:
    """Return the candidates of one split, the best first."""
    return [scored for scored in board.candidates if scored.split == split]


def who(scored: CandidateScores) -> str:
    """Return a candidate's name, with its split unless that is the main one."""
    return scored.candidate if scored.split == "main" else f"{scored.candidate} (holdout)"


def lead(board: Scoreboard) -> str:
    """Return a sentence on who has the highest total, and whether that is more than chance."""
    split = board.splits[0]
    ranked = [
        scored for scored in of_split(board, split) if scored.scores["total"].value is not None
    ]
    if not ranked:
        return "There is nothing to score yet."
    best, total = ranked[0].candidate, cells.percent(ranked[0].scores["total"].value)
    if len(ranked) == 1:
        return f"{best} has a total of {total}."
    ahead_of = {
        gap.second
        for gap in board.differences
        if (gap.split, gap.score, gap.first, gap.better) == (split, "total", best, best)
    }
    tied = [scored.candidate for scored in ranked[1:] if scored.candidate not in ahead_of]
    if tied:
        return f"{best} has a total of {total}, which cannot be told from that of {_listed(tied)}."
    others = ranked[1].candidate if len(ranked) == 2 else "every other candidate"
    return f"{best} has the highest total, {total}, and is ahead of {others} by more than chance."


def reasons(board: Scoreboard) -> Iterator[tuple[Status, str, Sequence[str]]]:
    """Yield the status, the name and the reasons of each candidate that has thresholds."""
    for scored in worst_first(board):
        if status(scored) != "unchecked":
            yield status(scored), who(scored), scored.reasons


def worst_first(board: Scoreboard) -> list[CandidateScores]:
    """Return the candidates sorted by status, those that fail first."""
    return sorted(board.candidates, key=lambda scored: _WORST_FIRST.index(status(scored)))


def scope(replay: ReplaySummary) -> str:
    """Return a sentence on the replay's size and cost."""
    return (
        f"Replay of {replay.suite} for {replay.agent}: {counted(replay.finished, 'trial')} of"
        f" {counted(len(replay.candidates), 'candidate')} under"
        f" {counted(len(replay.conditions), 'condition')}, {_cost(replay)}."
    )


def _cost(replay: ReplaySummary) -> str:
    if not replay.is_estimate:
        return f"for {cells.dollars(replay.charged_usd)}"
    if replay.charged_usd is None:
        return "at an unknown cost"
    return cost_clause(replay.charged_usd, is_estimate=True).removeprefix(", ")


def margin(difference: ScoreDifference) -> str:
    """Return the better candidate's lead in points, with its interval."""
    ends = (difference.value, difference.low, difference.high)
    value, *bounds = (abs(100 * (end or 0)) for end in ends)
    return f"{value:.1f} points ({min(bounds):.1f} to {max(bounds):.1f})"
