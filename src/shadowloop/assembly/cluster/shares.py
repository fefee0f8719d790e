"""A share: some traces as undecoded facts, which one worker turns into rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shadowloop.assembly.span_reader import SpanReader
from shadowloop.assembly.trace_rows import Assembled, Order, Outline, assemble_traces
from shadowloop.assembly.traces import Trace
from shadowloop.records.config import Config
from shadowloop.records.facts import Fact
from shadowloop.store.fact_file import file_order
from shadowloop.store.fact_reader import Place

_BYTES_PER_FACT = 500  # the Python objects around its text
_BYTES_PER_PIECE = 100
_BYTES_PER_REFERENCE = 8
_PIECES = Fact._fields.index("pieces")


class RawTrace:
    """A trace's facts. Each is held once, and so is each message that their prompts repeat."""

    def __init__(self, trace_id: str) -> None:
        self.trace_id = trace_id
        self.size = 0
        self.groups: set[str] = set()
        self.places: set[Place] = set()  # beside those of its facts
        self._facts: dict[tuple[Any, ...], None] = {}  # plain tuples are the quickest to pickle
        self._pieces: dict[bytes, bytes] = {}

    def add(self, fact: Fact) -> None:
        known = self._pieces
        for piece in set(fact.pieces).difference(known):
            known[piece] = piece
            self.size += _BYTES_PER_PIECE + len(piece)
        pieces = tuple(map(known.__getitem__, fact.pieces))
        self._facts[*fact[:_PIECES], pieces, *fact[_PIECES + 1 :]] = None
        self.size += _BYTES_PER_FACT + _BYTES_PER_REFERENCE * len(pieces)
        self.groups.add(fact.group)

    def facts(self) -> Iterator[Fact]:
        for fields in self._facts:
            yield Fact._make((*fields[:_PIECES], list(fields[_PIECES]), *fields[_PIECES + 1 :]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pieces": {}}


class Share(NamedTuple):
    traces: list[RawTrace]
    orders: dict[str, Order]


class Yield(NamedTuple):
    """The rows hold only for the conversations of which the share had every trace."""

    outlines: dict[str, Outline]
    assembled: Assembled


def assemble_share(share: Share, config: Config) -> Yield:
    traces = {raw.trace_id: Trace(raw.trace_id) for raw in share.traces}
    for raw in share.traces:
        traces[raw.trace_id].places.update(raw.places)
    reader = SpanReader(config, keep_prompts=False)
    # In this order, each prompt adds to the last, and only what it adds is parsed.
    for fact in sorted((fact for raw in share.traces for fact in raw.facts()), key=file_order):
        traces[fact.trace_id].add(fact, reader)
    outlines = {trace_id: Outline.of(trace) for trace_id, trace in traces.items()}
    tables, finished = assemble_traces(traces, outlines, share.orders, config)
    for trace_id, trace in finished.items():
        finished[trace_id] = trace._replace(
            case_entries=[run.encoded() for run in trace.case_entries]
        )
    return Yield(outlines, Assembled(tables, finished))
