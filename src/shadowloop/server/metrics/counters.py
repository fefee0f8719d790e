"""The stored state behind `/metrics`: counters that never fall, and the cap on their labels."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import orjson
from pydantic import TypeAdapter

from shadowloop.records.errors import DamageError
from shadowloop.server.metrics.families import Series
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store

log = logging.getLogger(__name__)

_STATE_FILE = "metrics/counters.json"

_DIGITS = 9
"""Totals are rounded, since a sum of floats depends on the order of its terms."""

LabelKind = Literal["agent", "version", "tool", "rule"]

MAX_LABEL_LENGTH = 100
"""Longer label values are cut to this many characters."""

MAX_LABEL_VALUES: Mapping[LabelKind, int] = {"agent": 50, "version": 20, "tool": 100, "rule": 50}

_IDLE_US = 24 * 3600 * 10**6


class LabelValue(NamedTuple):
    """A name that may appear as the value of a label."""

    kind: LabelKind
    agent: str
    """The agent that the name belongs to. It is empty for an agent's own name."""

    name: str


Admitted = Mapping[LabelValue, int]
"""The names that have a label of their own. Each applies to runs received after its time, in µs."""


LastReceived = Mapping[LabelValue, int]
"""When each name was last received, in µs. The names are in order of priority."""


class Count(NamedTuple):
    """The state of one counter. `highest` is the most that its total has been."""

    highest: float = 0.0
    offset: float = 0.0

    @property
    def exported(self) -> float:
        return round(self.highest + self.offset, _DIGITS)


Counts = Mapping[Series, Count]


@dataclass(frozen=True)
class MonotonicCounters:
    """The stored state that turns the store's totals into counters that never fall.

    A total falls when a run is reassembled or judged again. Prometheus would take that for a
    restart from zero, and count the whole value again.
    """

    tables: str | None = None
    """The build of the derived tables that was last read."""

    until_us: int = 0
    """When the newest run in that reading was received."""

    admitted: Admitted = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)


_CODEC = TypeAdapter(
    tuple[str | None, int, list[tuple[LabelValue, int]], list[tuple[Series, Count]]]
)


def load_counters(store: Store) -> MonotonicCounters:
    """Return the stored counters, or empty ones if there are none or they are damaged."""
    try:
        stored = read_state(store.backend, _STATE_FILE, _CODEC.validate_json)
    except DamageError:
        path = f"{store.place}/{_STATE_FILE}"
        log.warning("%s is damaged, so the counters start again from the store's totals", path)
        return MonotonicCounters()
    if stored is None:
        return MonotonicCounters()
    tables, until_us, admitted, counts = stored
    return MonotonicCounters(tables, until_us, dict(admitted), dict(counts))


def save_counters(store: Store, counters: MonotonicCounters) -> None:
    parts = (
        counters.tables,
        counters.until_us,
        [*counters.admitted.items()],
        [*counters.counts.items()],
    )
    write_state(store.backend, _STATE_FILE, orjson.dumps(parts, default=list))


def advance_counts(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """Return the counts after new totals.

    If a total fell, its counter stays still until the fall is made up.
    """
    after = dict(counts)
    for series, total in totals.items():
        highest, offset = after.get(series, Count())
        after[series] = Count(max(highest, round(total, _DIGITS)), offset)
    return after


def rebase_counts(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """Return counts that show the same values, given the same runs' totals in rebuilt tables."""
    after = {}
    for series in {*counts, *totals}:
        total = round(totals.get(series, 0), _DIGITS)
        after[series] = Count(total, counts.get(series, Count()).exported - total)
    return after


def admit(
    admitted: Admitted, received: LastReceived, counted_until_us: int
) -> dict[LabelValue, int]:
    """Return the admitted names, with as many new ones as the caps allow.

    No name loses its place, since its runs would then make the "(other)" series jump. Versions come
    and go, so an idle one does not count against the cap. Runs that were already counted under
    "(other)" stay there.
    """
    after = dict(admitted)
    taken = {group: len(names) for group, names in _grouped(admitted).items()}
    for (kind, agent), names in _grouped(received).items():
        newest_us = max(received[name] for name in names)
        recent = {name for name in names if newest_us - received[name] < _IDLE_US}
        held, active = taken.get((kind, agent), 0), len(recent & after.keys())
        for name in (name for name in names if name not in after):
            if held < MAX_LABEL_VALUES[kind]:
                after[name] = 0
            elif kind == "version" and name in recent and active < MAX_LABEL_VALUES[kind]:
                after[name] = counted_until_us
            else:
                continue
            held, active = held + 1, active + (name in recent)
    return after


def retired_versions(admitted: Admitted, received: LastReceived) -> set[tuple[str, str]]:
    """Return the agent and name of each version that is too old to be shown."""
    versions = _grouped(name for name in admitted if name.kind == "version")
    return {
        (name.agent, name.name)
        for names in versions.values()
        for name in sorted(names, key=lambda name: -received.get(name, 0))[
            MAX_LABEL_VALUES["version"] :
        ]
    }


def agents_in(admitted: Admitted) -> list[str]:
    return [name.name for name in admitted if name.kind == "agent"]


def _grouped(names: Iterable[LabelValue]) -> Mapping[tuple[LabelKind, str], Sequence[LabelValue]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.kind, name.agent].append(name)
    return groups
