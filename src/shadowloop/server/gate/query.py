"""The gate's entry point, which loads a candidate's evidence from the store and decides on it."""

import difflib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from shadowloop.records.errors import sentence
from shadowloop.server.analytics import notes
from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.analytics.notes import read_budgets
from shadowloop.server.analytics.queries import ANALYSING, Connection, Queries, Row, with_tables
from shadowloop.server.comparison.divergence import has_labels, is_sampled
from shadowloop.server.config.candidates import Candidate, selection
from shadowloop.server.config.root import AgentConfig, Config, table_digest
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.gate.canary.query import read_canary
from shadowloop.server.gate.decision import GateSnapshot
from shadowloop.server.gate.evidence import (
    GateConversations,
    GateEvidence,
    SettingSource,
    UnfinishedTrials,
)
from shadowloop.server.gate.results import Basis, GateResult, GateTarget, Stage
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.gate")
_TABLES = ("agents", "conversations", "pair_summaries", "starts")
_HUMAN = "human"
_CACHE: QueryCache[GateSnapshot] = QueryCache(max_entries=64)

# A conversation with no shadow is expected to get one within this time. After that it was never
# picked up, for example because `serve` was down. Leaving those out adds no bias, because it does
# not depend on the answers.
_MAX_SHADOW_DELAY_S = 900


def read_gate(
    warehouse: Warehouse,
    agent: str,
    candidate: str,
    reference: str | None = None,
    now_s: float | None = None,
    stage: Stage | None = None,
) -> GateResult:
    """Return the verdict on a candidate: on its live traffic if it has any, else on its shadows.

    A rejection on either stands. Otherwise `stage` can choose which of the two must promote.

    An agent or a candidate that is not in the store gives a hold, and not an error. `reference`
    defaults to the agent's. With the same `warehouse`, calling again is cheap until the store
    changes.
    """
    target = GateTarget(agent=agent, candidate=candidate, reference=reference)
    before = assess(warehouse, target, now_s)[0]
    canary = read_canary(warehouse, target, time.time() if now_s is None else now_s)
    if canary is None:
        if stage != "canary" or before.verdict == "reject":
            return before
        version = warehouse.config.agent(agent).version_of(candidate)
        return GateResult.without_evidence(
            replace(target, reference=before.subject.reference),
            f'"{version}" has no live traffic to compare with an earlier version\'s.',
            f'Send it traffic. If its runs have another version than "{version}", give that as the '
            "candidate's ships_as.",
        )
    live = canary.result
    if live.verdict == "reject":
        return live
    if before.subject.reference != live.subject.reference:
        # Either the canary has become the reference, or it is an old version that is tried again.
        is_tried_again = before.subject.basis and before.subject.reference != live.version
        if not is_tried_again:
            return live
        stage = stage or "shadow"
    return before if before.verdict == "reject" or stage == "shadow" else live


def assess(
    warehouse: Warehouse, target: GateTarget, now_s: float | None = None
) -> tuple[GateResult, Assessment | None]:
    """Return the verdict on shadows or trials, and its assessment if there is any evidence.

    Once a canary has become the reference, this is the verdict against the version before it. The
    later shadows only compare it with itself.
    """
    settings = warehouse.config.agent(target.agent)

    def clock() -> float:
        return time.time() if now_s is None else now_s

    def read() -> GateSnapshot:
        read_s = clock()
        loaded = with_tables(
            warehouse,
            _TABLES,
            lambda tables: _load_evidence(tables, target, warehouse.config, read_s),
            ANALYSING,
        )
        uses = read_budgets(warehouse, target.agent)
        budget_notes = [
            str(use) for use in uses if use.waiting and target.candidate in use.candidates
        ]
        if isinstance(loaded, GateEvidence):
            loaded = replace(loaded, budget_notes=budget_notes)
        else:
            loaded = replace(loaded, reasons=[*loaded.reasons, *budget_notes])
        return GateSnapshot(loaded, settings.gate, read_s)

    reading = _CACHE.get_current(warehouse, target, read, lambda last: last.is_valid_at(clock()))
    result, assessment = reading.at(clock())
    is_reference = result.subject.reference == settings.version_of(target.candidate)
    if is_reference and not target.reference and (live := read_canary(warehouse, target, clock())):
        earlier = assess(warehouse, replace(target, reference=live.result.subject.reference), now_s)
        if earlier[1] is not None:
            return earlier
    return result, assessment


def _load_evidence(
    tables: Connection, target: GateTarget, config: Config, now_s: float
) -> GateEvidence | GateResult:
    """Return the evidence, or a hold that says why there is none."""
    settings = config.agent(target.agent)
    agent = next(iter(_SQL.rows(tables, "agent", agent=target.agent)), None)
    if agent is None:
        reason = notes.no_such_agent(target.agent, _SQL.rows(tables, "versions"))
        return GateResult.without_evidence(target, sentence(reason))
    is_default_reference = target.reference is None
    target = replace(target, reference=target.reference or agent["reference"])
    configured = settings.candidates.get(target.candidate)
    stored = _SQL.rows(tables, "definitions", agent=target.agent, candidate=target.candidate)
    usable = _usable_definitions(stored, target, configured)
    if not usable:
        return _why_no_evidence(tables, target, agent["reference"], stored, settings)

    definition, mode = usable[0]["definition"], usable[0]["mode"]
    basis: Basis = (
        "trials" if not definition else "step shadows" if mode == "step" else "run shadows"
    )
    target = replace(target, basis=basis, definition=definition)
    control, control_definition = _control(settings, target, mode, usable)
    names = {
        name: getattr(target, name) for name in ("agent", "candidate", "reference", "definition")
    }
    table = _SQL.table(tables, "pairs", **names, control_definition=control_definition)
    rows = GateConversations(_with_pending_runs(table, configured))
    judged = settings.assertions.judged
    unshadowed = []
    if definition and configured:
        since_s = max(now_s - _MAX_SHADOW_DELAY_S, rows["active_s"].min() - 1)
        recent = _SQL.rows(tables, "unshadowed", **names, since_s=since_s)
        # `shadow` works back from the newest, so only `serve` is expected to take an earlier one.
        first_s = rows["began_s"].min()
        served_s = _served_since_s(tables, target, configured, config)
        due = (row for row in recent if row["began_s"] > first_s or row["active_s"] >= served_s)
        unshadowed = [row for row in due if _is_chosen(row, configured)]
    write_tools = _SQL.rows(tables, "write_tools", agent=target.agent, reference=target.reference)
    unfinished, reference_unfinished = (
        UnfinishedTrials(**_SQL.rows(tables, "unfinished", agent=target.agent, version=version)[0])
        if basis == "trials"
        else UnfinishedTrials()
        for version in (target.candidate, target.reference)
    )
    is_human = target.reference == _HUMAN
    # Trials and operators are chosen on purpose, and so is a reference that is asked for by name.
    must_be_live = bool(definition) and is_default_reference and not is_human
    return GateEvidence(
        target=target,
        conversations=rows,
        control=control,
        judge=_setting_source(
            settings.judge is not None, settings.is_judge_off, basis == "step shadows"
        ),
        judged_rules=judged,
        is_human_reference=is_human,
        reference_write_tools=frozenset(row["tool"] for row in write_tools),
        live_versions=agent["live_versions"] if must_be_live else (),
        unfinished=unfinished,
        reference_unfinished=reference_unfinished,
        unshadowed_began_s=[row["began_s"] for row in unshadowed],
        expires_s=min((row["active_s"] for row in unshadowed), default=math.inf)
        + _MAX_SHADOW_DELAY_S,
    )


def _served_since_s(
    tables: Connection, target: GateTarget, candidate: Candidate, config: Config
) -> float:
    """Return when `serve` began to shadow this candidate, or infinity if it never did."""
    identity = target.candidate, target.definition or "", selection([candidate])
    digest = table_digest(target.agent, config, *identity)
    return _SQL.rows(tables, "served_since", digest=digest)[0]["since_s"] or math.inf


def _usable_definitions(
    stored: Sequence[Row], target: GateTarget, configured: Candidate | None
) -> list[Row]:
    """Return the rows of the definition to judge. A candidate with shadows is judged on those."""
    # A configured definition is a prefix of the stored one where the entry's code is elsewhere.
    prefix = configured.definition if configured else ""
    shadows = [row for row in stored if row["definition"]]
    current = [row for row in shadows if row["definition"].startswith(prefix)]
    matching = [
        row for row in (current if shadows else stored) if row["reference"] == target.reference
    ]
    return [row for row in matching if row["definition"] == matching[0]["definition"]]


def _control(
    settings: AgentConfig, target: GateTarget, mode: str, usable: Sequence[Row]
) -> tuple[SettingSource, str | None]:
    """Return how the control is set, and the definition of the one that counts."""
    if target.basis == "trials" or target.reference == _HUMAN:
        return "none", None
    controls = (*settings.control, settings.candidates.get(target.reference or ""))
    configured = next((control for control in controls if control and control.mode == mode), None)
    expected = configured or settings.control_for(target.candidate)
    stored = [row["control_definition"] for row in usable if row["control_definition"]]
    matching = [
        definition
        for definition in stored
        if expected and definition.startswith(expected.definition)
    ]
    # A candidate that only the options of `shadow` described had the default control too.
    setting = _setting_source(configured is not None, settings.is_control_off, mode == "step")
    if setting in ("configured", "off"):
        return setting, next(iter(matching), None)
    return setting, next(iter(matching or stored), None)


def _setting_source(is_configured: bool, is_off: bool, has_default: bool) -> SettingSource:
    if is_configured:
        return "configured"
    return "off" if is_off else "default" if has_default else "none"


def _is_chosen(conversation: Row, candidate: Candidate) -> bool:
    is_in_sample = is_sampled(conversation["conversation_key"], candidate.sample)
    return is_in_sample and has_labels(orjson.loads(conversation["labels"]), candidate)


def _with_pending_runs(table: pa.Table, configured: Candidate | None) -> pa.Table:
    """Return the table, counting as pending the turns that the candidate has yet to begin."""
    steps = np.zeros(len(table), np.int64)
    column = table["untaken_runs"].combine_chunks()
    runs: list[dict[str, Any]] = column.flatten().to_pylist()
    for row, run in zip(pc.list_parent_indices(column).to_pylist(), runs, strict=True):
        if configured is None or has_labels(orjson.loads(run["labels"]), configured):
            steps[row] += run["steps"]
    for name in ("due_steps", "pending_steps"):
        position = table.schema.get_field_index(name)
        table = table.set_column(position, name, pc.add(table[name], pa.array(steps)))
    return table


def _why_no_evidence(
    tables: Connection,
    target: GateTarget,
    incumbent: str,
    stored: Sequence[Row],
    settings: AgentConfig,
) -> GateResult:
    """Return a hold that says why the candidate has nothing to compare, and what to do."""
    candidate, reference = target.candidate, target.reference or incumbent

    def hold(reason: str, next_step: str | None = None) -> GateResult:
        return GateResult.without_evidence(target, reason, next_step)

    if candidate == reference:
        return hold(
            f'"{reference}" is the reference, so its further runs are the control.',
            "To gate it against itself, run it under another name too.",
        )
    if candidate == _HUMAN:
        return hold(
            "Operators are no candidate.", "To hold a candidate to them, give --reference human."
        )
    versions = _SQL.rows(tables, "versions")
    names = {row["version"] for row in versions if row["agent"] == target.agent}
    for role, name, known in (
        ("reference", reference, names | {_HUMAN}),
        ("candidate", candidate, {*names, *settings.candidates} - {reference}),
    ):
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            advice = f'; did you mean "{near[0]}"?' if near else "."
            return hold(f'The {role} "{name}" has no runs{advice}')

    shadow = (
        f"Leave `shadowloop serve` running, or run `shadowloop shadow --agent {target.agent} "
        f"--candidate {candidate}`."
    )
    shadows = [row for row in stored if row["definition"]]
    if any(row["reference"] == reference for row in shadows):
        return hold(
            f'"{candidate}" was edited, which restarts its test, and has no runs since.', shadow
        )
    if shadows and reference == _HUMAN:
        return hold(
            f'None of the conversations that "{candidate}" was given could be compared: no '
            "operator's decision has their case.",
            "Give the agent's runs the same `case` as the decisions.",
        )
    if shadows:
        return hold(
            f'"{candidate}" was compared with "{shadows[0]["reference"]}", and the reference is '
            f'now "{reference}".',
            shadow,
        )
    if reference != incumbent:
        return hold(
            f'"{candidate}" has no shadows, and trials are compared only with the agent\'s '
            f'reference, "{incumbent}".',
            f'Set reference = "{reference}" in the agent\'s configuration.',
        )
    return hold(
        f'"{candidate}" has no runs that are paired with "{reference}": that needs a shadow, or '
        "trials with the same `case` as the reference's.",
        shadow if candidate in settings.candidates else None,
    )
