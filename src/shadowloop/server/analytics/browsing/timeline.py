"""One run, step by step with what was said, truncated to a size that a page can hold."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from shadowloop.records.runs import Effect
from shadowloop.server.analytics.browsing.runs import FindingRow, RunRow
from shadowloop.server.analytics.browsing.trials import UnmetCriterion
from shadowloop.server.analytics.queries import BROWSING, Connection, Queries, Row, with_tables
from shadowloop.server.analytics.transcript import RunTranscript
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.analytics.browsing")
MAX_STEPS = 1000
_MAX_CALLS = 2000
"""The steps that are shown share this many calls."""
_MAX_CHARACTERS = 500_000
"""The texts that are shown share this many characters."""
_MAX_TEXT_LENGTH = 4000
"""This applies unless one step is shown alone."""
_TABLES = ("runs", "findings", "steps", "tool_calls", "comparisons", "replay_trials", "feedback")
_RELATION_COLUMNS = ("run_id", "parent_run_id", "mirrored_run_id", "conversation_id", "seen_at")


@dataclass(frozen=True)
class TextExcerpt:
    """The start of a text of `length` characters."""

    text: str
    length: int


@dataclass(frozen=True)
class TimelineCall:
    """One tool call within a step."""

    position: int
    tool: str
    arguments: TextExcerpt | None
    result: TextExcerpt | None
    failed: bool | None
    executed: bool | None
    effect: Effect | None
    answer: str | None
    fault: str | None
    duration_s: float | None


@dataclass(frozen=True)
class TimelineStep:
    """One step, with what the user said just before it."""

    step: int
    turn: int | None
    model: str | None
    node: str | None
    duration_s: float | None
    model_s: float | None
    context_tokens: int | None
    tokens_estimated: bool
    window_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    finish_reason: str | None
    error: str | None
    user: TextExcerpt | None
    reasoning: TextExcerpt | None
    reply: TextExcerpt | None
    calls: list[TimelineCall]
    calls_left_out: int
    findings: list[FindingRow]


@dataclass(frozen=True)
class RelatedRuns:
    """Another run, and how it relates to the one shown.

    If the two were compared, `is_reference` says whether the other run was the reference.
    """

    relation: Literal["parent", "sub-agent", "mirrored", "shadow", "compared", "conversation"]
    run: RunRow
    is_reference: bool | None
    diverged: bool | None


@dataclass(frozen=True)
class RunFeedback:
    """A piece of feedback on the run, or on its conversation or case."""

    about: Literal["run", "conversation", "case"]
    success: bool
    comment: str | None
    given_at: datetime
    is_replaced: bool


@dataclass(frozen=True)
class Timeline:
    """One run, with a page of its steps."""

    run: RunRow
    instructions: TextExcerpt | None
    opening_calls: list[TimelineCall]
    """The calls that came before the first step."""
    opening_calls_left_out: int
    steps: list[TimelineStep]
    next_step: int | None
    """The first step that did not fit on this page."""
    longest_step_s: float | None
    context: list[tuple[int, int]]
    """Each step's number and context tokens. Like `findings`, it covers the whole run."""
    findings: list[FindingRow]
    related: list[RelatedRuns]
    unmet: list[UnmetCriterion]
    """The criteria that the run failed, if it is a replay's trial."""
    feedback: list[RunFeedback]
    """What counts comes first, and then what later feedback has replaced."""


def read_timeline(
    warehouse: Warehouse, run_id: str, first: int = 1, count: int = MAX_STEPS
) -> Timeline | None:
    """Return a run with at most `count` steps from step `first`, or None if it does not exist."""

    def read(connection: Connection) -> Timeline | None:
        _SQL.execute(connection, "views")
        found = _SQL.rows(connection, "run", run_id=run_id)
        return _timeline(connection, warehouse, found[0], first, count) if found else None

    return with_tables(warehouse, _TABLES, read, BROWSING)


def _timeline(
    connection: Connection, warehouse: Warehouse, row: Row, first: int, count: int
) -> Timeline:
    run = RunRow.of(row)
    steps = _SQL.rows(connection, "run_steps", revision=row["revision"], run_id=run.run_id)
    remaining = [step for step in steps if step["step"] >= first]
    shown = remaining[:count]
    calls = _SQL.rows(
        connection,
        "run_calls",
        revision=row["revision"],
        run_id=run.run_id,
        first=first,
        last=shown[-1]["step"] if shown else first,
        max_calls=max(_MAX_CALLS // (len(shown) + 1), 4),
    )
    findings = [
        FindingRow.of(record) for record in _SQL.rows(connection, "run_findings", run_id=run.run_id)
    ]
    related = _SQL.rows(connection, "related", **{name: row[name] for name in _RELATION_COLUMNS})
    transcript = _read_transcript(warehouse, run)
    max_length = _MAX_CHARACTERS // (3 * len(shown) + 2 * len(calls) + 1)
    builder = _TimelineBuilder(
        max_length if count == 1 else min(max_length, _MAX_TEXT_LENGTH), transcript, calls
    )
    return Timeline(
        run=run,
        instructions=builder.excerpt(transcript.instructions or None),
        opening_calls=builder.calls(None),
        opening_calls_left_out=builder.calls_left_out(None),
        steps=[builder.step(step, findings) for step in shown],
        next_step=remaining[count]["step"] if len(remaining) > count else None,
        longest_step_s=max(filter(None, (step["duration_s"] for step in steps)), default=None),
        context=[
            (step["step"], step["context_tokens"])
            for step in steps
            if step["context_tokens"] is not None
        ],
        findings=findings,
        unmet=[
            UnmetCriterion(**record)
            for record in _SQL.rows(connection, "run_unmet", run_id=run.run_id)
        ],
        feedback=[
            RunFeedback(**record)
            for record in _SQL.rows(connection, "run_feedback", run_id=run.run_id)
        ],
        related=[
            RelatedRuns(
                record["relation"], RunRow.of(record), record["is_reference"], record["diverged"]
            )
            for record in related
        ],
    )


def _read_transcript(warehouse: Warehouse, summary: RunRow) -> RunTranscript:
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, [summary.trace_id]), traces, keep_prompts=True)
    trace = traces.get(summary.trace_id, Trace(summary.trace_id))
    if trace.replay_log:
        return RunTranscript.of_replay(trace.replay_log)
    recorded_id = summary.mirrored_run_id or summary.run_id
    run = next((run for run in trace.runs if run.run_id == recorded_id), None)
    if run is None:
        return RunTranscript()
    if summary.mirrored_run_id is None:
        return RunTranscript.of_run(run, detailed=True)
    return RunTranscript.of_shadow(run, trace, summary.version, summary.definition, detailed=True)


class _TimelineBuilder:
    """A builder of steps and calls, in which no text is longer than `max_length`."""

    def __init__(self, max_length: int, transcript: RunTranscript, calls: list[Row]) -> None:
        self._max_length, self._transcript = max_length, transcript
        self._calls: dict[int | None, list[Row]] = defaultdict(list)
        for call in calls:
            self._calls[call["step"]].append(call)

    def excerpt(self, text: str | None) -> TextExcerpt | None:
        return None if text is None else TextExcerpt(text[: self._max_length], len(text))

    def step(self, row: Row, findings: list[FindingRow]) -> TimelineStep:
        step = row["step"]
        return TimelineStep(
            **row,
            user=self.excerpt(self._transcript.user.get(step) or None),
            reasoning=self.excerpt(self._transcript.reasoning.get(step) or None),
            reply=self.excerpt(self._transcript.replies.get(step) or None),
            calls=self.calls(step),
            calls_left_out=self.calls_left_out(step),
            findings=[finding for finding in findings if finding.step == step],
        )

    def calls(self, step: int | None) -> list[TimelineCall]:
        return [
            TimelineCall(
                position=row["position"],
                tool=row["tool"],
                arguments=self.excerpt(row["arguments"]),
                result=self.excerpt(row["result"]),
                failed=row["failed"],
                executed=row["executed"],
                effect=row["effect"],
                answer=row["answer"],
                fault=row["fault"],
                duration_s=row["duration_s"],
            )
            for row in self._calls[step]
        ]

    def calls_left_out(self, step: int | None) -> int:
        shown = self._calls[step]
        return int(shown[0]["calls_in_step"]) - len(shown) if shown else 0
