"""The gate's verdict as Markdown, for a pull request."""

import re
from collections.abc import Iterator

from shadowloop.server.cli.scoreboard import escape_markdown, markdown_comment, markdown_row
from shadowloop.server.cli.terminal import LIMIT_TITLES, limit_rows, verdict_heading
from shadowloop.server.gate.results import GateResult


def verdict_markdown(result: GateResult) -> str:
    """Return the answer, its reasons and the figures. Names from the traffic stay plain text."""
    return markdown_comment(_blocks(result))


def _prose(text: str) -> str:
    """Return `text` with each special word set as code, so that the words between stay prose."""
    words = text.split()
    # The first two go together, since they could start a list.
    escaped = " ".join(map(escape_markdown, [" ".join(words[:2]), *words[2:]]))
    return re.sub(r"(?<=\w)([.,])`(?= |$)", r"`\1", escaped)  # An address can then be copied.


def _blocks(result: GateResult) -> Iterator[str]:
    verdict, _, subject = verdict_heading(result).partition(": ")
    yield f"## {verdict.capitalize()}: {_prose(subject)}"
    yield _prose(result.summary)
    notes = [*result.reasons[1:], *(f"Not checked: {what}" for what in result.not_checked)]
    yield "\n".join(f"- {_prose(note)}" for note in notes)
    if result.next_step:
        yield f"**Next:** {_prose(result.next_step)}"
    if rows := limit_rows(result):
        rule = f"| --- | --- |{' --: |' * (len(LIMIT_TITLES) - 2)}"
        yield "\n".join((markdown_row(LIMIT_TITLES), rule, *map(markdown_row, rows)))
