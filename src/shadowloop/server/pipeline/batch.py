"""Assembling one batch of new facts into a segment.

Conversations and agents have limits here, so that no sender slows assembly for all. Those that come
first are admitted. The runs of the rest are kept, but lose that one name.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa

from shadowloop.server.config.root import Config
from shadowloop.server.config.store import LONGEST_AGENT_NAME, MAX_AGENTS, MAX_CONVERSATION_TRACES
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.feedback import FeedbackTarget, Level
from shadowloop.server.normalize.duplicates import index_keys
from shadowloop.server.pipeline.cases import CaseEntry, CaseRuns
from shadowloop.server.pipeline.executor import AssemblyExecutor
from shadowloop.server.pipeline.feedback import match_feedback
from shadowloop.server.pipeline.references import References
from shadowloop.server.pipeline.rows import Rows, joined
from shadowloop.server.pipeline.trace_rows import TraceKeys, TraceRows, TraceTask
from shadowloop.server.pipeline.warehouse import Warehouse, decode_locations
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.segments import Segments

IndexRow = Mapping[str, Any]

_RECORDINGS = ("span", "log", "transcript", "feedback")
# The columns of the index in which the key of a `FeedbackTarget` may be found.
_TARGET_COLUMNS: tuple[tuple[Level, str], ...] = (
    ("run", "run_key"),
    ("conversation", "conversation_key"),
    ("conversation", "case_key"),
    ("case", "case_key"),
)


class ConversationLimit:
    """Limits the number of traces in each conversation that a batch touches."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._traces: dict[str, set[str]] = {}

    def load(self, keys: Collection[str]) -> None:
        """Read the stored traces of these conversations from the index."""
        unknown = [key for key in keys if key not in self._traces]
        self._traces.update((key, set()) for key in unknown)
        for row in self._segments.look_up("index", "conversation_key", unknown):
            self._traces[row["conversation_key"]].add(row["trace_id"])

    def admit(self, trace_id: str, keys: Collection[str]) -> bool:
        """Add a trace to all these conversations, or to none if one of them is full."""
        wanted = [self._traces[key] for key in keys]
        if any(
            len(members) >= MAX_CONVERSATION_TRACES and trace_id not in members
            for members in wanted
        ):
            return False
        for traces in wanted:
            traces.add(trace_id)
        return True

    def traces_of(self, keys: Iterable[str]) -> set[str]:
        return set().union(*(self._traces[key] for key in keys))


class AgentLimit:
    """Limits the number of agents. A configured agent is always admitted.

    It is carried from one segment to the next in their state.
    """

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


class AssemblyBatch:
    """The work for one segment: `add` the new facts, and then `write`."""

    def __init__(self, warehouse: Warehouse, executor: AssemblyExecutor[Any]) -> None:
        self._warehouse = warehouse
        self._config = warehouse.config
        self._segments = warehouse.segments
        self._executor = executor
        self._tasks: dict[str, TraceTask] = {}
        self._index: dict[str, list[IndexRow]] = {}
        self._looked_up: dict[str, set[str]] = defaultdict(set)
        self._conversations = ConversationLimit(self._segments)
        self._has_recordings = False
        self._has_feedback = False
        self._follows_removal = False
        self._rows = Rows()
        self._revisions = self._segments.revisions()
        self._superseded: set[int] = set()
        self._cases: dict[str, list[CaseEntry]] = defaultdict(list)

    @property
    def size(self) -> int:
        """The memory that the new facts take, in bytes."""
        return self._executor.size

    def add(self, fact: Fact) -> None:
        if fact.trace_id not in self._tasks:
            self._tasks[fact.trace_id] = TraceTask(next(self._revisions))
        self._has_recordings |= fact.kind in _RECORDINGS
        self._has_feedback |= fact.kind == "feedback"
        self._executor.add(fact)

    def redo(self, trace_ids: Iterable[str]) -> None:
        """Assemble these stored traces again, from whatever is left of their facts."""
        self._follows_removal = True
        self._tasks.update((trace_id, TraceTask(next(self._revisions))) for trace_id in trace_ids)

    def write(self, watermarks: Watermarks) -> None:
        """Assemble the batch, and append it as a segment that includes these commits."""
        with self._segments.cached_listing():
            self._write(watermarks)

    def _write(self, watermarks: Watermarks) -> None:
        before = self._segments.state()
        self._has_feedback |= before.get("has_feedback", False)
        self._load(self._tasks.keys())
        keys_by_trace = self._load_neighbours()
        self._mark_duplicates(keys_by_trace)
        self._mark_erased(keys_by_trace)
        agents = AgentLimit(before, self._config)
        self._admit_agents(keys_by_trace, agents)
        if self._has_feedback:
            self._match_feedback(keys_by_trace)
        assembled = self._executor.assemble(self._tasks)
        finished = {trace_id: assembled.traces[trace_id] for trace_id in self._tasks}
        for trace_id, trace in finished.items():
            if trace.is_rewritten:
                self._replace(trace_id, trace)

        references = References(self._warehouse, before)
        if self._follows_removal or not before:
            references.load_checkpoint()
        references.observe(
            first_seen for trace in finished.values() for first_seen in trace.first_seen
        )
        compared = self._compare_cases(references)
        self._rows.revision = next(self._revisions)
        references_state, replaced = references.write(self._rows)
        self._superseded.update(replaced)

        state = {
            "watermarks": watermarks,
            "missing": FactReader(self._warehouse.store).missing(watermarks),
            "built_ns": before.get("built_ns", time.time_ns()),
            "recordings": before.get("recordings", 0) + self._has_recordings,
            "has_feedback": self._has_feedback,
            **references_state,
            **agents.state,
        }
        tables = joined([assembled.tables, compared, self._rows.as_arrow()])
        self._segments.append(tables, self._superseded, state)
        self._executor.cache_traces()

    def _load(self, trace_ids: Collection[str]) -> None:
        """Give the executor all that is stored of these traces."""
        found = defaultdict(list)
        for row in self._segments.look_up("index", "trace_id", trace_ids):
            found[row["trace_id"]].append(row)
        self._index.update(found)
        locations = {}
        for trace_id, rows in found.items():
            locations[trace_id] = decode_locations(
                next(row["places"] for row in rows if row["places"])
            )
            if trace_id not in self._tasks:
                self._tasks[trace_id] = TraceTask(next(self._revisions), rows[0]["signature"])
        self._executor.load(locations)

    def _load_neighbours(self) -> Mapping[str, TraceKeys]:
        """Load the other traces of the batch's conversations, and return every trace's keys.

        A trace can hold runs of several conversations, so this goes on until none is new.
        """
        named = (row["conversation_id"] for rows in self._index.values() for row in rows)
        likely = self._executor.likely_conversations(filter(None, named))
        others = self._others("conversation_id", likely)
        while True:
            self._load(others)
            stored = {trace_id: _conversations(rows) for trace_id, rows in self._index.items()}
            keys_by_trace = self._executor.trace_keys(self._tasks, stored)
            # A duplicate was taken for a run if it came before the spans that it repeats.
            claimed = _union(
                trace_keys.fingerprints.claimed for trace_keys in keys_by_trace.values()
            )
            others = self._other_turns(keys_by_trace, _union(stored.values()))
            others |= self._others("mark", index_keys("lone", claimed))
            if self._has_feedback:
                others |= self._joined_by_feedback(keys_by_trace)
            if not others:
                return keys_by_trace

    def _other_turns(self, keys_by_trace: Mapping[str, TraceKeys], stored: set[str]) -> set[str]:
        """Return the conversations' other traces, except for those of a trace over the limit."""
        conversations, keys = self._conversations, set(stored)
        conversations.load(
            stored | _union(trace_keys.conversations for trace_keys in keys_by_trace.values())
        )
        for trace_id, task in self._by_arrival(keys_by_trace):
            values = keys_by_trace[trace_id].conversations
            if conversations.admit(trace_id, values):
                keys |= values
            else:
                self._tasks[trace_id] = task._replace(exceeds_conversation_limit=True)
        return conversations.traces_of(keys) - self._tasks.keys()

    def _joined_by_feedback(self, keys_by_trace: Mapping[str, TraceKeys]) -> set[str]:
        """Return the traces of the loaded runs' feedback, and of the loaded feedback's runs.

        The index counts too, since a run may have left its case, or a trace may have been removed.
        """
        stored = [row for rows in self._index.values() for row in rows]
        of_runs = {
            *(
                target
                for keys in keys_by_trace.values()
                for run in keys.runs
                for target in run.targets
            ),
            *(
                FeedbackTarget(level, key)
                for row in stored
                for level, column in _TARGET_COLUMNS
                if (key := row[column])
            ),
        }
        of_feedback = {
            *(keys.feedback[0].feedback.target for keys in keys_by_trace.values() if keys.feedback),
            *(FeedbackTarget(row["feedback_level"], row["feedback_key"]) for row in stored),
        }
        others = self._others("trace_id", (target.trace_id for target in of_runs))
        for level, column in _TARGET_COLUMNS:
            wanted = (target.key for target in of_feedback if target.level == level)
            others |= self._others(column, wanted)
        return others

    def _match_feedback(self, keys_by_trace: Mapping[str, TraceKeys]) -> None:
        """Give the tasks of runs their outcomes, and the tasks of feedback their runs."""
        shown = {key: keys for key, keys in keys_by_trace.items() if self._tasks[key].shows_runs}
        received = {
            keys.feedback[0].feedback.target: keys.feedback
            for keys in shown.values()
            if keys.feedback
        }
        if not received:
            return
        runs = (
            run._replace(conversation_id=None) if task.exceeds_conversation_limit else run
            for trace_id, task in self._tasks.items()
            if trace_id in shown
            for run in shown[trace_id].runs
            if run.agent not in task.excess_agents
        )
        success, by_trace = match_feedback(received, runs)
        for trace_id, keys in shown.items():
            self._tasks[trace_id] = self._tasks[trace_id]._replace(
                success=tuple(
                    (run.run_id, success[run.run_id]) for run in keys.runs if run.run_id in success
                ),
                feedback=tuple(by_trace.get(trace_id, ())),
            )

    def _admit_agents(self, keys_by_trace: Mapping[str, TraceKeys], agents: AgentLimit) -> None:
        for trace_id, task in self._by_arrival(keys_by_trace):
            names = keys_by_trace[trace_id].agents if task.shows_runs else ()
            if excess := frozenset(name for name in names if not agents.admit(name)):
                self._tasks[trace_id] = task._replace(excess_agents=excess)

    def _by_arrival(self, keys_by_trace: Mapping[str, TraceKeys]) -> list[tuple[str, TraceTask]]:
        """Return the tasks in order of arrival. A compacted file has its facts in another order."""
        return sorted(self._tasks.items(), key=lambda item: keys_by_trace[item[0]].received_ns)

    def _others(self, column: str, keys: Iterable[str]) -> set[str]:
        """Return the stored traces that have one of these keys, and are not yet loaded."""
        new_keys = set(keys) - self._looked_up[column]
        self._looked_up[column] |= new_keys
        rows = self._segments.look_up("index", column, new_keys)
        return {row["trace_id"] for row in rows if row["trace_id"]} - self._tasks.keys()

    def _mark_duplicates(self, keys_by_trace: Mapping[str, TraceKeys]) -> None:
        lone = _union(trace_keys.fingerprints.lone for trace_keys in keys_by_trace.values())
        rows = self._segments.look_up("index", "mark", index_keys("claimed", lone))
        claimed = {row["mark"].removeprefix("claimed ") for row in rows}
        claimed |= _union(trace_keys.fingerprints.claimed for trace_keys in keys_by_trace.values())
        for trace_id, trace_keys in keys_by_trace.items():
            if trace_keys.fingerprints.lone & claimed:
                self._tasks[trace_id] = self._tasks[trace_id]._replace(is_duplicate=True)

    def _mark_erased(self, keys_by_trace: Mapping[str, TraceKeys]) -> None:
        """Mark the traces of erased subjects.

        No writer could refuse them, since only a whole trace says whom it is about.
        """
        erased = self._warehouse.erased.current()
        for trace_id, trace_keys in keys_by_trace.items() if erased else ():
            if erased_as := trace_keys.subjects.erased_as(erased):
                task = self._tasks[trace_id]
                self._tasks[trace_id] = task._replace(signature=None, erased_as=erased_as)

    def _replace(self, trace_id: str, trace: TraceRows) -> None:
        """Supersede a trace's stored rows, and note which cases must be compared again."""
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
            return self._executor.compare(cases)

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
