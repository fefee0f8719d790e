"""The executor, which does the costly work of a batch: in this process, or on a cluster."""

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
    """Holds a batch's traces, and turns them into rows. See `LocalExecutor`.

    `size` is the memory that the new facts take, in bytes.
    """

    def __init__(self, new_trace: Callable[[str], T], cache: TraceCache[T]) -> None:
        self.size = 0
        self._new_trace = new_trace
        self._cache = cache
        self._traces: dict[str, T] = {}
        self._from_cache: set[str] = set()

    def add(self, fact: Fact) -> None:
        """Add a new fact to its trace."""
        trace = self._trace(fact.trace_id)
        before = trace.size
        self._add(trace, fact)
        self.size += trace.size - before

    def load(self, locations: Mapping[str, list[FactLocation]]) -> None:
        """Add the stored facts of these traces, from the cache or else from the store."""
        for trace_id in locations:
            self._trace(trace_id)
        self._read(
            {key: commits for key, commits in locations.items() if key not in self._from_cache}
        )

    def likely_conversations(self, stored: Iterable[str]) -> Collection[str]:
        """Return the conversations to load before anything is decoded, given those in the index."""
        return ()

    @abstractmethod
    def trace_keys(
        self, tasks: Mapping[str, TraceTask], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, TraceKeys]:
        """Return the keys of every trace. `stored` has each one's conversations in the index."""

    @abstractmethod
    def assemble(self, tasks: Mapping[str, TraceTask]) -> AssembledTraces:
        """Return the rows of every trace."""

    @abstractmethod
    def compare(self, cases: Sequence[CaseRuns]) -> dict[str, pa.Table]:
        """Return the rows that compare the runs of these cases."""

    def cache_traces(self) -> None:
        """Put the traces in the cache, once their rows are stored."""
        for trace in self._traces.values():
            self._cache.put(trace)

    @abstractmethod
    def _add(self, trace: T, fact: Fact) -> None: ...

    @abstractmethod
    def _read(self, locations: Mapping[str, list[FactLocation]]) -> None: ...

    def _trace(self, trace_id: str) -> T:
        if trace_id not in self._traces:
            cached = self._cache.pop(trace_id, None)
            self._traces[trace_id] = cached or self._new_trace(trace_id)
            if cached:
                self._from_cache.add(trace_id)
        return self._traces[trace_id]


class LocalExecutor(AssemblyExecutor[Trace]):
    """Decodes and assembles traces in this process."""

    def __init__(self, warehouse: Warehouse, reader: SpanReader, cache: TraceCache[Trace]) -> None:
        super().__init__(Trace, cache)
        self._warehouse = warehouse
        self._reader = reader
        self._keys_by_trace: dict[str, TraceKeys] = {}

    def trace_keys(
        self, tasks: Mapping[str, TraceTask], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, TraceKeys]:
        for trace_id in tasks.keys() - self._keys_by_trace.keys():
            self._keys_by_trace[trace_id] = TraceKeys.of(self._traces[trace_id])
        return self._keys_by_trace

    def assemble(self, tasks: Mapping[str, TraceTask]) -> AssembledTraces:
        return assemble_traces(self._traces, self._keys_by_trace, tasks, self._warehouse.config)

    def compare(self, cases: Sequence[CaseRuns]) -> dict[str, pa.Table]:
        return compare_cases(cases, self._warehouse.config)

    def _add(self, trace: Trace, fact: Fact) -> None:
        trace.add(fact, self._reader)

    def _read(self, locations: Mapping[str, list[FactLocation]]) -> None:
        load_traces(self._warehouse, locations, self._traces)
