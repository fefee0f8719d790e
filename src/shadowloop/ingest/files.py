"""The files that `import` reads: JSON Lines or one JSON document, plain or gzipped."""

import codecs
import gzip
import itertools
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import orjson

from shadowloop.ingest.json_bytes import load_json
from shadowloop.ingest.otlp_json import read_json, signal_of
from shadowloop.ingest.transcripts import read_transcript
from shadowloop.records.errors import InputError
from shadowloop.records.facts import Fact

MAX_DOCUMENT_BYTES = 256 * 2**20


def read_file(path: Path, agent: str | None, positions: Iterator[int]) -> Iterator[Fact]:
    """Raises `InputError`, naming the file and line, at the first thing that is wrong."""
    found = False
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for place, document in _documents(file):
                found = True
                yield from _facts(document, place, agent, positions)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    if not found:
        raise InputError(f"{path} holds no transcripts or spans")


def _facts(document: object, place: str, agent: str | None, positions: Iterator[int]) -> list[Fact]:
    try:
        if (kind := signal_of(document)) is None:
            return [read_transcript(document, agent, next(positions))]
        batch = read_json(document, agent, kind)
        if batch.rejected and batch.kind == "span":
            raise InputError(next(iter(batch.rejected)))
        return batch.facts()
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _documents(file: BufferedIOBase) -> Iterator[tuple[str, object]]:
    first = True
    for number in itertools.count(1):
        line = file.readline(MAX_DOCUMENT_BYTES + 1)
        if not line:
            return
        # Files that were joined end to end have a byte-order mark in the middle.
        text = line.removeprefix(codecs.BOM_UTF8)
        if not text.strip():
            continue
        if first and text.rstrip().endswith((b"{", b"[", b",")):  # one document, not lines
            text += file.read(MAX_DOCUMENT_BYTES)
        first = False
        document = _parse(text, number)
        if isinstance(document, list):
            for index, entry in enumerate(document, start=1):
                yield f"line {number}, entry {index} of the list", entry
        else:
            yield f"line {number}", document


def _parse(text: bytes, first_line: int) -> object:
    if len(text) > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"line {first_line}: one JSON value is over {MAX_DOCUMENT_BYTES // 2**20} MiB; "
            "write a run, or a batch of spans, on each line"
        )
    try:
        text.decode()
        return load_json(text.rstrip())
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise InputError(f"line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except orjson.JSONDecodeError as error:
        line, found = first_line + error.lineno - 1, error.doc[error.pos :][:20]
        where = f"column {error.colno}, before {found!r}" if found else "its end"
        raise InputError(f"line {line}: not valid JSON at {where}: {error.msg}") from None
