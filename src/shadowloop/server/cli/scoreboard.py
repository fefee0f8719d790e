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
from shadowloop.server.report import replay_summary, scores
from shadowloop.server.scores.query import read_scores
from shadowloop.server.scores.scoreboard import CandidateScores, Scoreboard
from shadowloop.server.web.pages import ReplayAnswer, render_replay, replay_answer

log = logging.getLogger("shadowloop")

# XML 1.0 has no way to write these, nor the control characters that `printable` spells out.
_NOT_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_RESULTS = {"fail": "failure", "undecided": "error"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error"}

_MAX_BYTES = 60_000
"""The size limit of the Markdown. GitHub takes a comment of up to 65,536 characters."""

_MAX_CELL = 500
_MAX_FAILING_IN_MARKDOWN = 12
_TRUNCATED = "_The rest is too long for a comment. `--html` has all of it._"

# Words that Markdown, and what GitHub adds to it, leaves as they are.
_PLAIN = re.compile(r"\(?(?:[^\W_]+(?:[-_^'][^\W_]+)*|[-$]?\d[\d.,]*[%x]?|-)[),.:;]*")

EXIT_STATUS = {"pass": 0, "unchecked": 0, "fail": 1, "undecided": 3}
_COLOURS = {"pass": "green", "unchecked": "cyan", "fail": "red", "undecided": "yellow"}
_MAX_FAILING = 8
_NARROW, _TITLE_WIDTH, _SCORE_WIDTH = 110, 20, 30  # These are in characters.


def output_scores(
    warehouse: Warehouse,
    replay_id: str | None,
    *,
    agent: str | None = None,
    as_json: bool = False,
    junit: Path | None = None,
    markdown: Path | None = None,
    html: Path | None = None,
) -> int:
    """Print a replay's scores, write the requested files, and return the exit status.

    With no id, it shows the newest replay.
    """
    board = read_scores(warehouse, replay_id, agent)
    # The files come first, since a reader of the terminal's text may stop halfway.
    if junit:
        junit.write_bytes(junit_xml(board))
    if markdown:
        markdown.write_text(markdown_summary(board), encoding="utf-8")
    if html:
        html.write_text(render_replay(board), encoding="utf-8")
    if as_json:
        print(
            printable_json(
                TypeAdapter(ReplayAnswer).dump_json(replay_answer(board), indent=2).decode()
            )
        )
    else:
        _ScoresPrinter().print(board)
    for path in filter(None, (junit, markdown, html)):
        log.info("wrote %s", path)
    return EXIT_STATUS[replay_summary.overall(board)]


class _ScoresPrinter(Printer):
    def print(self, board: Scoreboard) -> None:
        overall = replay_summary.overall(board)
        self._print_line(
            f"{overall}: {replay_summary.headline(board)}", f"bold {_COLOURS[overall]}"
        )
        for status, name, reasons in replay_summary.reasons(board):
            self._print_lines((f"  - {name}: {reason}" for reason in reasons), _COLOURS[status])
        self._print_line(replay_summary.lead(board))
        self._print_line(f"{replay_summary.scope(board.replay)}\n", "dim")
        width = self._console.width
        per_table = max((width - _TITLE_WIDTH) // _SCORE_WIDTH, 1)
        for split in board.splits:
            ranked = replay_summary.of_split(board, split)
            if split == "holdout":
                self._print_line("Held-out cases\n", "bold underline")
            self._print_table(scores.ranking(ranked, is_narrow=width < _NARROW))
            for table in scores.evidence(board, split, _MAX_FAILING, per_table):
                self._print_table(table)
        self._print_table(scores.screened_out(board))
        self._print_lines((f"Note: {note}" for note in board.notes), "yellow")
        more = f"Replay {board.replay.replay_id}. --html has the charts and the definitions."
        self._print_lines((scores.left_out(board.candidates), more), "dim")

    def _print_lines(self, lines: Iterable[str], style: str) -> None:
        for line in filter(None, lines):
            self._print_line(line, style)


def junit_xml(board: Scoreboard) -> bytes:
    """Return the scores as JUnit XML.

    There is a suite for each candidate and split, with a test for each threshold.
    """
    root = Element("testsuites", name=_xml_text(f"shadowloop replay of {board.replay.suite}"))
    root.extend(_junit_suite(board, scored) for scored in board.candidates)
    _set_counts(root)
    indent(root)
    written: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return written + b"\n"


def _junit_suite(board: Scoreboard, scored: CandidateScores) -> Element:
    replay = board.replay
    name = _xml_text(f"{replay.agent}.{replay_summary.who(scored)}")
    started = f"{replay.started_at:%Y-%m-%dT%H:%M:%S}"
    suite = Element("testsuite", name=name, timestamp=started, skipped="0")
    properties = SubElement(suite, "properties")
    SubElement(properties, "property", name="replay", value=replay.replay_id)
    for score in scores.measured([scored]):
        SubElement(properties, "property", name=score.name, value=f"{score.value:.6g}")
    for title, status, reason in _junit_tests(scored):
        test = SubElement(suite, "testcase", classname=name, name=title, time="0")
        if status in _RESULTS:
            result = SubElement(test, _RESULTS[status], message=_xml_text(reason), type=status)
            result.text = _xml_text("\n".join((reason, *_failing(scored))))
        else:
            SubElement(test, "system-out").text = _xml_text(reason)
    _set_counts(suite)
    return suite


def _junit_tests(scored: CandidateScores) -> Iterator[tuple[str, replay_summary.Status, str]]:
    if scored.unfinished:
        yield "every trial finished", "undecided", scored.reasons[0]
    else:
        yield "every trial finished", "pass", f"{scored.trials:,} finished"
    for check in scored.checks:
        reason = f"so far {check.reason}" if scored.unfinished else check.reason
        yield check.name, replay_summary.check_status(check, scored), reason


def _failing(scored: CandidateScores) -> Iterator[str]:
    for case in scored.failing:
        yield f"\n{case.case_id} ({case.condition}) failed {case.failed} of {case.trials}"
        yield from (f"  {detail}" for detail in case.details)
        yield f"  runs: {' '.join(case.run_ids)}"


def _set_counts(element: Element) -> None:
    for attribute, tag in _COUNTS.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
    element.set("time", "0")


def _xml_text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))


def markdown_summary(board: Scoreboard) -> str:
    """Return the scores as Markdown that fits in a comment on a pull request."""
    return markdown_comment(_markdown_blocks(board))


def markdown_comment(blocks: Iterable[str]) -> str:
    """Return as many of these blocks of Markdown as fit in a comment."""
    kept, size = [], 0
    for block in filter(None, blocks):
        size += len(block.encode()) + 2
        if size > _MAX_BYTES:
            kept.append(_TRUNCATED)
            break
        kept.append(block)
    return "\n\n".join(kept) + "\n"


def _markdown_blocks(board: Scoreboard) -> Iterator[str]:
    replay_answer = replay_summary.overall(board).capitalize()
    yield f"## {replay_answer}: {escape_markdown(replay_summary.headline(board))}"
    yield escape_markdown(f"{replay_summary.lead(board)} {replay_summary.scope(board.replay)}")
    yield "\n".join(
        f"- **{status}** {escape_markdown(name)}: {'; '.join(map(escape_markdown, reasons))}"
        for status, name, reasons in replay_summary.reasons(board)
    )
    for split in board.splits:
        ranked = replay_summary.of_split(board, split)
        if split == "holdout":
            yield "### Held-out cases"
        yield _markdown_table(scores.ranking(ranked))
        yield escape_markdown(scores.left_out(ranked))
        for table in scores.evidence(board, split, _MAX_FAILING_IN_MARKDOWN):
            yield _details(table.title, _markdown_table(table))
    if board.screened_out:
        table = scores.screened_out(board)
        yield _details(table.title, _markdown_table(table))
    yield from (f"> Note: {escape_markdown(note)}" for note in board.notes)
    meanings = (f"- **{s.title}**: {s.definition}" for s in scores.measured(board.candidates))
    yield _details("Definitions", "\n".join((*meanings, f"- {board.definitions['intervals']}")))
    yield f"`shadowloop scores {board.replay.replay_id}` shows this again."


def _details(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _markdown_table(table: DisplayTable) -> str:
    lines = [
        markdown_row(column.title for column in table.columns),
        f"| {' | '.join('---' if column.is_text else '--:' for column in table.columns)} |",
        *(markdown_row(column.cell(row) for column in table.columns) for row in table.rows),
    ]
    written = "\n".join(lines)
    return f"{written}\n\n{table.caption}".rstrip()


def markdown_row(cells: Iterable[str]) -> str:
    """Return one row of a table, whose cells stay text."""
    escaped = (escape_markdown(cell[:_MAX_CELL]).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(escaped)} |"


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with everything from the first special word to the last set as
    code.

    Backslashes would not do: GitHub links an address, and notifies an @name, even with them.
    """
    words = printable(text).split()
    special = [place for place, word in enumerate(words) if not _PLAIN.fullmatch(word)]
    if words and words[0][0] in "-0123456789" and words[0][-1] in "-.)" and words[1:]:
        special.insert(0, 0)  # It would start a list.
    if not special:
        return " ".join(words)
    code = " ".join(words[special[0] : special[-1] + 1]).replace("`", "'")
    return " ".join((*words[: special[0]], f"`{code}`", *words[special[-1] + 1 :]))
