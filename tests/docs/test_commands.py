"""Every command in the manual parses."""

import re
import shlex

import pytest
import typer

from shadowloop.server.cli.main import app
from tests.support.manual import Example, examples

_COMMAND = re.compile(r'(?:^|\$ |run: |uv run )shadowloop ((?:"[^"]*"|[^\n"#&|>])*)', re.MULTILINE)
COMMANDS = [
    Example(example.page, example.line, found.strip())
    for language in ("sh", "console", "yaml")
    for example in examples(language)
    for found in _COMMAND.findall(example.text.replace("\\\n", " "))
]


def words(example):
    return shlex.split(re.sub(r"\[-[^]]*\]", lambda optional: optional[0][1:-1], example.text))


@pytest.mark.parametrize("example", COMMANDS, ids=str)
def test_a_command_has_the_flags_that_it_is_shown_with(example):
    name, *arguments = words(example)
    command = typer.main.get_command(app).commands[name]

    assert command.make_context(name, arguments).args == []
