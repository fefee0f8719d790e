"""`import`: store some files' facts in one commit, so that all go in or none."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shadowloop.records.errors import TooLarge, counted
from shadowloop.server.config.root import Config
from shadowloop.server.config.store import MAX_OF_A_TRACE
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.files import read_file
from shadowloop.server.ingest.masking import key_for, mask_facts, masker_for
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.state_files import ErasedFile, note_key
from shadowloop.server.storage.store import Store

_MASKED_AT_A_TIME = 64


@dataclass
class ImportCounts:
    path: Path
    transcripts: int = 0
    known_transcripts: int = 0
    decisions: int = 0
    spans: int = 0
    logs: int = 0
    erased: int = 0

    def __str__(self) -> str:
        counts = [
            (self.transcripts, "run", "imported"),
            (self.known_transcripts, "run", "already in the store"),
            (self.decisions, "case", "with operators' decisions read"),
            (self.spans, "span", "read"),
            (self.logs, "GenAI log", "read"),
            (self.erased, "erased record", "left out"),
        ]
        said = [f"{counted(number, noun)} {what}" for number, noun, what in counts if number]
        return f"{self.path}: {', '.join(said) or 'nothing to import'}"


def import_files(
    store: Store, paths: Sequence[Path], agent: str | None = None, config: Config | None = None
) -> list[ImportCounts]:
    """Transcripts that the store has are left out. Other repeats are dropped in assembly."""
    config = config or Config()
    masker = masker_for(config.privacy, config.attributes)
    tallies = [ImportCounts(path) for path in paths]
    known = FactReader(store).transcript_ids()
    erased = ErasedFile(store.backend).current()
    positions = itertools.count()

    def new_facts() -> Iterator[Fact]:
        for tally in tallies:
            for fact in _within_limits(read_file(tally.path, agent, positions), tally.path):
                if erased and erased.covers(fact.trace_id):
                    tally.erased += 1
                    continue
                if fact.kind != "transcript":
                    tally.decisions += fact.kind == "decision"
                    tally.spans += fact.kind == "span"
                    tally.logs += fact.kind == "log"
                elif fact.trace_id in known:
                    tally.known_transcripts += 1
                    continue
                else:
                    known.add(fact.trace_id)
                    tally.transcripts += 1
                yield fact

    def masked(facts: Iterator[Fact]) -> Iterator[Fact]:
        while some := list(itertools.islice(facts, _MASKED_AT_A_TIME)):
            yield from mask_facts(some, masker)

    with FactWriter(store) as writer:
        writer.commit(masked(new_facts()))
        note_key(store.backend, key_for(config.privacy))
        writer.compact()
    return tallies


def _within_limits(facts: Iterator[Fact], path: Path) -> Iterator[Fact]:
    counts: Counter[tuple[str, str]] = Counter()
    for fact in facts:
        if most := MAX_OF_A_TRACE.get(fact.kind):
            counts[fact.kind, fact.trace_id] += 1
            if counts[fact.kind, fact.trace_id] > most:
                raise TooLarge(
                    f"{path}: trace {fact.trace_id} has over {most:,} {fact.kind}s; take it out"
                )
        yield fact
