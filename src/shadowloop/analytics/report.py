"""The report: divergence, context growth, breaker trips, tail latency and cost."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from shadowloop.analytics import notes
from shadowloop.analytics.intervals import clustered_interval
from shadowloop.analytics.queries import Connection, Row, rows, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError

_AGENT_SECTIONS = ("versions", "coverage", "context_by_step", "context_by_tool", "trips", "latency")
_PAIR_SECTIONS = ("by_tool", "by_turn", "examples", "same_steps")
_PAIR_KEY = ("agent", "reference", "candidate", "mode")


@dataclass(frozen=True)
class Report:
    """Each section is a flat table, named for its query."""

    generated_at: datetime
    since: datetime | None
    notes: Sequence[str]
    sections: Mapping[str, Sequence[Row]]

    def nested(self) -> dict[str, Any]:
        """The report as `--json` prints it: by agent, and then by compared pair of versions."""
        sections = self.sections
        pairs = _nest(
            sections["divergence"], _PAIR_KEY, {name: sections[name] for name in _PAIR_SECTIONS}
        )
        parts = {"divergence": pairs, **{name: sections[name] for name in _AGENT_SECTIONS}}
        return {
            "generated_at": self.generated_at.isoformat(timespec="seconds"),
            "since": self.since.isoformat(timespec="seconds") if self.since else None,
            "notes": list(self.notes),
            "agents": _nest(sections["agents"], ("agent",), parts),
        }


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


def build_report(
    derived: Derived, agent: str | None = None, since: datetime | None = None
) -> Report:
    def query(connection: Connection) -> dict[str, list[Row]]:
        since_us = int(since.timestamp() * 1e6) if since else None
        rows(connection, "scope_definitions")
        rows(connection, "scope_runs", agent=agent, since_us=since_us)
        rows(connection, "scope_pairs")
        names = (
            "agents",
            "divergence",
            *_PAIR_SECTIONS,
            *_AGENT_SECTIONS,
            "rejections",
            "known_versions",
        )
        return {name: rows(connection, name) for name in names}

    sections = with_views(derived, query)
    known, rejections = sections.pop("known_versions"), sections.pop("rejections")
    has_runs = sections["agents"] or any(row["agent"] == agent for row in known)
    if agent is not None and not has_runs:
        raise InputError(notes.no_such_agent(agent, known))

    _add_rates(sections["divergence"])
    for example in sections["examples"]:
        example.update(missed=json.loads(example["missed"]), extra=json.loads(example["extra"]))
    said = [
        *(
            note
            for name, note in notes.configuration_notes(derived.config, known)
            if agent in (None, name)
        ),
        *notes.coverage_notes(sections["coverage"]),
        *notes.rejection_notes(rejections[:5]),
        *(f"fact files are missing: commits {gap}" for gap in derived.missing()),
    ]
    return Report(datetime.now(UTC), since, said, sections)


def _add_rates(divergence: list[Row]) -> None:
    for pair in divergence:
        low, high = clustered_interval(
            pair["diverged"], pair["pairs"], pair["cases"], pair.pop("products")
        )
        pair.update(rate=pair["diverged"] / pair["pairs"], low=low, high=high)
    controls = {
        (row["agent"], row["reference"], row["mode"]): row
        for row in divergence
        if row["is_control"]
    }
    for pair in divergence:
        control = controls.get((pair["agent"], pair["reference"], pair["mode"]), {})
        pair.update(
            noise_floor=control.get("rate"),
            noise_floor_low=control.get("low"),
            noise_floor_high=control.get("high"),
        )
