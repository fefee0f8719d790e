"""One segment: reassemble the traces that new facts touch, and whatever depends on them."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shadowloop.assembly.conversations import Setting, judge, settle
from shadowloop.assembly.deeds import Deeds
from shadowloop.assembly.derived import Derived, decode_places, encode_places
from shadowloop.assembly.echoes import Marks, index_keys
from shadowloop.assembly.judged_runs import add_judged_run
from shadowloop.assembly.references import References
from shadowloop.assembly.replayed import add_replay_rows
from shadowloop.assembly.replies import Verdicts, replies_of, with_verdicts
from shadowloop.assembly.reviews import add_reviews
from shadowloop.assembly.rows import Rows
from shadowloop.assembly.run_shadows import run_shadow
from shadowloop.assembly.shadows import by_candidate
from shadowloop.assembly.step_shadows import step_shadow
from shadowloop.assembly.traces import Trace, TraceCache, load_traces
from shadowloop.assembly.trials import case_key, compare_case
from shadowloop.records.ids import derive_id
from shadowloop.records.outcomes import Outcome
from shadowloop.records.runs import Run
from shadowloop.store.fact_reader import FactReader, Watermarks

IndexRow = Mapping[str, Any]


class Batch:
    """`trace` hands out the traces to add facts to. Then `write` appends the segment."""

    def __init__(self, derived: Derived, cache: TraceCache) -> None:
        self._derived = derived
        self._config = derived.config
        self._segments = derived.segments
        self._cache = cache
        self._traces: dict[str, Trace] = {}
        self._whole: set[str] = set()
        self._index: dict[str, list[IndexRow]] = {}
        self._marks: dict[str, Marks] = {}
        self._echoes: set[str] = set()
        self._rows = Rows()
        self.has_recordings = False
        self._revisions = self._segments.revisions()
        self._superseded: set[int] = set()
        self._cases: dict[str, list[Deeds]] = defaultdict(list)

    def trace(self, trace_id: str) -> Trace:
        if trace_id not in self._traces:
            cached = self._cache.take(trace_id)
            self._traces[trace_id] = cached or Trace(trace_id)
            if cached:
                self._whole.add(trace_id)
        return self._traces[trace_id]

    def write(self, watermarks: Watermarks) -> None:
        touched = set(self._traces)
        self._load(self._segments.look_up("index", "trace_id", touched))
        self._load_echoes()
        self._load_conversations()
        self._find_echoes()

        runs = [run for trace in self._traces.values() for run in self._runs(trace)]
        settings = settle(runs, self._config)
        for trace_id, trace in self._traces.items():
            signature = derive_id(repr([settings[run.run_id] for run in self._runs(trace)]))
            if trace_id in touched or signature != self._index[trace_id][0]["signature"]:
                self._rewrite(trace, settings, signature)

        before = self._segments.state()
        references = References(before, self._config)
        moved = references.observe(runs)
        for row in self._segments.look_up("index", "agent", moved):
            self._cases.setdefault(row["case_key"], [])
        self._compare_cases(references)
        self._rows.revision = next(self._revisions)
        self._superseded.update(references.write(self._rows))

        state = {
            "watermarks": watermarks,
            "missing": FactReader(self._derived.store).missing(watermarks),
            "built_ns": before.get("built_ns", time.time_ns()),
            "recordings": before.get("recordings", 0) + self.has_recordings,
            **references.state,
        }
        self._segments.append(self._rows.tables, self._superseded, state)
        for trace in self._traces.values():
            self._cache.put(trace)

    def _load(self, index_rows: Iterable[IndexRow]) -> None:
        """Make whole the traces that these rows name: from the cache, or else from the facts."""
        found = defaultdict(list)
        for row in index_rows:
            found[row["trace_id"]].append(row)
        self._index.update(found)
        places = {}
        for trace_id, rows in found.items():
            self.trace(trace_id)
            if trace_id not in self._whole:
                places[trace_id] = decode_places(
                    next(row["places"] for row in rows if row["places"])
                )
        load_traces(self._derived, places, self._traces)

    def _load_echoes(self) -> None:
        """Those that were taken for runs, because they came before the spans that they repeat."""
        self._marks = {trace_id: trace.marks for trace_id, trace in self._traces.items()}
        claimed = {mark for marks in self._marks.values() for mark in marks.claimed}
        rows = self._segments.look_up("index", "mark", index_keys("lone", claimed))
        others = {row["trace_id"] for row in rows} - self._traces.keys()
        self._load(self._segments.look_up("index", "trace_id", others))

    def _find_echoes(self) -> None:
        for trace_id in self._traces.keys() - self._marks.keys():
            self._marks[trace_id] = self._traces[trace_id].marks
        lone = {mark for marks in self._marks.values() for mark in marks.lone}
        rows = self._segments.look_up("index", "mark", index_keys("claimed", lone))
        claimed = {row["mark"].removeprefix("claimed ") for row in rows}
        claimed.update(mark for marks in self._marks.values() for mark in marks.claimed)
        self._echoes = {trace_id for trace_id, marks in self._marks.items() if marks.lone & claimed}

    def _runs(self, trace: Trace) -> list[Run]:
        return [] if trace.trace_id in self._echoes else trace.runs

    def _load_conversations(self) -> None:
        """A trace can hold runs of several conversations, so this goes on until none is new."""
        loaded: set[str | None] = {None}
        while True:
            keys = {_conversation_key(run) for trace in self._traces.values() for run in trace.runs}
            keys.update(row["conversation_key"] for rows in self._index.values() for row in rows)
            rows = self._segments.look_up(
                "index", "conversation_key", [*filter(None, keys - loaded)]
            )
            others = {row["trace_id"] for row in rows} - self._traces.keys()
            if not others:
                return
            loaded |= keys
            self._load(self._segments.look_up("index", "trace_id", others))

    def _rewrite(self, trace: Trace, settings: Mapping[str, Setting], signature: str) -> None:
        rows = self._rows
        rows.revision = next(self._revisions)
        for row in self._index.get(trace.trace_id, ()):
            self._superseded.add(row["revision"])
            if row["case_key"]:
                self._cases.setdefault(row["case_key"], [])
        if trace.notice:
            rows.add_notice(trace.notice)
        if trace.replay_log:
            add_replay_rows(rows, trace.trace_id, trace.replay_log, self._config)
        add_reviews(rows, trace.reviews)
        for (service, scope, dialect), spans in trace.sources.items():
            rows.add("sources", service=service, scope=scope, dialect=dialect, spans=spans)
        for reason in trace.unreadable.values():
            rows.add("rejections", reason=f"stored, but unreadable ({reason})", spans=1)

        outcomes: dict[str, list[Outcome]] = defaultdict(list)
        for outcome in trace.outcomes:
            outcomes[outcome.run_id].append(outcome)
        entries = [
            entry
            for run in self._runs(trace)
            for entry in self._add_run(run, settings[run.run_id], outcomes[run.run_id], trace)
        ]
        marks = self._marks[trace.trace_id]
        keys = index_keys("claimed", marks.claimed)
        if trace.trace_id not in self._echoes:
            keys += index_keys("lone", marks.lone)
        entries += [{"mark": key} for key in keys]
        places: str | None = encode_places(trace.places)
        for entry in entries or [{}]:
            rows.add("index", trace_id=trace.trace_id, places=places, signature=signature, **entry)
            places = None  # one row of a trace is enough to say it

    def _add_run(
        self, recorded: Run, setting: Setting, outcomes: list[Outcome], trace: Trace
    ) -> Iterator[dict[str, Any]]:
        """Yields the columns of the index for the run and for each of its shadows."""
        agent = self._config.agent(recorded.agent)
        run = judge(recorded, setting)
        self._rows.add_run(run, run.limits or agent.breaker)
        if run.source == "replay":
            return  # an imported one, which like a played one is compared with nothing
        self._rows.add_charges(run, outcomes)
        self._rows.add_judge_charges(run, "replies", trace.reply_verdicts)
        add_judged_run(self._rows, recorded, trace.run_verdicts, agent.assertions.judged)
        every = [Deeds.of(run, agent)]
        for by_step in by_candidate(run, outcomes):
            self._rows.add_coverage(run, by_step)
            build = run_shadow if next(iter(by_step.values())).mode == "run" else step_shadow
            if shadow := build(run, setting.checked, by_step, agent):
                if agent.judge:
                    replies = list(replies_of(run, by_step))
                    verdicts = Verdicts(trace.reply_verdicts, agent.judge)
                    shadow = with_verdicts(shadow, replies, verdicts)
                    self._rows.add_unjudged(replies, verdicts)
                self._rows.add_run(shadow.run, agent.breaker)
                every.append(shadow.deeds)
                for pair in shadow.pairs:
                    self._rows.add_pair(pair)
        key = case_key(run.agent, run.case_id)
        self._cases[key] += every
        for deeds in every:
            yield {
                "agent": run.agent,
                "conversation_key": _conversation_key(run),
                "case_key": key,
                "deeds": deeds.encode(),
            }

    def _compare_cases(self, references: References) -> None:
        for row in self._segments.look_up("index", "case_key", self._cases):
            if row["deeds"] is None:
                self._superseded.add(row["revision"])
            elif row["revision"] not in self._superseded:
                self._cases[row["case_key"]].append(Deeds.decode(row["deeds"]))
        for key, case_runs in self._cases.items():
            if len(case_runs) < 2:
                continue
            agent = case_runs[0].agent
            pairs = compare_case(case_runs, references.of(agent), self._config.agent(agent))
            if pairs:
                self._rows.revision = next(self._revisions)
                self._rows.add("index", case_key=key)
            for pair in pairs:
                self._rows.add_pair(pair)


def _conversation_key(run: Run) -> str | None:
    return None if run.conversation_id is None else derive_id(run.agent, run.conversation_id)
