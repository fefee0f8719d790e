"""Where a batch's traces lie while they are worked on: in this process, or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic

import pyarrow as pa

from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.pipeline.cases import CaseRuns, compare_cases
from shadowloop.server.pipeline.trace_rows import (
    AssembledTraces,
    TraceKeys,
    TraceTask,
    assemble_traces,
)
from shadowloop.server.pipeline.traces import T, Trace, TraceCache, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_reader import FactLocation


class AssemblyExecutor(ABC, Generic[T]):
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

    def load(self, places: Mapping[str, list[FactLocation]]) -> None:
        """Make these traces whole: from the cache, or else from the facts."""
        for trace_id in places:
            self._trace(trace_id)
        self._read({key: own for key, own in places.items() if key not in self._whole})

    def likely_conversations(self, stored: Iterable[str]) -> Collection[str]:
        """Ids of those worth loading before anything is outlined, given those in the index."""
        return ()

    @abstractmethod
    def outline(
        self, orders: Mapping[str, TraceTask], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, TraceKeys]:
        """Outline every trace. `stored` has the conversations that the index knows each by."""

    @abstractmethod
    def assemble(self, orders: Mapping[str, TraceTask]) -> AssembledTraces: ...

    @abstractmethod
    def compare(self, cases: Sequence[CaseRuns]) -> dict[str, pa.Table]: ...

    def keep(self) -> None:
        """Put the traces in the cache, once their rows are stored."""
        for trace in self._traces.values():
            self._cache.put(trace)

    @abstractmethod
    def _add(self, trace: T, fact: Fact) -> None: ...

    @abstractmethod
    def _read(self, places: Mapping[str, list[FactLocation]]) -> None: ...

    def _trace(self, trace_id: str) -> T:
        if trace_id not in self._traces:
            cached = self._cache.take(trace_id)
            self._traces[trace_id] = cached or self._new_trace(trace_id)
            if cached:
                self._whole.add(trace_id)
        return self._traces[trace_id]


class LocalExecutor(AssemblyExecutor[Trace]):
    def __init__(self, warehouse: Warehouse, reader: SpanReader, cache: TraceCache[Trace]) -> None:
        super().__init__(Trace, cache)
        self._warehouse = warehouse
        self._reader = reader
        self._outlines: dict[str, TraceKeys] = {}

    def outline(
        self, orders: Mapping[str, TraceTask], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, TraceKeys]:
        for trace_id in orders.keys() - self._outlines.keys():
            self._outlines[trace_id] = TraceKeys.of(self._traces[trace_id])
        return self._outlines

    def assemble(self, orders: Mapping[str, TraceTask]) -> AssembledTraces:
        return assemble_traces(self._traces, self._outlines, orders, self._warehouse.config)

    def compare(self, cases: Sequence[CaseRuns]) -> dict[str, pa.Table]:
        return compare_cases(cases, self._warehouse.config)

    def _add(self, trace: Trace, fact: Fact) -> None:
        trace.add(fact, self._reader)

    def _read(self, places: Mapping[str, list[FactLocation]]) -> None:
        load_traces(self._warehouse, places, self._traces)
