"""A batch's traces, assembled by a cluster's workers.

A trace's conversations are known only once it is decoded, and decoded traces cost as much to send
as to make. So traces are dealt by a guess, and a worker returns their rows together with their
outlines. The conversations that the guess tore apart are then dealt again, whole.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shadowloop.assembly.bench import Bench
from shadowloop.assembly.cases import Case, compare_cases
from shadowloop.assembly.cluster.connection import Cluster
from shadowloop.assembly.cluster.dealing import deal, linked
from shadowloop.assembly.cluster.shares import RawTrace, Share, assemble_share
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.rows import joined
from shadowloop.assembly.trace_rows import Assembled, Finished, Order, Outline
from shadowloop.assembly.traces import TraceCache
from shadowloop.records.facts import Fact
from shadowloop.store.fact_reader import FactReader, Place

_BYTES_PER_RUN = 2_000  # about what its summary takes


class _Attempt(NamedTuple):
    share: int
    order: Order


class ClusterBench(Bench[RawTrace]):
    def __init__(self, derived: Derived, cluster: Cluster, cache: TraceCache[RawTrace]) -> None:
        super().__init__(RawTrace, cache)
        self._derived = derived
        self._cluster = cluster
        self._outlines: dict[str, Outline] = {}
        self._shares: list[Assembled] = []
        self._latest: dict[str, _Attempt] = {}

    def likely_conversations(self, stored: Iterable[str]) -> Collection[str]:
        return set(stored).union(*(trace.groups for trace in self._traces.values()))

    def outline(
        self, orders: Mapping[str, Order], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, Outline]:
        guesses = {
            trace_id: {*stored.get(trace_id, ()), *trace.groups}
            for trace_id, trace in self._traces.items()
            if trace_id not in self._outlines
        }
        self._work(orders, guesses)
        return self._outlines

    def assemble(self, orders: Mapping[str, Order]) -> Assembled:
        self._work(orders, {})
        tables = []
        finished: dict[str, Finished] = {}
        for number, share in enumerate(self._shares):
            own = [key for key in share.traces if self._latest[key].share == number]
            finished.update((trace_id, share.traces[trace_id]) for trace_id in own)
            if len(own) == len(share.traces):
                tables.append(share.tables)
            else:
                tables.append(_only(share.tables, [orders[key].revision for key in own]))
        return Assembled(joined(tables), finished)

    def compare(self, cases: Sequence[Case]) -> dict[str, pa.Table]:
        shares = list(deal(cases, _size_of_case, self._cluster.threads))
        return joined(self._cluster.map(compare_cases, shares, self._derived.config))

    def _work(self, orders: Mapping[str, Order], guesses: Mapping[str, Collection[str]]) -> None:
        known = {trace_id: outline.conversations for trace_id, outline in self._outlines.items()}
        sets = [each for each in linked({**guesses, **known}) if not self._stands(each, orders)]
        shares = []
        for dealt in deal(sets, self._size_of, self._cluster.threads):
            own = {trace_id: orders[trace_id] for members in dealt for trace_id in members}
            shares.append(Share([self._traces[trace_id] for trace_id in own], own))
        for outlines, assembled in self._cluster.map(assemble_share, shares, self._derived.config):
            self._outlines.update(outlines)
            for trace_id in outlines:
                self._latest[trace_id] = _Attempt(len(self._shares), orders[trace_id])
            self._shares.append(assembled)

    def _size_of(self, members: list[str]) -> int:
        return sum(self._traces[trace_id].size for trace_id in members)

    def _stands(self, members: list[str], orders: Mapping[str, Order]) -> bool:
        """Whether one worker had all these traces, and was asked for what is asked now."""
        first = self._latest.get(members[0])
        return first is not None and all(
            self._latest.get(trace_id) == (first.share, orders[trace_id]) for trace_id in members
        )

    def _add(self, trace: RawTrace, fact: Fact) -> None:
        trace.add(fact)

    def _read(self, places: Mapping[str, list[Place]]) -> None:
        for trace_id, own in places.items():
            self._traces[trace_id].places.update(own)
        for fact in FactReader(self._derived.store).of_traces(places):
            self._traces[fact.trace_id].add(fact)


def _size_of_case(case: Case) -> int:
    return _BYTES_PER_RUN * len(case.runs)


def _only(tables: Mapping[str, pa.Table], revisions: list[int]) -> dict[str, pa.Table]:
    wanted = pa.array(revisions, pa.int64())
    return {name: rows.filter(pc.is_in(rows["revision"], wanted)) for name, rows in tables.items()}
