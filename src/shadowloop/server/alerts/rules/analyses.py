"""The rules that run an analysis: `divergence`, `drift` and the user's own queries."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa

from shadowloop.records.errors import InputError
from shadowloop.server.alerts.alert import MAX_OF_A_RULE, Signal, runs
from shadowloop.server.analytics.links import link, run_link
from shadowloop.server.analytics.queries import Row
from shadowloop.server.analytics.user_sql import QueryLimits, select
from shadowloop.server.config.alerts import AlertRule, SqlRule, label_name
from shadowloop.server.drift.query import read_drift
from shadowloop.server.gate.query import read_gate
from shadowloop.server.pipeline.warehouse import Warehouse


def divergence(warehouse: Warehouse, agent: str, rule: AlertRule, now_s: float) -> Iterator[Signal]:
    for candidate in warehouse.config.agent(agent).candidates:
        ruling = read_gate(warehouse, agent, candidate, now_s=now_s)
        if ruling.verdict == "reject":
            broken = (each.estimate for each in ruling.limits if each.status == "broken")
            yield Signal(
                rule="divergence",
                agent=agent,
                labels={"candidate": candidate},
                summary=f"the gate rejects {candidate} for {agent}: {ruling.reasons[0]}",
                value=next(broken, None),
                link=link("/rollout", agent=agent, candidate=candidate),
            )


_NAMED = 3


def drift(warehouse: Warehouse, agent: str, rule: AlertRule, now_s: float) -> Iterator[Signal]:
    """One alert for the agent, since one cause moves many metrics."""
    [reading] = read_drift(warehouse, agent, datetime.fromtimestamp(now_s, UTC))
    if reading.drifted and not reading.is_stale:
        named = [shift.sentence.rstrip(".") for shift in reading.moved[:_NAMED]]
        more = [f"and {len(reading.moved) - _NAMED} more"] if reading.moved[_NAMED:] else []
        yield Signal(
            rule="drift",
            agent=agent,
            summary=f"{agent} has drifted: {'; '.join(named + more)}",
            value=len(reading.moved),
            link=link("/drift", agent=agent),
        )


_MEMORY_MB = 512
_LONGEST_TEXT = 200
_NO_LABELS = ("summary", "value")


def signals_of(warehouse: Warehouse, name: str, rule: SqlRule) -> list[Signal]:
    """One more than a rule may have, where the query gives too many."""
    bounds = QueryLimits(seconds=rule.timeout_s, rows=MAX_OF_A_RULE + 1, memory_mb=_MEMORY_MB)
    table = select(warehouse, rule.query, bounds=bounds)
    labels = _label_columns(table.schema, rule)
    return [_signal(name, row, labels) for row in table.to_pylist()]


def _label_columns(schema: pa.Schema, rule: SqlRule) -> list[str]:
    """By default the text columns, since a number that changed would make another alert."""
    if rule.labels is not None:
        if missing := [name for name in rule.labels if name not in schema.names]:
            raise InputError(f'the query has no column "{missing[0]}", which "labels" names')
        return list(rule.labels)
    names = [
        each.name
        for each in schema
        if pa.types.is_string(each.type) and each.name not in _NO_LABELS
    ]
    for name in names:
        try:
            label_name(name)
        except ValueError as error:
            raise InputError(f'rename the column "{name}" with AS: {error}') from None
    return names


def _signal(name: str, row: Row, label_columns: list[str]) -> Signal:
    texts = {column: str(value) for column, value in row.items() if value not in (None, "")}
    agent, run_id = texts.get("agent"), texts.get("run_id")
    labels = {column: texts[column][:_LONGEST_TEXT] for column in label_columns if column in texts}
    labels.pop("agent", None)
    described = ", ".join(f"{column} = {text[:_LONGEST_TEXT]}" for column, text in texts.items())
    value = row.get("value")
    is_number = isinstance(value, (int, float, Decimal)) and math.isfinite(value)
    return Signal(
        rule=name,
        agent=agent,
        labels=labels,
        summary=texts.get("summary") or f"{name}: {described}",
        value=float(row["value"]) if is_number else None,
        link=run_link(run_id[:_LONGEST_TEXT]) if run_id else runs(agent) if agent else "/runs",
    )
