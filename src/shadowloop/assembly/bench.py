"""Where a batch's traces lie while they are worked on: in this process, or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic

import pyarrow as pa

from shadowloop.assembly.cases import Case, compare_cases
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.span_reader import SpanReader
from shadowloop.assembly.trace_rows import Assembled, Order, Outline, assemble_traces
from shadowloop.assembly.traces import T, Trace, TraceCache, load_traces
from shadowloop.records.facts import Fact
from shadowloop.store.fact_reader import Place


class Bench(ABC, Generic[T]):
    """`size` is the memory that the new facts take, in bytes."""

    def __init__(self, new_trace: Callable[[str], T], cache: TraceCache[T]) -> None:
        self.size = 0
        self._new_trace = new_trace
        self._cache = cache
        self._traces: dict[str, T] = {}
        self._whole: set[str] = set()

    def add(self, fact: Fact) -> None:
        trace = self._trace(fact.trace_id)
        before = trace.size
        self._add(trace, fact)
        self.size += trace.size - before

    def load(self, places: Mapping[str, list[Place]]) -> None:
        """Make these traces whole: from the cache, or else from the facts."""
        for trace_id in places:
            self._trace(trace_id)
        self._read({key: own for key, own in places.items() if key not in self._whole})

    def likely_conversations(self, stored: Iterable[str]) -> Collection[str]:
        """Ids of those worth loading before anything is outlined, given those in the index."""
        return ()

    @abstractmethod
    def outline(
        self, orders: Mapping[str, Order], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, Outline]:
        """Outline every trace. `stored` has the conversations that the index knows each by."""

    @abstractmethod
    def assemble(self, orders: Mapping[str, Order]) -> Assembled: ...

    @abstractmethod
    def compare(self, cases: Sequence[Case]) -> dict[str, pa.Table]: ...

    def keep(self) -> None:
        """Put the traces in the cache, once their rows are stored."""
        for trace in self._traces.values():
            self._cache.put(trace)

    @abstractmethod
    def _add(self, trace: T, fact: Fact) -> None: ...

    @abstractmethod
    def _read(self, places: Mapping[str, list[Place]]) -> None: ...

    def _trace(self, trace_id: str) -> T:
        if trace_id not in self._traces:
            cached = self._cache.take(trace_id)
            self._traces[trace_id] = cached or self._new_trace(trace_id)
            if cached:
                self._whole.add(trace_id)
        return self._traces[trace_id]


class LocalBench(Bench[Trace]):
    def __init__(self, derived: Derived, reader: SpanReader, cache: TraceCache[Trace]) -> None:
        super().__init__(Trace, cache)
        self._derived = derived
        self._reader = reader
        self._outlines: dict[str, Outline] = {}

    def outline(
        self, orders: Mapping[str, Order], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, Outline]:
        for trace_id in orders.keys() - self._outlines.keys():
            self._outlines[trace_id] = Outline.of(self._traces[trace_id])
        return self._outlines

    def assemble(self, orders: Mapping[str, Order]) -> Assembled:
        return assemble_traces(self._traces, self._outlines, orders, self._derived.config)

    def compare(self, cases: Sequence[Case]) -> dict[str, pa.Table]:
        return compare_cases(cases, self._derived.config)

    def _add(self, trace: Trace, fact: Fact) -> None:
        trace.add(fact, self._reader)

    def _read(self, places: Mapping[str, list[Place]]) -> None:
        load_traces(self._derived, places, self._traces)
