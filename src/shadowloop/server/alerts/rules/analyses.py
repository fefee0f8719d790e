"""The rules that run an analysis: `divergence`, `drift` and the user's own queries."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa

from shadowloop.records.errors import InputError, counted, listed
from shadowloop.server.alerts.alert import MAX_ALERTS_PER_RULE, Signal, runs_link
from shadowloop.server.analytics.links import link, run_link
from shadowloop.server.analytics.queries import Row
from shadowloop.server.analytics.user_sql import QueryLimits, select
from shadowloop.server.config.alerts import AlertRule, SqlRule, label_name
from shadowloop.server.drift.query import read_drift
from shadowloop.server.drift.samples import Drift
from shadowloop.server.gate.query import read_gate
from shadowloop.server.pipeline.warehouse import Warehouse

_MIN_SENTENCES, _MAX_SENTENCES = 3, 6
_MAX_VERSIONS = 3

_MEMORY_MB = 512
_MAX_TEXT_LENGTH = 200
_NON_LABEL_COLUMNS = ("summary", "value")


def divergence(warehouse: Warehouse, agent: str, rule: AlertRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal for each configured candidate that the gate rejects."""
    for candidate in warehouse.config.agent(agent).candidates:
        result = read_gate(warehouse, agent, candidate, now_s=now_s)
        if result.verdict == "reject" and not result.version:  # `canary` reports live traffic.
            broken = (limit.estimate for limit in result.limits if limit.status == "broken")
            yield Signal(
                rule="divergence",
                agent=agent,
                labels={"candidate": candidate},
                summary=f"the gate rejects {candidate} for {agent}: {result.reasons[0]}",
                value=next(broken, None),
                link=link("/rollout", agent=agent, candidate=candidate),
            )


def drift(warehouse: Warehouse, agent: str, rule: AlertRule, now_s: float) -> Iterator[Signal]:
    """Yield a signal if the agent has drifted.

    There is only one, since one cause moves many metrics.
    """
    [result] = read_drift(warehouse, agent, datetime.fromtimestamp(now_s, UTC))
    if result.drifted and not result.is_stale:
        yield Signal(
            rule="drift",
            agent=agent,
            # A harm is news, even while an alert about a harmless change is firing.
            labels={"harm": "true"} if result.moved[0].is_harm else {},
            summary=_drift_summary(result),
            value=len(result.moved),
            link=link("/drift", agent=agent),
        )


def _drift_summary(result: Drift) -> str:
    """Return what moved. Every harm is named, if need be without its figures."""
    shifts = result.headlines(_MIN_SENTENCES)
    parts = [shift.sentence.rstrip(".") for shift in shifts[:_MAX_SENTENCES]]
    if rest := shifts[_MAX_SENTENCES:]:
        names = dict.fromkeys(shift.subject or f"{shift.value} errors" for shift in rest)
        parts.append(f"also {listed(list(names))}")
    if lesser := len(result.moved) - len(shifts):
        parts.append(f"and {counted(lesser, 'lesser change')}")
    versions = [name for name in result.recent_versions[:_MAX_VERSIONS] if name != "unversioned"]
    return f"{result.agent} {listed(versions)}".rstrip() + f" has drifted: {'; '.join(parts)}"


def sql_signals(warehouse: Warehouse, name: str, rule: SqlRule) -> list[Signal]:
    """Return a signal for each row of a user's query.

    At most one row more than the limit is read, so that the caller can tell that there are too
    many.
    """
    bounds = QueryLimits(seconds=rule.timeout_s, rows=MAX_ALERTS_PER_RULE + 1, memory_mb=_MEMORY_MB)
    table = select(warehouse, rule.query, bounds=bounds)
    labels = _label_columns(table.schema, rule)
    return [_row_signal(name, row, labels) for row in table.to_pylist()]


def _label_columns(schema: pa.Schema, rule: SqlRule) -> list[str]:
    """Return the columns that identify an alert.

    The default is the text columns, since a number that changed would make a new alert.
    """
    if rule.labels is not None:
        if missing := [name for name in rule.labels if name not in schema.names]:
            raise InputError(f'the query has no column "{missing[0]}", which "labels" names')
        return list(rule.labels)
    names = [
        column.name
        for column in schema
        if pa.types.is_string(column.type) and column.name not in _NON_LABEL_COLUMNS
    ]
    for name in names:
        try:
            label_name(name)
        except ValueError as error:
            raise InputError(f'rename the column "{name}" with AS: {error}') from None
    return names


def _row_signal(name: str, row: Row, label_columns: list[str]) -> Signal:
    texts = {column: str(value) for column, value in row.items() if value not in (None, "")}
    agent, run_id = texts.get("agent"), texts.get("run_id")
    labels = {
        column: texts[column][:_MAX_TEXT_LENGTH] for column in label_columns if column in texts
    }
    labels.pop("agent", None)
    described = ", ".join(f"{column} = {text[:_MAX_TEXT_LENGTH]}" for column, text in texts.items())
    value = row.get("value")
    is_number = isinstance(value, (int, float, Decimal)) and math.isfinite(value)
    return Signal(
        rule=name,
        agent=agent,
        labels=labels,
        summary=texts.get("summary") or f"{name}: {described}",
        value=float(row["value"]) if is_number else None,
        link=run_link(run_id[:_MAX_TEXT_LENGTH])
        if run_id
        else runs_link(agent)
        if agent
        else "/runs",
    )
