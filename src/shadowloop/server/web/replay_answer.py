"""A replay's scores as the API and `--json` give them."""

from dataclasses import dataclass

from shadowloop.server.report import standing
from shadowloop.server.scores.scoreboard import Scoreboard


@dataclass(frozen=True)
class ReplayAnswer(Scoreboard):
    """`status` is what the command's exit code says, and `headline` is why."""

    status: standing.Status
    headline: str


def answer(board: Scoreboard) -> ReplayAnswer:
    status, headline = standing.overall(board), standing.headline(board)
    return ReplayAnswer(**vars(board), status=status, headline=headline)
