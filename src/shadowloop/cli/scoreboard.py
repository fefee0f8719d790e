"""A replay's scores in the terminal and in files, and the exit status that they come to."""

import logging
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from shadowloop.analytics.display import scores, standing
from shadowloop.analytics.scores.reading import read_scores
from shadowloop.analytics.scores.scoreboard import Scoreboard
from shadowloop.assembly.derived import Derived
from shadowloop.cli.junit import junit_xml
from shadowloop.cli.markdown import markdown_summary
from shadowloop.cli.terminal import Printer
from shadowloop.cli.terminal_log import printable_json
from shadowloop.web.page import render_replay
from shadowloop.web.replay_answer import ReplayAnswer, answer

log = logging.getLogger("shadowloop")

EXIT_STATUS = {"pass": 0, "unchecked": 0, "fail": 1, "undecided": 3}
_COLOURS = {"pass": "green", "unchecked": "cyan", "fail": "red", "undecided": "yellow"}
_MOST_FAILING = 8
_NARROW, _TITLE_WIDTH, _SCORE_WIDTH = 110, 20, 30  # characters


def present(
    derived: Derived,
    replay_id: str | None,
    *,
    agent: str | None = None,
    as_json: bool = False,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> int:
    """Gives the exit status. With no id, it is of the newest replay."""
    board = read_scores(derived, replay_id, agent)
    # The files come first, since a reader of the terminal's text may stop halfway.
    if junit:
        junit.write_bytes(junit_xml(board))
    if markdown:
        markdown.write_text(markdown_summary(board), encoding="utf-8")
    if html:
        html.write_text(render_replay(board), encoding="utf-8")
    if as_json:
        print(printable_json(TypeAdapter(ReplayAnswer).dump_json(answer(board), indent=2).decode()))
    else:
        _ScoresPrinter().print(board)
    for path in filter(None, (junit, markdown, html)):
        log.info("wrote %s", path)
    return EXIT_STATUS[standing.overall(board)]


class _ScoresPrinter(Printer):
    def print(self, board: Scoreboard) -> None:
        overall = standing.overall(board)
        self._say(f"{overall}: {standing.headline(board)}", f"bold {_COLOURS[overall]}")
        for status, name, reasons in standing.reasons(board):
            self._lines((f"  - {name}: {reason}" for reason in reasons), _COLOURS[status])
        self._say(standing.lead(board))
        self._say(f"{standing.scope(board.replay)}\n", "dim")
        width = self._console.width
        abreast = max((width - _TITLE_WIDTH) // _SCORE_WIDTH, 1)
        for split in board.splits:
            ranked = standing.of_split(board, split)
            if split == "holdout":
                self._say("Held-out cases\n", "bold underline")
            self._table(scores.ranking(ranked, is_narrow=width < _NARROW))
            for table in scores.evidence(board, split, _MOST_FAILING, abreast):
                self._table(table)
        self._table(scores.screened_out(board))
        self._lines((f"Note: {note}" for note in board.notes), "yellow")
        more = f"Replay {board.replay.replay_id}. --html has the charts and the definitions."
        self._lines((scores.left_out(board.candidates), more), "dim")

    def _lines(self, lines: Iterable[str], style: str) -> None:
        for line in filter(None, lines):
            self._say(line, style)
