"""The counters and histograms that are read from the store, and the cap on their labels."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import orjson
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString
from pydantic import TypeAdapter

from shadowloop.records.errors import DamageError
from shadowloop.server.storage.state_files import read_state, write_state
from shadowloop.server.storage.store import Store

Kind = Literal["agent", "version", "tool", "rule"]

OTHER = "(other)"
LONGEST = 100  # characters
MOST: Mapping[Kind, int] = {"agent": 50, "version": 20, "tool": 100, "rule": 50}
_IDLE_US = 24 * 3600 * 10**6


class LabelValue(NamedTuple):
    """`agent` is the one that it belongs to, and empty for an agent."""

    kind: Kind
    agent: str
    name: str


Admitted = Mapping[LabelValue, int]  # the label holds for runs received after this time, in µs
Seen = Mapping[LabelValue, int]  # when it was last received, in µs; the most deserving first


def admit(admitted: Admitted, seen: Seen, counted_until_us: int) -> dict[LabelValue, int]:
    """No name loses its place, since its runs would then make `OTHER` jump.

    Versions come and go, so one that is idle does not count against the cap. The runs that a
    latecomer already had under `OTHER` stay there.
    """
    after = dict(admitted)
    taken = {group: len(names) for group, names in _grouped(admitted).items()}
    for (kind, agent), names in _grouped(seen).items():
        newest_us = max(seen[name] for name in names)
        recent = {name for name in names if newest_us - seen[name] < _IDLE_US}
        held, active = taken.get((kind, agent), 0), len(recent & after.keys())
        for name in (name for name in names if name not in after):
            if held < MOST[kind]:
                after[name] = 0
            elif kind == "version" and name in recent and active < MOST[kind]:
                after[name] = counted_until_us
            else:
                continue
            held, active = held + 1, active + (name in recent)
    return after


def retired_versions(admitted: Admitted, seen: Seen) -> set[tuple[str, str]]:
    """Each agent's versions but for its latest, which are all that is shown."""
    versions = _grouped(name for name in admitted if name.kind == "version")
    return {
        (name.agent, name.name)
        for names in versions.values()
        for name in sorted(names, key=lambda name: -seen.get(name, 0))[MOST["version"] :]
    }


def agents_in(admitted: Admitted) -> list[str]:
    return [name.name for name in admitted if name.kind == "agent"]


def _grouped(names: Iterable[LabelValue]) -> Mapping[tuple[Kind, str], Sequence[LabelValue]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.kind, name.agent].append(name)
    return groups


# A family's name, and its labels' values. A histogram's has one more: a bucket's number, or SUM.
Series = tuple[str, tuple[str, ...]]
SUM = "sum"
Values = Mapping[tuple[str, ...], float]


class CounterSpec(NamedTuple):
    """`column` of the query in sql/, by its other columns `labels`. NULL makes no series."""

    query: str
    column: str
    labels: tuple[str, ...]
    meaning: str


class HistogramSpec(NamedTuple):
    """`figure` is a column of `runs`."""

    figure: str
    bounds: Sequence[float]
    meaning: str


VERSION = ("agent", "version")
_TOOL, _RULE = ("agent", "tool"), (*VERSION, "rule")
_PAIR = ("agent", "reference", "candidate", "role", "unit", "kind")

COUNTERS = {
    "runs": CounterSpec("runs", "runs", (*VERSION, "status", "success"), "Live runs that ended."),
    "steps": CounterSpec("usage", "steps", VERSION, "Steps of live runs."),
    "input_tokens": CounterSpec("usage", "input_tokens", VERSION, "Input tokens, as reported."),
    "output_tokens": CounterSpec("usage", "output_tokens", VERSION, "Output tokens, as reported."),
    "cost_usd": CounterSpec("usage", "cost_usd", VERSION, "Cost of the runs whose cost is known."),
    "unpriced_runs": CounterSpec("usage", "unpriced_runs", VERSION, "Runs whose cost is unknown."),
    "runs_with_trips": CounterSpec("usage", "runs_with_trips", VERSION, "Runs with any trip."),
    "runs_with_assertion_failures": CounterSpec(
        "usage", "runs_with_assertion_failures", VERSION, "Runs that broke any assertion."
    ),
    "tool_calls": CounterSpec("tools", "calls", _TOOL, "Tool calls of live runs."),
    "tool_failures": CounterSpec("tools", "failures", _TOOL, "Tool calls that failed."),
    "trips": CounterSpec("findings", "trips", _RULE, "Runs that tripped this breaker rule."),
    "assertion_failures": CounterSpec(
        "findings", "assertion_failures", _RULE, "Runs that broke this assertion."
    ),
    "comparisons": CounterSpec(
        "comparisons", "comparisons", _PAIR, "Comparisons with the reference."
    ),
    "divergences": CounterSpec(
        "comparisons", "divergences", _PAIR, "Those that diverged; the control's are the floor."
    ),
    "shadow_steps": CounterSpec(
        "shadow_steps",
        "steps",
        ("agent", "candidate", "mode", "result"),
        "What became of the steps that were chosen for a candidate.",
    ),
    "shadow_cost_usd": CounterSpec(
        "shadow_spend", "usd", ("agent", "candidate"), "What shadows and judges were charged."
    ),
}
HISTOGRAMS = {
    "run_duration_seconds": HistogramSpec(
        "duration_s", (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 900), "A run's duration."
    ),
    "run_steps": HistogramSpec(
        "steps", (1, 2, 3, 5, 8, 12, 20, 30, 50, 100, 250), "A run's steps."
    ),
    "run_peak_context_tokens": HistogramSpec(
        "peak_context_tokens",
        [1000 * 2**power for power in range(11)],
        "A run's largest context, as reported.",
    ),
}


def gauge(name: str, meaning: str, labels: str, values: Values) -> Metric:
    family = GaugeMetricFamily(f"shadowloop_{name}", meaning, labels=labels.split())
    for label_values, value in sorted(values.items()):
        family.add_metric(label_values, value)
    return family


def labels_of(series: Series) -> dict[str, str]:
    name, values = series
    return dict(zip(COUNTERS[name].labels if name in COUNTERS else VERSION, values, strict=False))


def as_families(counts: Mapping[Series, float]) -> Iterator[Metric]:
    by_name: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for (name, labels), count in sorted(counts.items()):
        by_name[name][labels] = count
    for name, counted in COUNTERS.items():
        counter = CounterMetricFamily(f"shadowloop_{name}", counted.meaning, labels=counted.labels)
        for labels, count in by_name[name].items():
            counter.add_metric(labels, count)
        yield counter
    for name, bucketed in HISTOGRAMS.items():
        yield _histogram(name, bucketed, by_name[name])


def _histogram(
    name: str, bucketed: HistogramSpec, cells: Mapping[tuple[str, ...], float]
) -> Metric:
    histogram = HistogramMetricFamily(f"shadowloop_{name}", bucketed.meaning, labels=VERSION)
    bounds = [*map(floatToGoString, bucketed.bounds), "+Inf"]
    for labels in dict.fromkeys(cell[:-1] for cell in cells):
        buckets = [(bound, cells[*labels, str(number)]) for number, bound in enumerate(bounds)]
        histogram.add_metric(labels, buckets, cells[*labels, SUM])
    return histogram


# Make counters of the store's totals, which fall when a run is reassembled or judged anew.
#
# Prometheus takes any fall for a restart from zero, and so counts the whole value again.


log = logging.getLogger(__name__)

_NOTE = "metrics/counters.json"
_ROUNDING = 9  # digits: a sum of floats differs with the order of its terms


class Count(NamedTuple):
    """The counter shows `highest + offset`, where `highest` is the most that the total has been."""

    highest: float = 0.0
    offset: float = 0.0

    @property
    def shown(self) -> float:
        return round(self.highest + self.offset, _ROUNDING)


Counts = Mapping[Series, Count]


@dataclass(frozen=True)
class MonotonicCounters:
    """`tables` names the build of the tables that was read, and `until_us` its newest run."""

    tables: str | None = None
    until_us: int = 0
    admitted: Admitted = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)


def advanced(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """A total that fell holds its counter still until it has made up the fall."""
    after = dict(counts)
    for series, total in totals.items():
        highest, offset = after.get(series, Count())
        after[series] = Count(max(highest, round(total, _ROUNDING)), offset)
    return after


def rebased(counts: Counts, totals: Mapping[Series, float]) -> dict[Series, Count]:
    """The same counters, where `totals` are those of the same runs under another judgement."""
    after = {}
    for series in {*counts, *totals}:
        total = round(totals.get(series, 0), _ROUNDING)
        after[series] = Count(total, counts.get(series, Count()).shown - total)
    return after


_FORMAT = TypeAdapter(
    tuple[str | None, int, list[tuple[LabelValue, int]], list[tuple[Series, Count]]]
)


def load_ledger(store: Store) -> MonotonicCounters:
    try:
        note = read_state(store.backend, _NOTE, _FORMAT.validate_json)
    except DamageError:
        path = f"{store.place}/{_NOTE}"
        log.warning("%s is damaged, so the counters start again from the store's totals", path)
        return MonotonicCounters()
    if note is None:
        return MonotonicCounters()
    tables, until_us, admitted, counts = note
    return MonotonicCounters(tables, until_us, dict(admitted), dict(counts))


def save_ledger(store: Store, ledger: MonotonicCounters) -> None:
    parts = ledger.tables, ledger.until_us, [*ledger.admitted.items()], [*ledger.counts.items()]
    write_state(store.backend, _NOTE, orjson.dumps(parts, default=list))
