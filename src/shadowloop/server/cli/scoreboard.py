"""A replay's scores in the terminal, as JUnit XML and as Markdown."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic import TypeAdapter

from shadowloop.server.analytics.cells import DisplayTable
from shadowloop.server.cli.options import printable, printable_json
from shadowloop.server.cli.terminal import Printer
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report import scores, standing
from shadowloop.server.scores.query import read_scores
from shadowloop.server.scores.scoreboard import CandidateScores, Scoreboard
from shadowloop.server.web.pages import render_replay
from shadowloop.server.web.replay_answer import ReplayAnswer, answer

# XML 1.0 has no way to write these, nor the control characters that `printable` spells out.
_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_RESULTS = {"fail": "failure", "undecided": "error"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error"}


def junit_xml(board: Scoreboard) -> bytes:
    """A suite for each candidate and split, and in it a test for each threshold."""
    root = Element("testsuites", name=_text(f"shadowloop replay of {board.replay.suite}"))
    root.extend(_suite(board, each) for each in board.candidates)
    _count(root)
    indent(root)
    written: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return written + b"\n"


def _suite(board: Scoreboard, scored: CandidateScores) -> Element:
    replay = board.replay
    name = _text(f"{replay.agent}.{standing.who(scored)}")
    started = f"{replay.started_at:%Y-%m-%dT%H:%M:%S}"
    suite = Element("testsuite", name=name, timestamp=started, skipped="0")
    properties = SubElement(suite, "properties")
    SubElement(properties, "property", name="replay", value=replay.replay_id)
    for score in scores.measured([scored]):
        SubElement(properties, "property", name=score.name, value=f"{score.value:.6g}")
    for title, status, reason in _tests(scored):
        test = SubElement(suite, "testcase", classname=name, name=title, time="0")
        if status in _RESULTS:
            result = SubElement(test, _RESULTS[status], message=_text(reason), type=status)
            result.text = _text("\n".join((reason, *_failing(scored))))
        else:
            SubElement(test, "system-out").text = _text(reason)
    _count(suite)
    return suite


def _tests(scored: CandidateScores) -> Iterator[tuple[str, standing.Status, str]]:
    if scored.unfinished:
        yield "every trial finished", "undecided", scored.reasons[0]
    else:
        yield "every trial finished", "pass", f"{scored.trials:,} finished"
    for check in scored.checks:
        reason = f"so far {check.reason}" if scored.unfinished else check.reason
        yield check.name, standing.check_status(check, scored), reason


def _failing(scored: CandidateScores) -> Iterator[str]:
    for case in scored.failing:
        yield f"\n{case.case_id} ({case.condition}) failed {case.failed} of {case.trials}"
        yield from (f"  {detail}" for detail in case.details)
        yield f"  runs: {' '.join(case.run_ids)}"


def _count(element: Element) -> None:
    for attribute, tag in _COUNTS.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
    element.set("time", "0")


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))


_MAX_BYTES = 60_000  # GitHub takes a comment of 65,536 characters
_MAX_CELL = 500
_MAX_FAILING_IN_MARKDOWN = 12
_CUT = "_The rest is too long for a comment. `--html` has all of it._"

# Words that Markdown, and what GitHub adds to it, leaves as they are.
_PLAIN = re.compile(r"\(?(?:[^\W_]+(?:[-_^'][^\W_]+)*|\$?\d[\d.,]*[%x]?|-)[),.:;]*")


def markdown_summary(board: Scoreboard) -> str:
    kept, size = [], 0
    for block in filter(None, _blocks(board)):
        size += len(block.encode()) + 2
        if size > _MAX_BYTES:
            kept.append(_CUT)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _blocks(board: Scoreboard) -> Iterator[str]:
    answer = standing.overall(board).capitalize()
    yield f"## {answer}: {as_text(standing.headline(board))}"
    yield as_text(f"{standing.lead(board)} {standing.scope(board.replay)}")
    yield "\n".join(
        f"- **{status}** {as_text(name)}: {'; '.join(map(as_text, reasons))}"
        for status, name, reasons in standing.reasons(board)
    )
    for split in board.splits:
        ranked = standing.of_split(board, split)
        if split == "holdout":
            yield "### Held-out cases"
        yield _table(scores.ranking(ranked))
        yield as_text(scores.left_out(ranked))
        for table in scores.evidence(board, split, _MAX_FAILING_IN_MARKDOWN):
            yield _folded(table.title, _table(table))
    if board.screened_out:
        table = scores.screened_out(board)
        yield _folded(table.title, _table(table))
    yield from (f"> Note: {as_text(note)}" for note in board.notes)
    meanings = (f"- **{s.title}**: {s.definition}" for s in scores.measured(board.candidates))
    yield _folded("Definitions", "\n".join((*meanings, f"- {board.definitions['intervals']}")))
    yield f"`shadowloop scores {board.replay.replay_id}` shows this again."


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _table(table: DisplayTable) -> str:
    def cell(text: str) -> str:
        return as_text(text[:_MAX_CELL]).replace("|", "\\|")

    lines = [
        [cell(column.title) for column in table.columns],
        ["---" if column.is_text else "--:" for column in table.columns],
        *([cell(column.cell(row)) for column in table.columns] for row in table.rows),
    ]
    written = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{written}\n\n{table.caption}".rstrip()


def as_text(text: str) -> str:
    """One line, with all from the first word that is not plain to the last as code.

    Backslashes would not do: GitHub links an address, and notifies an @name, even with them.
    """
    words = printable(text).split()
    odd = [place for place, word in enumerate(words) if not _PLAIN.fullmatch(word)]
    if words and words[0][0] in "-0123456789" and words[0][-1] in "-.)" and words[1:]:
        odd.insert(0, 0)  # it would start a list
    if not odd:
        return " ".join(words)
    code = " ".join(words[odd[0] : odd[-1] + 1]).replace("`", "'")
    return " ".join((*words[: odd[0]], f"`{code}`", *words[odd[-1] + 1 :]))


log = logging.getLogger("shadowloop")

EXIT_STATUS = {"pass": 0, "unchecked": 0, "fail": 1, "undecided": 3}
_COLOURS = {"pass": "green", "unchecked": "cyan", "fail": "red", "undecided": "yellow"}
_MAX_FAILING = 8
_NARROW, _TITLE_WIDTH, _SCORE_WIDTH = 110, 20, 30  # characters


def present(
    warehouse: Warehouse,
    replay_id: str | None,
    *,
    agent: str | None = None,
    as_json: bool = False,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> int:
    """Gives the exit status. With no id, it is of the newest replay."""
    board = read_scores(warehouse, replay_id, agent)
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
            for table in scores.evidence(board, split, _MAX_FAILING, abreast):
                self._table(table)
        self._table(scores.screened_out(board))
        self._lines((f"Note: {note}" for note in board.notes), "yellow")
        more = f"Replay {board.replay.replay_id}. --html has the charts and the definitions."
        self._lines((scores.left_out(board.candidates), more), "dim")

    def _lines(self, lines: Iterable[str], style: str) -> None:
        for line in filter(None, lines):
            self._say(line, style)
