"""The costly part of assembly, from traces to rows.

It needs no store, so it can run on a cluster.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Run
from shadowloop.server.config.root import Config
from shadowloop.server.config.store import OTHER, TOO_MANY_AGENTS, TOO_MANY_TRACES
from shadowloop.server.facts.outcomes import Activation, Outcome, RunVerdict
from shadowloop.server.normalize.duplicates import CallFingerprints, index_keys
from shadowloop.server.pipeline.cases import CaseEntry
from shadowloop.server.pipeline.conversations import RunContext, annotate_run, evaluate_conversation
from shadowloop.server.pipeline.feedback import (
    MatchedFeedback,
    ReceivedFeedback,
    RunIdentity,
    identities,
)
from shadowloop.server.pipeline.judged import add_judged_run, is_finished
from shadowloop.server.pipeline.pairs import (
    TRIAL_PREFIX,
    OpenQuestions,
    answers_by_question,
    latest_reviews,
)
from shadowloop.server.pipeline.references import FirstSeen, first_seen_candidates
from shadowloop.server.pipeline.replays import add_replay_rows
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.run_summaries import RunSummary
from shadowloop.server.pipeline.shadow_pairs import compare_side, summarize_pairs
from shadowloop.server.pipeline.shadows import by_candidate
from shadowloop.server.pipeline.subjects import ErasedAs, Subjects, subjects_of
from shadowloop.server.pipeline.traces import Trace
from shadowloop.server.pipeline.trials import case_key
from shadowloop.server.pipeline.warehouse import encode_locations


class TraceKeys(NamedTuple):
    """What ties a trace to others, such as its conversations and its calls' fingerprints."""

    conversations: frozenset[str] = frozenset()
    fingerprints: CallFingerprints = CallFingerprints()
    subjects: Subjects = Subjects()
    agents: tuple[str, ...] = ()
    received_ns: int = 0  # of its first run
    runs: tuple[RunIdentity, ...] = ()
    feedback: tuple[ReceivedFeedback, ...] = ()

    @classmethod
    def of(cls, trace: Trace) -> "TraceKeys":
        keys = frozenset(filter(None, map(_conversation_key, trace.runs)))
        agents = tuple(dict.fromkeys(run.agent for run in trace.runs))
        received_ns = min((run.received_ns for run in trace.runs), default=0)
        runs = tuple(identities(trace.runs))
        feedback = tuple(map(ReceivedFeedback._make, trace.feedback.items()))
        return cls(
            keys, trace.fingerprints, subjects_of(trace), agents, received_ns, runs, feedback
        )


class TraceTask(NamedTuple):
    """What a batch asks for one trace."""

    revision: int
    """The revision that its rows get."""
    signature: str | None = None
    """That of its stored rows, if it has no new facts. They are kept if it is still the same."""
    is_duplicate: bool = False
    """Whether it only repeats a model call of another trace."""
    erased_as: ErasedAs | None = None
    exceeds_conversation_limit: bool = False
    """Whether its conversation is full, so that its runs are kept outside it."""
    excess_agents: frozenset[str] = frozenset()
    """Its agents that are over the limit on agents."""
    success: tuple[tuple[str, bool], ...] = ()
    """The id and the outcome of each of its runs that has feedback."""
    feedback: tuple[MatchedFeedback, ...] = ()
    """The feedback that it holds, with the runs that each piece is about."""

    @property
    def shows_runs(self) -> bool:
        return not (self.is_duplicate or self.erased_as)


class TraceRows(NamedTuple):
    """What a batch needs to know of an assembled trace. Only a rewritten one has case entries."""

    is_rewritten: bool
    first_seen: list[tuple[str, FirstSeen]]
    case_entries: list[CaseEntry]


class AssembledTraces(NamedTuple):
    """The rows of some traces by table, and what their batch needs to know of each."""

    tables: dict[str, pa.Table]
    traces: dict[str, TraceRows]


def assemble_traces(
    traces: Mapping[str, Trace],
    keys_by_trace: Mapping[str, TraceKeys],
    tasks: Mapping[str, TraceTask],
    config: Config,
) -> AssembledTraces:
    """Return the rows of these traces.

    A conversation's rows are right only if all its traces are given.
    """
    runs = {key: _shown_runs(trace, tasks[key]) for key, trace in traces.items()}
    states = {trace_id: trace.conversation_states for trace_id, trace in traces.items()}
    contexts = evaluate_conversation(
        [run for trace_runs in runs.values() for run in trace_runs], config, states
    )
    rows, finished = Rows(), {}

    def position_in_conversation(trace_id: str) -> int:
        return max((contexts[run.run_id].earlier_events for run in runs[trace_id]), default=0)

    for trace_id in sorted(traces, key=position_in_conversation):
        trace = traces[trace_id]
        task, trace_keys, trace_runs = tasks[trace_id], keys_by_trace[trace_id], runs[trace_id]
        signature = derive_id(
            repr([contexts[run.run_id] for run in trace_runs]), repr((task.success, task.feedback))
        )
        is_rewritten, summaries = signature != task.signature, []
        if is_rewritten and trace.received_ns is not None:  # or else its facts were removed
            rows.revision = task.revision
            _add_subjects(rows, trace, trace_keys.subjects, trace.received_ns, task.erased_as)
            _add_other_facts(rows, trace, config)
            _add_limit_rejections(rows, trace_runs, task)
            _add_feedback(rows, trace, task)
            # The conversation's cached checks go by the runs as recorded, so this comes after them.
            success = dict(task.success)
            trace_runs = [
                replace(run, success=success[run.run_id]) if run.run_id in success else run
                for run in trace_runs
            ]
            summaries = _add_runs(rows, trace, trace_runs, contexts, config)
            _add_index(
                rows, trace, trace_keys.fingerprints, summaries, signature, task.is_duplicate
            )
        entries = [
            CaseEntry(case_key(summary.agent, summary.case), summary.agent, summary)
            for _, summary in summaries
        ]
        finished[trace_id] = TraceRows(is_rewritten, first_seen_candidates(trace_runs), entries)
    return AssembledTraces(rows.as_arrow(), finished)


def _shown_runs(trace: Trace, task: TraceTask) -> list[Run]:
    runs = trace.runs if task.shows_runs else []
    if task.exceeds_conversation_limit:
        runs = [replace(run, conversation_id=None) for run in runs]
    if excess := task.excess_agents:
        # Several agents' conversations of one id must not become one.
        runs = [
            replace(run, agent=OTHER, conversation_id=None) if run.agent in excess else run
            for run in runs
        ]
    return runs


def _add_limit_rejections(rows: Rows, runs: list[Run], task: TraceTask) -> None:
    if task.exceeds_conversation_limit and runs:
        rows.add("rejections", reason=TOO_MANY_TRACES, spans=len(runs))
    if task.excess_agents:
        rows.add(
            "rejections", reason=TOO_MANY_AGENTS, spans=sum(run.agent == OTHER for run in runs)
        )


def _add_subjects(
    rows: Rows, trace: Trace, subjects: Subjects, received_ns: int, erased_as: ErasedAs | None
) -> None:
    rows.add(
        "traces",
        trace_id=trace.trace_id,
        **subjects._asdict(),
        received_at=received_ns // 1000,
        is_lasting=isinstance(trace.notice, Activation),
        erased_as=erased_as,
    )


def _add_other_facts(rows: Rows, trace: Trace, config: Config) -> None:
    if trace.notice:
        rows.add_notice(trace.notice)
    if trace.replay_log:
        add_replay_rows(rows, trace.trace_id, trace.replay_log, config)
    rows.add_reviews(latest_reviews(trace.reviews).values())
    for (service, scope, dialect), spans in trace.sources.items():
        rows.add("sources", service=service, scope=scope, dialect=dialect, spans=spans)
    for reason in trace.unreadable.values():
        rows.add("rejections", reason=f"stored, but unreadable ({reason})", spans=1)


def _add_feedback(rows: Rows, trace: Trace, task: TraceTask) -> None:
    for given, given_ns, run_ids, is_replaced in task.feedback:
        rows.add(
            "feedback",
            agent=given.agent,
            **{f"{given.level}_id": given.target_id},
            success=given.success,
            comment=given.comment,
            given_at=given_ns // 1000,
            run_ids=run_ids,
            is_replaced=is_replaced,
            trace_id=trace.trace_id,
        )


def _add_runs(
    rows: Rows, trace: Trace, runs: list[Run], contexts: Mapping[str, RunContext], config: Config
) -> list[tuple[Run, RunSummary]]:
    """Add the runs' rows. Return each run with its summary, and with each of its shadows'."""
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in trace.outcomes:
        outcomes[outcome.run_id].append(outcome)
    return [
        (run, summary)
        for run in runs
        for summary in _add_run(
            rows, trace, run, contexts[run.run_id], outcomes[run.run_id], config
        )
    ]


def _add_run(
    rows: Rows,
    trace: Trace,
    recorded: Run,
    context: RunContext,
    outcomes: list[Outcome],
    config: Config,
) -> Iterator[RunSummary]:
    """Add the rows of a run and of its shadows, and yield the summary of each."""
    agent = config.agent(recorded.agent)
    run = annotate_run(recorded, context)
    rows.add_run(run, run.limits or agent.breaker)
    if run.source == "replay":
        return  # an imported one, which like a played one is compared with nothing
    rows.add_charges(run, outcomes)
    rows.add_judge_charges(run, "replies", trace.reply_verdicts)
    rows.add_judge_charges(run, "runs", trace.run_verdicts)
    answers = answers_by_question(trace.reply_verdicts, agent.judge_definition)
    questions = OpenQuestions(answers, has_judge=agent.judge_definition is not None)
    reviews = latest_reviews(trace.reviews)
    sides = [
        compare_side(run, context.checked, by_step, agent, questions, reviews)
        for by_step in by_candidate(run, outcomes)
    ]
    verdicts: dict[str, RunVerdict | None] = {}
    if rules := agent.assertions.judged:
        verdicts |= add_judged_run(rows, recorded, trace.run_verdicts, rules)
        for side in sides:
            if side.shadow and is_finished(side.shadow.run, side.outcomes):
                verdicts |= add_judged_run(rows, side.shadow.run, trace.run_verdicts, rules)
    yield replace(
        RunSummary.of(run, agent),
        pairs=tuple(summarize_pairs(run, sides, agent, verdicts)),
        reviews=tuple(item for item in reviews.values() if item.reference_run_id != run.run_id),
        answers={key: item for key, item in answers.items() if key.startswith(TRIAL_PREFIX)},
    )
    for question in questions.open_rows:
        rows.add("judge_questions", **question)
    for side in sides:
        rows.add_coverage(run, side.outcomes)
        if side.shadow:
            rows.add_run(side.shadow.run, agent.breaker)
            for pair in side.shadow.pairs:
                rows.add_pair(pair)
            yield side.shadow.summary


def _add_index(
    rows: Rows,
    trace: Trace,
    fingerprints: CallFingerprints,
    summaries: list[tuple[Run, RunSummary]],
    signature: str,
    is_duplicate: bool,
) -> None:
    entries: list[dict[str, Any]] = [
        {
            "agent": run.agent,
            "conversation_id": run.conversation_id,
            "conversation_key": _conversation_key(run),
            "case_key": case_key(summary.agent, summary.case),
            "run_key": derive_id(run.agent, run.run_id),
            "summary": summary.encode(),
        }
        for run, summary in summaries
    ]
    keys = index_keys("claimed", fingerprints.claimed)
    if not is_duplicate:
        keys += index_keys("lone", fingerprints.lone)
    entries += [{"mark": key} for key in keys]
    if trace.feedback:
        level, key = next(iter(trace.feedback)).target
        entries.append({"feedback_level": level, "feedback_key": key})
    locations: str | None = encode_locations(trace.locations)
    for entry in entries or [{}]:
        rows.add("index", trace_id=trace.trace_id, places=locations, signature=signature, **entry)
        locations = None  # one row of a trace is enough to say it


def _conversation_key(run: Run) -> str | None:
    return None if run.conversation_id is None else derive_id(run.agent, run.conversation_id)
