"""Where a batch's traces lie while they are worked on: in this process, or on a cluster."""

from collections.abc import Collection, Mapping
from typing import Protocol

from shadowloop.assembly.derived import Derived
from shadowloop.assembly.span_reader import SpanReader
from shadowloop.assembly.trace_rows import Assembled, Order, Outline, assemble_traces
from shadowloop.assembly.traces import Trace, TraceCache, load_traces
from shadowloop.records.facts import Fact
from shadowloop.store.fact_reader import Place


class Bench(Protocol):
    """`size` is the memory that the new facts take, in bytes."""

    size: int

    def add(self, fact: Fact) -> None: ...

    def load(self, places: Mapping[str, list[Place]]) -> None:
        """Make these traces whole: from the cache, or else from the facts."""

    def likely_conversations(self) -> Collection[str]:
        """Ids of conversations that are worth loading before anything is outlined."""

    def outline(
        self, orders: Mapping[str, Order], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, Outline]:
        """Outline every trace. `stored` has the conversations that the index knows each by."""

    def assemble(self, orders: Mapping[str, Order]) -> Assembled: ...

    def keep(self) -> None:
        """Put the traces in the cache, once their rows are stored."""


class LocalBench:
    def __init__(self, derived: Derived, reader: SpanReader, cache: TraceCache[Trace]) -> None:
        self.size = 0
        self._derived = derived
        self._reader = reader
        self._cache = cache
        self._traces: dict[str, Trace] = {}
        self._whole: set[str] = set()
        self._outlines: dict[str, Outline] = {}

    def add(self, fact: Fact) -> None:
        trace = self._trace(fact.trace_id)
        before = trace.size
        trace.add(fact, self._reader)
        self.size += trace.size - before

    def load(self, places: Mapping[str, list[Place]]) -> None:
        for trace_id in places:
            self._trace(trace_id)
        uncached = {key: own for key, own in places.items() if key not in self._whole}
        load_traces(self._derived, uncached, self._traces)

    def likely_conversations(self) -> Collection[str]:
        return ()  # no guess is needed where outlines cost nothing more

    def outline(
        self, orders: Mapping[str, Order], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, Outline]:
        for trace_id in orders.keys() - self._outlines.keys():
            self._outlines[trace_id] = Outline.of(self._traces[trace_id])
        return self._outlines

    def assemble(self, orders: Mapping[str, Order]) -> Assembled:
        return assemble_traces(self._traces, orders, self._derived.config)

    def keep(self) -> None:
        for trace in self._traces.values():
            self._cache.put(trace)

    def _trace(self, trace_id: str) -> Trace:
        if trace_id not in self._traces:
            cached = self._cache.take(trace_id)
            self._traces[trace_id] = cached or Trace(trace_id)
            if cached:
                self._whole.add(trace_id)
        return self._traces[trace_id]
