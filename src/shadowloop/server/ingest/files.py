"""The files that `import` reads: JSON Lines, one JSON document or CSV, plain or gzipped."""

import codecs
import gzip
import itertools
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import orjson
from pydantic import ValidationError

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, TooLarge
from shadowloop.records.tables import explain
from shadowloop.server.config.store import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_JSON_VALUES, MIB
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.facts.transcripts import Transcript
from shadowloop.server.ingest.decisions import read_csv
from shadowloop.server.ingest.limits import load_json
from shadowloop.server.ingest.otlp_json import read_json, signal_of

DEFAULT_AGENT = "default"


def read_transcript(document: object, agent: str | None, position: int) -> Fact:
    """The envelope names the agent. `position` keeps the order of the import."""
    try:
        transcript = Transcript.model_validate(document)
        body = orjson.dumps(document)
    except ValidationError as error:
        raise InputError(explain(error)) from None
    except orjson.JSONEncodeError:
        raise InputError("the values are nested more than 250 deep") from None
    agent = transcript.agent or agent or DEFAULT_AGENT
    # Spacing and key order do not make another run.
    run_id = derive_id(orjson.dumps(document, option=orjson.OPT_SORT_KEYS), agent)
    envelope = orjson.dumps({"agent": agent})
    return Fact("transcript", run_id, run_id, position, split_body(body), envelope)


_CSV_SUFFIXES = (".csv", ".tsv")


def read_file(path: Path, agent: str | None, positions: Iterator[int]) -> Iterator[Fact]:
    """Raises `InputError`, naming the file and line, at the first thing that is wrong."""
    found = False
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if path.name.lower().removesuffix(".gz").endswith(_CSV_SUFFIXES):
                yield from _decisions(file, agent)
                return
            for place, document in _documents(file):
                found = True
                yield from _facts(document, place, agent, positions)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    if not found:
        raise InputError(f"{path} holds no transcripts or spans")


def _decisions(file: BufferedIOBase, agent: str | None) -> list[Fact]:
    data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"is over {MAX_DOCUMENT_BYTES // MIB} MiB; split it between cases")
    return [decision.as_fact() for decision in read_csv(data, agent or DEFAULT_AGENT)]


def _facts(document: object, place: str, agent: str | None, positions: Iterator[int]) -> list[Fact]:
    try:
        if (kind := signal_of(document)) is None:
            return [read_transcript(document, agent, next(positions))]
        batch = read_json(document, agent, kind)
        if faults := batch.faults:
            raise InputError(next(iter(faults)))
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
            f"line {first_line}: one JSON value is over {MAX_DOCUMENT_BYTES // MIB} MiB; "
            "write a run, or a batch of spans, on each line"
        )
    try:
        text.decode()
        return load_json(text.rstrip(), MAX_DOCUMENT_JSON_VALUES)
    except TooLarge as error:
        raise InputError(f"line {first_line}: {error}") from None
    except UnicodeDecodeError as error:
        line = first_line + text.count(b"\n", 0, error.start)
        raise InputError(f"line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except orjson.JSONDecodeError as error:
        line, found = first_line + error.lineno - 1, error.doc[error.pos :][:20]
        where = f"column {error.colno}, before {found!r}" if found else "its end"
        is_table = line == 1 and b"tool" in text.lower() and text.lstrip()[:1] not in b"{["
        advice = "; the name of a CSV file must end in .csv" if is_table else ""
        raise InputError(f"line {line}: not valid JSON at {where}: {error.msg}{advice}") from None
