"""Importing files: JSON Lines, one JSON document, Parquet or CSV, plain or gzipped.

All the facts of one import go into one commit, so that either all are stored or none.
"""

import codecs
import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, TooLarge, counted
from shadowloop.server.config.root import Config
from shadowloop.server.config.store import (
    MAX_DOCUMENT_BYTES,
    MAX_DOCUMENT_JSON_VALUES,
    MAX_OF_A_TRACE,
    MIB,
)
from shadowloop.server.facts.chats import DEFAULT_AGENT, Chat
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.fact import Fact, split_body
from shadowloop.server.facts.feedback import Feedback
from shadowloop.server.facts.transcripts import Transcript
from shadowloop.server.ingest import decisions, feedback
from shadowloop.server.ingest.entries import MAX_TITLE_LINES, csv_lines, find_header
from shadowloop.server.ingest.files.file_format import Located, UnfinishedLine
from shadowloop.server.ingest.files.messages import is_message_list
from shadowloop.server.ingest.files.registry import is_export, read_values
from shadowloop.server.ingest.files.rows import csv_columns, csv_rows, is_parquet, parquet_rows
from shadowloop.server.ingest.limits import load_json
from shadowloop.server.ingest.masking import key_for, mask_facts, masker_for
from shadowloop.server.ingest.otlp_json import read_json, signal_of
from shadowloop.server.ingest.revisions import KnownChats
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.state_files import ErasedFile, record_mask_key
from shadowloop.server.storage.store import Store

_MASKING_CHUNK = 64

_CSV_SUFFIXES = (".csv", ".tsv")


@dataclass
class ImportCounts:
    """How many records of each kind one file held."""

    path: Path
    transcripts: int = 0
    updated_transcripts: int = 0
    known_transcripts: int = 0
    decisions: int = 0
    feedback: int = 0
    spans: int = 0
    logs: int = 0
    erased: int = 0
    is_unfinished: bool = False

    def note_unfinished(self) -> None:
        self.is_unfinished = True

    def __str__(self) -> str:
        counts = [
            (self.transcripts, "run", "imported"),
            (self.updated_transcripts, "run", "updated"),
            (self.known_transcripts, "run", "already in the store"),
            (self.decisions, "case", "with operators' decisions read"),
            (self.feedback, "row", "of feedback read"),
            (self.spans, "span", "read"),
            (self.logs, "GenAI log", "read"),
            (self.erased, "erased record", "left out"),
        ]
        parts = [f"{counted(number, noun)} {what}" for number, noun, what in counts if number]
        note = "; its last line is unfinished, and was left out" * self.is_unfinished
        return f"{self.path}: {', '.join(parts) or 'nothing to import'}{note}"


def import_files(
    store: Store, paths: Sequence[Path], agent: str | None = None, config: Config | None = None
) -> list[ImportCounts]:
    """Store the files' facts, and return the counts for each file.

    Transcripts that the store already has are left out, unless they have grown. Other repeats are
    dropped in assembly.
    """
    config = config or Config()
    masker = masker_for(config.privacy, config.attributes)
    all_counts = [ImportCounts(path) for path in paths]
    known = KnownChats(FactReader(store).transcripts())
    erased = ErasedFile(store.backend).current()
    positions = itertools.count()

    def new_facts() -> Iterator[Fact]:
        for file_counts in all_counts:
            facts = read_file(file_counts.path, agent, positions, file_counts.note_unfinished)
            for fact in _within_limits(facts, file_counts.path):
                if erased and erased.covers(fact.trace_id):
                    file_counts.erased += 1
                    continue
                if fact.kind != "transcript":
                    file_counts.decisions += fact.kind == "decision"
                    file_counts.feedback += fact.kind == "feedback"
                    file_counts.spans += fact.kind == "span"
                    file_counts.logs += fact.kind == "log"
                    yield fact
                    continue
                novelty, admitted = known.admit(fact)
                file_counts.transcripts += novelty == "new"
                file_counts.updated_transcripts += novelty == "updated"
                file_counts.known_transcripts += novelty == "known"
                if novelty != "known":
                    yield admitted

    def masked(facts: Iterator[Fact]) -> Iterator[Fact]:
        while chunk := list(itertools.islice(facts, _MASKING_CHUNK)):
            yield from mask_facts(chunk, masker)

    with FactWriter(store) as writer:
        writer.commit(masked(new_facts()))
        record_mask_key(store.backend, key_for(config.privacy))
        writer.compact()
    return all_counts


def read_file(
    path: Path,
    agent: str | None,
    positions: Iterator[int],
    on_unfinished: Callable[[], None] = lambda: None,
) -> Iterator[Fact]:
    """Yield the facts in a file. `on_unfinished` is called if its last line is left out.

    Raises `InputError`, naming the file and line, at the first thing that is wrong.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            if not path.name.lower().removesuffix(".gz").endswith(_CSV_SUFFIXES):
                values = parquet_rows(file) if is_parquet(file) else _documents(file)
            elif file.seekable() and is_export(csv_columns(file)):
                values = csv_rows(file)
            else:
                yield from _table_facts(file, agent)
                return
            for document in read_values(values, path, on_unfinished):
                with document.naming_errors():
                    facts = _facts(document.value, agent, positions)
                yield from facts
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except InputError as error:
        raise InputError(f"{path} {error}") from None


def _transcript_fact(document: object, agent: str | None, position: int) -> Fact:
    """Return a transcript as a fact. `position` keeps the order of the import."""
    transcript = Transcript.model_validate(document)
    body = orjson.dumps(document)
    agent = transcript.agent or agent or DEFAULT_AGENT
    # Spacing and key order do not make another run.
    run_id = derive_id(orjson.dumps(document, option=orjson.OPT_SORT_KEYS), agent)
    envelope = orjson.dumps({"agent": agent})
    return Fact("transcript", run_id, run_id, position, split_body(body), envelope)


def _within_limits(facts: Iterator[Fact], path: Path) -> Iterator[Fact]:
    counts: Counter[tuple[str, str]] = Counter()
    for fact in facts:
        if limit := MAX_OF_A_TRACE.get(fact.kind):
            counts[fact.kind, fact.trace_id] += 1
            if counts[fact.kind, fact.trace_id] > limit:
                raise TooLarge(
                    f"{path}: trace {fact.trace_id} has over {limit:,} {fact.kind}s; take it out"
                )
        yield fact


def _table_facts(file: BufferedIOBase, agent: str | None) -> list[Fact]:
    data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"is over {MAX_DOCUMENT_BYTES // MIB} MiB; split it between cases")
    return [entry.as_fact() for entry in read_csv(data, agent or DEFAULT_AGENT)]


def read_csv(data: bytes, agent: str) -> Sequence[OperatorDecision | Feedback]:
    """Return the decisions or the feedback in a CSV file. Only decisions have a column "tool"."""
    lines = csv_lines(data)
    if header := find_header(lines, decisions.is_header):
        return decisions.read_table(lines, header, agent)
    if header := find_header(lines, feedback.is_header):
        return feedback.read_table(lines, header, agent)
    raise InputError(
        f'line 1: no header with the columns "case" and "tool" in the first {MAX_TITLE_LINES} '
        "lines; operators' decisions begin with case,tool,arguments, and feedback has the column "
        '"success" with "conversation", "case" or "run_id"'
    )


def _facts(document: object, agent: str | None, positions: Iterator[int]) -> list[Fact]:
    if isinstance(document, Chat):
        return [document.as_fact(agent, next(positions))]
    if (kind := signal_of(document)) is None:
        return [_transcript_fact(document, agent, next(positions))]
    batch = read_json(document, agent, kind)
    if faults := batch.faults:
        raise InputError(next(iter(faults)))
    return batch.facts()


def _documents(file: BufferedIOBase) -> Iterator[Located]:
    """Yield each JSON document in a file, with its location for error messages."""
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
        try:
            document = _parse(text, number)
        except InputError as error:
            is_cut = text.startswith(b"{") and not text.endswith((b"}\n", b"}\r\n"))
            # Without a line break it was the last, even if the program has written more since.
            is_last = not text.endswith(b"\n") or not file.read(1)
            if is_cut and is_last and len(text) <= MAX_DOCUMENT_BYTES:
                raise UnfinishedLine(str(error)) from None
            raise
        if isinstance(document, list) and not is_message_list(document):
            for index, entry in enumerate(document, start=1):
                yield Located(f"line {number}, entry {index} of the list", entry)
        else:
            yield Located(f"line {number}", document)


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
        has_column = any(name in text.lower() for name in (b"tool", b"success"))
        is_table = line == 1 and has_column and text.lstrip()[:1] not in b"{["
        advice = "; the name of a CSV file must end in .csv" if is_table else ""
        raise InputError(f"line {line}: not valid JSON at {where}: {error.msg}{advice}") from None
