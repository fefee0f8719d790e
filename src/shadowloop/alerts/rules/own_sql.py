"""The user's own query: each row that it returns is an alert."""

import math
from decimal import Decimal

import pyarrow as pa

from shadowloop.alerts import links
from shadowloop.alerts.alert import Signal
from shadowloop.alerts.lifecycle import MOST_OF_A_RULE
from shadowloop.analytics.links import run_link
from shadowloop.analytics.queries import Row
from shadowloop.analytics.user_sql import Bounds, select
from shadowloop.assembly.derived import Derived
from shadowloop.records.alert_settings import SqlRule, label_name
from shadowloop.records.errors import InputError

_MEMORY_MB = 512
_LONGEST_TEXT = 200
_NO_LABELS = ("summary", "value")


def signals_of(derived: Derived, name: str, rule: SqlRule) -> list[Signal]:
    """One more than a rule may have, where the query gives too many."""
    bounds = Bounds(seconds=rule.timeout_s, rows=MOST_OF_A_RULE + 1, memory_mb=_MEMORY_MB)
    table = select(derived, rule.query, bounds=bounds)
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
        link=run_link(run_id[:_LONGEST_TEXT])
        if run_id
        else links.runs(agent)
        if agent
        else "/runs",
    )
