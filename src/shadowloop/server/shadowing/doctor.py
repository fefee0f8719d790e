"""The `doctor` command: what has arrived, what prevents shadowing it, and what to change."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shadowloop.records.errors import counted
from shadowloop.records.runs import Run, Step
from shadowloop.server.analytics.notes import (
    BudgetUse,
    configuration_notes,
    feedback_notes,
    read_budgets,
    rejection_notes,
)
from shadowloop.server.analytics.queries import Connection, Row, rows, with_views
from shadowloop.server.candidates.requests import SkipReason, build_question, load_whole_runs
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import NO_PROMPT, NO_REPLY
from shadowloop.server.normalize.dialects.openinference import AUTOGEN, OPENAI_AGENTS
from shadowloop.server.normalize.dialects.strands import STRANDS
from shadowloop.server.normalize.dialects.unknown import UNKNOWN_CALLS
from shadowloop.server.normalize.span_reader import DIALECTS
from shadowloop.server.normalize.spans import OWN_DIALECT
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import candidates_of
from shadowloop.server.shadowing.pending import describe, read_coverage

RUNS_EXAMINED = 50

_ANY_CANDIDATE = Candidate(model="any")
_CONTENT_SETTINGS = {dialect.name: dialect.content_setting for dialect in DIALECTS}
_INSTRUMENT_CLIENT = "instrument the model's client too, as with OpenInference's OpenAIInstrumentor"
_WRAP_THE_CLIENT = (
    "wrap the client's own method, such as chat.completions.create, responses.create, "
    "messages.create, generate_content or converse"
)
_FIXES = {
    "only Langfuse holds": _INSTRUMENT_CLIENT,
    "bare text": "record the list of messages that the model is sent",
    "known roles": "record the list of messages that the model is sent",
    "Logfire scrubbed": "keep these attributes with a callback in logfire.ScrubbingOptions",
    "lost attributes": "set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000",
    "lost events": "set OTEL_SPAN_EVENT_COUNT_LIMIT=10000",
    "Responses API": "use OpenInference's OpenAIInstrumentor, or wrap responses.create in sl.model",
    "not whole JSON": "unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and its OTEL_SPAN_ twin",
    "hold the system prompt": 'import whole requests, or put "system" beside "messages"',
    "tool definitions": 'record the tool schemas: tools= in sl.model, or "tools" in a transcript',
}


@dataclass(frozen=True)
class SetupProblem:
    """Something that limits what can be mirrored or compared."""

    what: str
    fix: str | None
    """What to change, or None where no setting helps."""


@dataclass(frozen=True)
class AgentDiagnosis:
    """What was found in one agent's newest runs."""

    agent: str
    runs: int
    steps: int
    mirrorable_steps: int
    problems: Sequence[SetupProblem]
    budgets: Sequence[BudgetUse]


@dataclass(frozen=True)
class Diagnosis:
    """What was found in the whole store."""

    sources: Sequence[Row]
    agents: Sequence[AgentDiagnosis]
    notes: Sequence[str]


def diagnose(warehouse: Warehouse) -> Diagnosis:
    """Return the sources of the stored spans, and the problems in each agent's newest runs."""

    def query(connection: Connection) -> list[list[Row]]:
        newest = rows(connection, "newest_runs", runs=RUNS_EXAMINED)
        return [
            newest,
            *(rows(connection, name) for name in ("sources", "known_versions", "rejections")),
            rows(connection, "unmatched_feedback"),
        ]

    newest, sources, known, rejections, unmatched = with_views(warehouse, query)
    by_agent = itertools.groupby(newest, key=lambda run: run["agent"])
    notes = [
        *(note for _, note in configuration_notes(warehouse.config, known)),
        *rejection_notes(rejections),
        *feedback_notes(unmatched),
    ]
    notes += [
        describe(experiment, reason, runs)
        for agent in sorted({row["agent"] for row in known})
        for experiment in candidates_of(agent, warehouse.config)
        for reason, runs in read_coverage(warehouse, experiment).passed_over.most_common()
    ]
    if unread := sum(row["spans"] for row in sources if row["dialect"] == UNKNOWN_CALLS.name):
        notes.append(
            f"{counted(unread, 'span')} with the attributes of model or tool calls, but in no "
            f"known dialect: they make no steps. To get steps, {UNKNOWN_CALLS.content_setting}."
        )
    if unknown := sum(row["spans"] for row in sources if row["dialect"] is None):
        notes.append(
            f"{counted(unknown, 'span')} in no known dialect: kept, but making no runs. "
            "They name no model, prompt or tool, like HTTP and database spans."
        )
    return Diagnosis(
        sources, [_diagnose_agent(warehouse, agent, list(runs)) for agent, runs in by_agent], notes
    )


def newest_steps(warehouse: Warehouse) -> dict[str, Step]:
    """Return each agent's newest step that has a model and a prompt."""
    newest = with_views(warehouse, lambda connection: rows(connection, "newest_runs", runs=5))
    loaded = load_whole_runs(warehouse, {row["trace_id"] for row in newest})
    runs = sorted((run for run, _ in loaded.values()), key=lambda run: run.started_ns or 0)
    return {run.agent: step for run in runs for step in run.steps if step.model and step.prompt}


def _diagnose_agent(warehouse: Warehouse, agent: str, newest: list[Row]) -> AgentDiagnosis:
    loaded = load_whole_runs(warehouse, {row["trace_id"] for row in newest})
    runs = [loaded[row["run_id"]][0] for row in newest if row["run_id"] in loaded]
    traces = {run.trace_id: trace for run, trace in loaded.values()}

    skipped: Counter[tuple[str, str | None]] = Counter()
    for run in runs:
        for step in run.steps:
            request = build_question(run, step, _ANY_CANDIDATE)
            if isinstance(request, SkipReason):
                dialect = traces[run.trace_id].dialect_of(step)
                skipped[request.reason, _fix(request.reason, dialect, step, run)] += 1
    problems = [
        SetupProblem(f"{counted(steps, 'step')} cannot be mirrored: {reason}", fix)
        for (reason, fix), steps in skipped.most_common()
    ]
    steps = sum(len(run.steps) for run in runs)
    from_spans = [run for run in runs if traces[run.trace_id].sources]
    return AgentDiagnosis(
        agent,
        len(runs),
        steps,
        steps - skipped.total(),
        [
            *problems,
            *_run_problems(from_spans),
            *_effect_problems(runs, warehouse.config.agent(agent)),
        ],
        read_budgets(warehouse, agent),
    )


def _fix(reason: str, dialect: str | None, step: Step, run: Run) -> str | None:
    """Return the setting that removes this reason for skipping a step, if one is known."""
    if "tool definitions" in reason and dialect == STRANDS.name:
        return "add gen_ai_tool_definitions to OTEL_SEMCONV_STABILITY_OPT_IN"
    if "tool definitions" in reason and dialect in (AUTOGEN.name, OPENAI_AGENTS.name):
        return _INSTRUMENT_CLIENT
    if reason == NO_REPLY and dialect == OWN_DIALECT:
        return f"sl.model could not read what the function returned: {_WRAP_THE_CLIENT}"
    if reason == NO_PROMPT and dialect == OWN_DIALECT:
        unread = f"sl.model found no messages in the function's arguments: {_WRAP_THE_CLIENT}"
        if any(other.decision for other in run.steps):
            return unread
        # Token counts show that the call was understood, and so that its content was withheld.
        if step.usage is None:
            return f"leave capture_content on. If it is, {unread}"
    if reason in (NO_PROMPT, NO_REPLY):
        return _CONTENT_SETTINGS.get(dialect or "")
    return next((fix for phrase, fix in _FIXES.items() if phrase in reason), None)


def _effect_problems(runs: Sequence[Run], agent: AgentConfig) -> Iterator[SetupProblem]:
    calls = [call for run in runs for call in run.calls]
    is_configured = agent.model_fields_set & {"read_tools", "handoff_tools"}
    is_declared = any(call.effect for call in calls) or any(run.declared_effects for run in runs)
    if calls and not is_configured and not is_declared:
        yield SetupProblem(
            "every tool counts as a write, so a lookup that differs counts as a different action",
            "run `shadowloop init`, which works out which tools only read",
        )


def _run_problems(runs: Sequence[Run]) -> Iterator[SetupProblem]:
    checks = (
        (
            "incomplete, and so not mirrored",
            sum(not run.complete for run in runs),
            "flush before the process exits, and export the spans above the agent's too",
        ),
        (
            "with tool calls but no model calls",
            sum(bool(run.calls) and not run.steps for run in runs),
            "instrument the model's client too, or wrap it in sl.model",
        ),
        (
            "with no conversation id, so that turns are not joined",
            sum(run.conversation_id is None for run in runs),
            "call sl.annotate(conversation=...), set gen_ai.conversation.id on a span, "
            "or name your own attribute under [attributes]",
        ),
        (
            "with no version, so that releases cannot be told apart",
            sum(run.version is None for run in runs),
            "give sl.agent a version, or set OTEL_RESOURCE_ATTRIBUTES=service.version=v1",
        ),
    )
    for what, number, fix in checks:
        if number:
            yield SetupProblem(f"{counted(number, 'run')} {what}", fix)
