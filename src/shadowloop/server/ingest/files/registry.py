"""The list of formats, and the choice of one for a file."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from shadowloop.records.errors import InputError
from shadowloop.server.ingest.files.atif import ATIF
from shadowloop.server.ingest.files.chats import CHATS
from shadowloop.server.ingest.files.claude_code import CLAUDE_CODE
from shadowloop.server.ingest.files.codex import CODEX
from shadowloop.server.ingest.files.file_format import FileFormat, Located, UnfinishedLine
from shadowloop.server.ingest.files.gemini_cli import GEMINI_CLI
from shadowloop.server.ingest.files.jaeger import JAEGER
from shadowloop.server.ingest.files.langfuse import LANGFUSE
from shadowloop.server.ingest.files.langsmith import LANGSMITH
from shadowloop.server.ingest.files.mlflow import MLFLOW
from shadowloop.server.ingest.files.phoenix import PHOENIX
from shadowloop.server.ingest.otlp_json import signal_of

_VALUES_TRIED = 50


FORMATS = (
    FileFormat("OTLP JSON", lambda value: signal_of(value) is not None, CHATS.read),
    JAEGER,
    LANGFUSE,
    LANGSMITH,
    MLFLOW,
    PHOENIX,
    ATIF,
    CLAUDE_CODE,
    CODEX,
    GEMINI_CLI,
    CHATS,
)
"""The formats in the order in which they are tried. Chats are last, since they ask for least."""


def is_export(columns: list[str]) -> bool:
    """Return whether a CSV file with these columns is in one of the formats."""
    row = dict.fromkeys(columns, "")
    return any(file_format.in_csv and file_format.recognizes(row) for file_format in FORMATS)


def read_values(
    values: Iterator[Located],
    path: Path | None = None,
    on_unfinished: Callable[[], None] = lambda: None,
) -> Iterator[Located]:
    """Yield the chats, transcripts and OTLP JSON documents in the values of one file.

    `on_unfinished` is called if a session log's last line is left out.
    """
    tried: list[Located] = []
    for located in itertools.islice(values, _VALUES_TRIED):
        tried.append(located)
        for file_format in FORMATS if isinstance(located.value, dict) else (CHATS,):
            if file_format.recognizes(located.value):
                rest = _finished(values, on_unfinished) if file_format.is_session_log else values
                for document in file_format.read(itertools.chain(tried, rest)):
                    if path and file_format.link:
                        file_format.link(document.value, path)
                    yield document
                return
    if not tried:
        raise InputError("holds no transcripts or spans")
    names = "".join(f"\n  {file_format.name}" for file_format in FORMATS)
    raise InputError(f"{tried[0].location}: this is in none of the known formats:{names}")


def _finished(values: Iterator[Located], on_unfinished: Callable[[], None]) -> Iterator[Located]:
    try:
        yield from values
    except UnfinishedLine:
        on_unfinished()
