"""Class what came of the faults in a recording, by the rules that a replay uses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Said
from shadowloop.records.faults import FaultOutcome
from shadowloop.records.runs import ToolCall
from shadowloop.rules.assertions.checker import Checker
from shadowloop.rules.replay.fault_outcomes import classify
from shadowloop.testing.recording import Recording, Row

_CALLS = """
    SELECT own.* FROM tool_calls AS own JOIN runs USING (run_id)
    ORDER BY runs.started_at, run_id, own.position
"""
_CALL_FIELDS = {field.name for field in fields(ToolCall)}


def outcomes_of(recording: Recording, results: Mapping[str, object]) -> list[FaultOutcome]:
    """`results` are what the runs in question returned, by their ids."""
    runs = {run.run_id: run for run in recording.runs if run.run_id in results}

    def outermost(run_id: str) -> str:
        while run_id in runs and runs[run_id].parent_run_id in runs:
            run_id = runs[run_id].parent_run_id
        return run_id

    calls: dict[str, list[ToolCall]] = defaultdict(list)
    for row in recording.sql(_CALLS):
        calls[outermost(row.run_id)].append(_as_call(row))
    broken: dict[str, set[str]] = defaultdict(set)
    for finding in recording.findings:
        broken[outermost(finding.run_id)].add(finding.rule)

    def outcome(run: Row) -> FaultOutcome:
        agent, made = recording.config.agent(run.agent), calls[run.run_id]
        rules = broken[run.run_id].union(_broken_by(results[run.run_id], made, agent))
        return classify(made, rules, agent, crashed=run.status not in ("ok", "paused"))

    return [outcome(run) for run in runs.values() if any(c.fault for c in calls[run.run_id])]


def _as_call(row: Row) -> ToolCall:
    return ToolCall(**{name: value for name, value in vars(row).items() if name in _CALL_FIELDS})


def _broken_by(result: object, calls: Sequence[ToolCall], agent: Agent) -> Iterator[str]:
    """Spans hold only a model's words, and the agent's code may return others."""
    checker = Checker(agent, map(Called, calls))
    for text in result.values() if isinstance(result, dict) else [result]:
        if isinstance(text, str):
            checker.judge(Said(0, text))
    return (finding.rule for finding in checker.conclude())
