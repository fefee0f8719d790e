"""Assembly of one batch of new facts into a segment, within the limits on conversations and
agents.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa

from shadowloop.server.config.root import Config
from shadowloop.server.config.store import LONGEST_AGENT_NAME, MAX_AGENTS, MAX_CONVERSATION_TRACES
from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.duplicates import index_keys
from shadowloop.server.pipeline.cases import CaseEntry, CaseRuns
from shadowloop.server.pipeline.executor import AssemblyExecutor
from shadowloop.server.pipeline.references import References
from shadowloop.server.pipeline.rows import Rows, joined
from shadowloop.server.pipeline.trace_rows import TraceKeys, TraceRows, TraceTask
from shadowloop.server.pipeline.warehouse import Warehouse, decode_locations
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.segments import Segments

# Keep conversations and agents within their limits, so that no sender slows assembly for all.
#
# The first to come have the places. The runs of the rest are kept, but lose that one name.


class ConversationLimit:
    """The traces of each conversation that a batch touches, by its key."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._traces: dict[str, set[str]] = {}

    def load(self, keys: Collection[str]) -> None:
        unknown = [key for key in keys if key not in self._traces]
        self._traces.update((key, set()) for key in unknown)
        for row in self._segments.look_up("index", "conversation_key", unknown):
            self._traces[row["conversation_key"]].add(row["trace_id"])

    def admit(self, trace_id: str, keys: Collection[str]) -> bool:
        """Into all these conversations, or into none if one of them is full."""
        wanted = [self._traces[key] for key in keys]
        if any(len(each) >= MAX_CONVERSATION_TRACES and trace_id not in each for each in wanted):
            return False
        for traces in wanted:
            traces.add(trace_id)
        return True

    def traces_of(self, keys: Iterable[str]) -> set[str]:
        return set().union(*(self._traces[key] for key in keys))


class AgentLimit:
    """Carried from one segment to the next in its state. A configured agent always has a place."""

    def __init__(self, state: Mapping[str, Any], config: Config) -> None:
        self._admitted = dict.fromkeys(state.get("admitted_agents", ()))
        self._configured = config.agents

    @property
    def state(self) -> dict[str, Any]:
        return {"admitted_agents": list(self._admitted)}

    def admit(self, name: str) -> bool:
        has_room = len(self._admitted) < MAX_AGENTS and len(name) <= LONGEST_AGENT_NAME
        if has_room or name in self._configured:
            self._admitted[name] = None
        return name in self._admitted


IndexRow = Mapping[str, Any]

_RECORDINGS = ("span", "log", "transcript")


class AssemblyBatch:
    """`add` the new facts. Then `write` appends the segment."""

    def __init__(self, warehouse: Warehouse, bench: AssemblyExecutor[Any]) -> None:
        self._warehouse = warehouse
        self._config = warehouse.config
        self._segments = warehouse.segments
        self._bench = bench
        self._orders: dict[str, TraceTask] = {}
        self._index: dict[str, list[IndexRow]] = {}
        self._asked: dict[str, set[str]] = defaultdict(set)
        self._conversations = ConversationLimit(self._segments)
        self._has_recordings = False
        self._follows_removal = False
        self._rows = Rows()
        self._revisions = self._segments.revisions()
        self._superseded: set[int] = set()
        self._cases: dict[str, list[CaseEntry]] = defaultdict(list)

    @property
    def size(self) -> int:
        return self._bench.size

    def add(self, fact: Fact) -> None:
        if fact.trace_id not in self._orders:
            self._orders[fact.trace_id] = TraceTask(next(self._revisions))
        self._has_recordings |= fact.kind in _RECORDINGS
        self._bench.add(fact)

    def redo(self, trace_ids: Iterable[str]) -> None:
        """Assemble these stored traces again, from whatever is left of their facts."""
        self._follows_removal = True
        self._orders.update((trace_id, TraceTask(next(self._revisions))) for trace_id in trace_ids)

    def write(self, watermarks: Watermarks) -> None:
        with self._segments.cached_listing():
            self._write(watermarks)

    def _write(self, watermarks: Watermarks) -> None:
        self._load(self._orders.keys())
        outlines = self._load_neighbours()
        self._find_echoes(outlines)
        self._set_aside_erased(outlines)
        before = self._segments.state()
        agents = AgentLimit(before, self._config)
        self._admit_agents(outlines, agents)
        assembled = self._bench.assemble(self._orders)
        finished = {trace_id: assembled.traces[trace_id] for trace_id in self._orders}
        for trace_id, trace in finished.items():
            if trace.is_rewritten:
                self._replace(trace_id, trace)

        references = References(self._warehouse, before)
        if self._follows_removal or not before:
            references.load_checkpoint()
        references.observe(seen for trace in finished.values() for seen in trace.first_seen)
        compared = self._compare_cases(references)
        self._rows.revision = next(self._revisions)
        references_state, replaced = references.write(self._rows)
        self._superseded.update(replaced)

        state = {
            "watermarks": watermarks,
            "missing": FactReader(self._warehouse.store).missing(watermarks),
            "built_ns": before.get("built_ns", time.time_ns()),
            "recordings": before.get("recordings", 0) + self._has_recordings,
            **references_state,
            **agents.state,
        }
        tables = joined([assembled.tables, compared, self._rows.as_arrow()])
        self._segments.append(tables, self._superseded, state)
        self._bench.keep()

    def _load(self, trace_ids: Collection[str]) -> None:
        """Put on the bench all that is stored of these traces."""
        found = defaultdict(list)
        for row in self._segments.look_up("index", "trace_id", trace_ids):
            found[row["trace_id"]].append(row)
        self._index.update(found)
        places = {}
        for trace_id, rows in found.items():
            places[trace_id] = decode_locations(
                next(row["places"] for row in rows if row["places"])
            )
            if trace_id not in self._orders:
                self._orders[trace_id] = TraceTask(next(self._revisions), rows[0]["signature"])
        self._bench.load(places)

    def _load_neighbours(self) -> Mapping[str, TraceKeys]:
        """A trace can hold runs of several conversations, so this goes on until none is new."""
        named = (row["conversation_id"] for rows in self._index.values() for row in rows)
        likely = self._bench.likely_conversations(filter(None, named))
        others = self._others("conversation_id", likely)
        while True:
            self._load(others)
            stored = {trace_id: _conversations(rows) for trace_id, rows in self._index.items()}
            outlines = self._bench.outline(self._orders, stored)
            # An echo was taken for a run if it came before the spans that it repeats.
            claimed = _union(outline.marks.claimed for outline in outlines.values())
            others = self._other_turns(outlines, _union(stored.values()))
            others |= self._others("mark", index_keys("lone", claimed))
            if not others:
                return outlines

    def _other_turns(self, outlines: Mapping[str, TraceKeys], stored: set[str]) -> set[str]:
        """Those that are not yet on the bench. A trace that finds no place needs none."""
        conversations, keys = self._conversations, set(stored)
        conversations.load(stored | _union(each.conversations for each in outlines.values()))
        for trace_id, order in self._by_arrival(outlines):
            own = outlines[trace_id].conversations
            if conversations.admit(trace_id, own):
                keys |= own
            else:
                self._orders[trace_id] = order._replace(is_alone=True)
        return conversations.traces_of(keys) - self._orders.keys()

    def _admit_agents(self, outlines: Mapping[str, TraceKeys], agents: AgentLimit) -> None:
        for trace_id, order in self._by_arrival(outlines):
            names = outlines[trace_id].agents if order.shows_runs else ()
            if unplaced := frozenset(name for name in names if not agents.admit(name)):
                self._orders[trace_id] = order._replace(unplaced_agents=unplaced)

    def _by_arrival(self, outlines: Mapping[str, TraceKeys]) -> list[tuple[str, TraceTask]]:
        """A compacted file has its facts in another order."""
        return sorted(self._orders.items(), key=lambda each: outlines[each[0]].received_ns)

    def _others(self, column: str, keys: Iterable[str]) -> set[str]:
        """The stored traces that have one of these keys, and are not yet on the bench."""
        unasked = set(keys) - self._asked[column]
        self._asked[column] |= unasked
        rows = self._segments.look_up("index", column, unasked)
        return {row["trace_id"] for row in rows} - self._orders.keys()

    def _find_echoes(self, outlines: Mapping[str, TraceKeys]) -> None:
        lone = _union(outline.marks.lone for outline in outlines.values())
        rows = self._segments.look_up("index", "mark", index_keys("claimed", lone))
        claimed = {row["mark"].removeprefix("claimed ") for row in rows}
        claimed |= _union(outline.marks.claimed for outline in outlines.values())
        for trace_id, outline in outlines.items():
            if outline.marks.lone & claimed:
                self._orders[trace_id] = self._orders[trace_id]._replace(is_echo=True)

    def _set_aside_erased(self, outlines: Mapping[str, TraceKeys]) -> None:
        """No writer could refuse them: only a whole trace says whom it is about."""
        erased = self._warehouse.erased.current()
        for trace_id, outline in outlines.items() if erased else ():
            if erased_as := outline.subjects.erased_as(erased):
                order = self._orders[trace_id]
                self._orders[trace_id] = order._replace(signature=None, erased_as=erased_as)

    def _replace(self, trace_id: str, trace: TraceRows) -> None:
        for row in self._index.get(trace_id, ()):
            self._superseded.add(row["revision"])
            if row["case_key"]:
                self._cases.setdefault(row["case_key"], [])
        for run in trace.case_entries:
            self._cases[run.case_key].append(run)

    def _compare_cases(self, references: References) -> dict[str, pa.Table]:
        """Return the rows of the changed cases, and of those that a new reference changes."""

        def compare() -> dict[str, pa.Table]:
            cases = [
                CaseRuns(next(self._revisions), references.of(runs[0].agent), runs)
                for runs in self._cases.values()
                if runs
            ]
            return self._bench.compare(cases)

        replaced = self._load_cases(self._cases.keys())
        compared = compare()
        moved = references.follow_traffic(replaced, compared.get("index"))
        if not moved:
            return compared
        # Only a case with several trials depends on the reference, so a deploy touches few.
        dependent = self._segments.look_up("index", "compared_agent", moved)
        self._load_cases({row["case_key"] for row in dependent} - self._cases.keys())
        return compare()

    def _load_cases(self, keys: Collection[str]) -> list[IndexRow]:
        """Add the stored runs of these cases, and return the cases' own rows, now superseded."""
        replaced: list[IndexRow] = []
        for row in self._segments.look_up("index", "case_key", keys):
            key = row["case_key"]
            if row["summary"] is None:
                self._superseded.add(row["revision"])
                replaced.append(row)
            elif row["revision"] not in self._superseded:
                self._cases[key].append(CaseEntry(key, row["agent"], row["summary"]))
        return replaced


def _conversations(rows: Iterable[IndexRow]) -> frozenset[str]:
    return frozenset(row["conversation_key"] for row in rows if row["conversation_key"])


def _union(sets: Iterable[frozenset[str]]) -> set[str]:
    return set().union(*sets)
