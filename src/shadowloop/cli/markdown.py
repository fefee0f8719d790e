"""A replay as GitHub's Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterator

from shadowloop.analytics.display import scores, standing
from shadowloop.analytics.display.cells import Table
from shadowloop.analytics.scores.scoreboard import Scoreboard
from shadowloop.cli.terminal_log import printable

_MOST_BYTES = 60_000  # GitHub takes a comment of 65,536 characters
_MOST_CELL = 500
_MOST_FAILING = 12
_CUT = "_The rest is too long for a comment. `--html` has all of it._"

# Words that Markdown, and what GitHub adds to it, leaves as they are.
_PLAIN = re.compile(r"\(?(?:[^\W_]+(?:[-_^'][^\W_]+)*|\$?\d[\d.,]*[%x]?|-)[),.:;]*")


def markdown_summary(board: Scoreboard) -> str:
    kept, size = [], 0
    for block in filter(None, _blocks(board)):
        size += len(block.encode()) + 2
        if size > _MOST_BYTES:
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
        for table in scores.evidence(board, split, _MOST_FAILING):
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


def _table(table: Table) -> str:
    def cell(text: str) -> str:
        return as_text(text[:_MOST_CELL]).replace("|", "\\|")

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
