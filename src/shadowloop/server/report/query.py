"""The report's figures: verdicts, divergence, agreement with operators, loops and findings."""

import json
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from shadowloop.records.errors import InputError
from shadowloop.server.analytics import notes
from shadowloop.server.analytics.loops.figures import Loops
from shadowloop.server.analytics.loops.query import query_loops
from shadowloop.server.analytics.loops.slices import Slicing
from shadowloop.server.analytics.notes import read_budgets
from shadowloop.server.analytics.patterns import describe
from shadowloop.server.analytics.queries import (
    ANALYSING,
    Connection,
    Row,
    execute,
    rows,
    with_views,
)
from shadowloop.server.gate.canary.query import recent_canaries
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.rollout.summary import candidates
from shadowloop.server.pipeline.warehouse import Warehouse, missing_facts_warning
from shadowloop.server.scores.estimates import CaseTrials, counted_curve
from shadowloop.server.stats.intervals import clustered_interval

_MAX_VERDICTS = 8
"""Each verdict reads all of its agent's runs, so the report gives only this many."""
_MAX_K = 8
_AGENT_SECTIONS = (
    "versions",
    "pass_k",
    "coverage",
    "context_by_step",
    "context_by_tool",
    "trips",
    "assertions",
    "side_effects",
    "latency",
)
_PAIR_SECTIONS = ("patterns", "by_tool", "by_turn", "examples", "same_steps")
_OPERATOR_SECTIONS = ("confusion", "never_done")
_PAIR_KEY = ("agent", "reference", "candidate", "mode", "unit")
_VERSION_KEY = ("agent", "version", "source")
_COVERAGE_FIELDS = ("coverage", "judged_steps", "chosen_steps", "reference_steps")
_VERDICT_FIELDS = (
    *("agent", "candidate", "verdict", "summary", "reasons", "not_checked", "next_step"),
    *("more_runs", "more_reviews"),
)
_pair_key = operator.itemgetter(*_PAIR_KEY)


@dataclass(frozen=True)
class Report:
    """The report, as flat tables that `nested` arranges by agent."""

    generated_at: datetime
    since: datetime | None
    notes: Sequence[str]
    sections: Mapping[str, Sequence[Row]]
    """Each table is named after the SQL file that produced it."""
    loops: Sequence[Loops]

    def nested(self) -> dict[str, Any]:
        """Return the report as `--json` prints it: by agent, and then by pair of versions."""
        sections = self.sections
        pairs = _nest(
            sections["divergence"], _PAIR_KEY, {name: sections[name] for name in _PAIR_SECTIONS}
        )
        operators = _nest(
            sections["operators"], _PAIR_KEY, {name: sections[name] for name in _OPERATOR_SECTIONS}
        )
        parts = {
            "verdicts": sections["verdicts"],
            "divergence": pairs,
            "operators": operators,
            **{name: sections[name] for name in _AGENT_SECTIONS},
        }
        agents = _nest(sections["agents"], ("agent",), parts)
        loops = {figures.agent: asdict(figures) for figures in self.loops}
        return {
            "generated_at": self.generated_at.isoformat(timespec="seconds"),
            "since": self.since.isoformat(timespec="seconds") if self.since else None,
            "notes": list(self.notes),
            "agents": [{**agent, "loops": loops.get(agent["agent"])} for agent in agents],
        }


def build_report(
    warehouse: Warehouse,
    agent: str | None = None,
    since: datetime | None = None,
    by: str = "version",
) -> Report:
    """Return the report on one agent or on all.

    `by` slices the loop figures: `version`, `model` or `label:NAME`. Raises `InputError` if `agent`
    has no runs.
    """
    slicing = Slicing(by)

    def query(connection: Connection) -> tuple[dict[str, list[Row]], list[Loops]]:
        since_us = int(since.timestamp() * 1e6) if since else None
        execute(connection, "scope_definitions")
        execute(connection, "scope_runs", agent=agent, since_us=since_us)
        execute(connection, "scope_cohorts")
        for part in ("scope_pairs", "scope_divergences", "scope_operators", "scope_findings"):
            execute(connection, part)
        execute(connection, "scope_shapes")
        names = (
            "agents",
            "divergence",
            *_PAIR_SECTIONS,
            "operators",
            *_OPERATOR_SECTIONS,
            *_AGENT_SECTIONS,
            "judged_steps",
            "unmatched_decisions",
            "unmatched_feedback",
            "unmatched_columns",
            "rejections",
            "unjudged_notes",
            "known_versions",
        )
        found = {name: rows(connection, name) for name in names}
        found["replayed"] = rows(connection, "replayed_agents", agent=agent)
        execute(connection, "drop_scope")
        return found, query_loops(connection, warehouse.config, agent, since, slicing)

    sections, loops = with_views(warehouse, query, ANALYSING)
    known, rejections = sections.pop("known_versions"), sections.pop("rejections")
    replayed = sections.pop("replayed")
    has_runs = sections["agents"] or replayed or any(row["agent"] == agent for row in known)
    if agent is not None and not has_runs:
        raise InputError(notes.no_such_agent(agent, known))

    sections["verdicts"] = _verdicts(warehouse, sections)
    sections["pass_k"] = list(_pass_k(sections["pass_k"]))
    _add_rates(sections["divergence"])
    _add_coverage(sections["divergence"], sections.pop("judged_steps"))
    pairs = {_pair_key(pair): pair for pair in sections["divergence"]}
    for pattern in sections["patterns"]:
        _complete_pattern(pattern, pairs[_pair_key(pattern)])
    for row in sections["operators"]:
        pair = pairs[_pair_key(row)]
        row.update(low=1 - pair["high"], high=1 - pair["low"])
    for example in sections["examples"]:
        example.update(missed=json.loads(example["missed"]), extra=json.loads(example["extra"]))
    all_notes = [
        *(
            note
            for name, note in notes.configuration_notes(warehouse.config, known)
            if agent in (None, name)
        ),
        *notes.replay_notes(replayed, known),
        *notes.coverage_notes(sections["coverage"]),
        *(
            str(use)
            for row in sections["agents"]
            for use in read_budgets(warehouse, row["agent"])
            if use.waiting
        ),
        *notes.decision_notes(sections.pop("unmatched_decisions")),
        *notes.feedback_notes(sections.pop("unmatched_feedback")),
        *notes.column_notes(sections.pop("unmatched_columns")),
        *notes.judge_notes(sections.pop("unjudged_notes")),
        *notes.rejection_notes(rejections[:5]),
        *map(missing_facts_warning, warehouse.missing()),
    ]
    return Report(datetime.now(UTC), since, all_notes, sections, loops)


def _nest(
    owners: Sequence[Row], key: Sequence[str], parts: Mapping[str, Sequence[Row]]
) -> list[Row]:
    """Give each owner the rows of each part that share its key, less the key's columns."""
    key_of = operator.itemgetter(*key)
    nested = {key_of(owner): {**owner, **{name: [] for name in parts}} for owner in owners}
    for name, part in parts.items():
        for row in part:
            nested[key_of(row)][name].append(
                {column: row[column] for column in row if column not in key}
            )
    return list(nested.values())


def _verdicts(warehouse: Warehouse, sections: Mapping[str, Sequence[Row]]) -> list[Row]:
    """Return the gate's verdict on each candidate in the report. It uses all runs, however old."""
    compared = {(pair["agent"], pair["candidate"]) for pair in sections["divergence"]}
    canaries = (found.result.subject for found in recent_canaries(warehouse, None, time.time()))
    agents = {row["agent"] for row in sections["versions"]}
    compared |= {(found.agent, found.candidate) for found in canaries if found.agent in agents}
    names = [(target.agent, target.candidate) for target in candidates(warehouse, None)]
    shown = [key for key in names if key in compared][:_MAX_VERDICTS]
    results = (read_gate(warehouse, *key).as_json() for key in shown)
    return [{name: result[name] for name in _VERDICT_FIELDS} for result in results]


def _pass_k(counts: Sequence[Row]) -> Iterator[Row]:
    for owner, version_rows in groupby(counts, operator.itemgetter(*_VERSION_KEY)):
        case_counts = {
            CaseTrials(row["passed"], row["trials"]): row["cases"] for row in version_rows
        }
        for point in counted_curve(case_counts, _MAX_K):
            yield {
                **dict(zip(_VERSION_KEY, owner, strict=True)),
                "k": point.x,
                "pass_k": point.value,
                "low": point.low,
                "high": point.high,
                "cases": point.cases,
            }


def _add_rates(divergence: list[Row]) -> None:
    """Add the rate, its interval and the noise floor to each row."""
    for pair in divergence:
        low, high = clustered_interval(
            pair["diverged"], pair["pairs"], pair["cases"], pair.pop("products")
        )
        pair.update(rate=pair["diverged"] / pair["pairs"], low=low, high=high)
    controls = {
        (row["agent"], row["reference"], row["unit"]): row
        for row in divergence
        if row["is_control"]
    }
    for pair in divergence:
        control = controls.get((pair["agent"], pair["reference"], pair["unit"]), {})
        pair.update(
            noise_floor=control.get("rate"),
            noise_floor_low=control.get("low"),
            noise_floor_high=control.get("high"),
            noise_floor_pairs=control.get("pairs"),
        )


def _add_coverage(divergence: list[Row], judged_steps: Sequence[Row]) -> None:
    """Add the coverage to each row. Trials are compared whole or not at all, so they have none."""
    found = {_pair_key(row): row for row in judged_steps}
    for pair in divergence:
        counts = found.get(_pair_key(pair), {})
        pair.update({name: counts.get(name) for name in _COVERAGE_FIELDS})


def _complete_pattern(pattern: Row, pair: Row) -> None:
    """Add a pattern's description, rate and noise floor.

    A control that never shows the pattern has a rate of 0. Its own failures are not counted.
    """
    pattern.update(description=describe(pattern), rate=pattern["pairs"] / pair["pairs"])
    pattern["noise_floor"] = None
    if pair["noise_floor_pairs"] and pattern["kind"] != "failed":
        cases, pairs = pattern["control_cases"] or 0, pattern["control_pairs"] or 0
        pattern.update(
            control_cases=cases, control_pairs=pairs, noise_floor=pairs / pair["noise_floor_pairs"]
        )
