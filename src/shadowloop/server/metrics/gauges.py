"""The gauges: verdicts, drift, waiting work, alerts, lag and the store's size."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.alerts.alert import Alert, DeliveryStatus, State
from shadowloop.server.analytics.queries import Row, with_tables
from shadowloop.server.config.store import OTHER
from shadowloop.server.drift.query import read_drift
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import Verdict
from shadowloop.server.metrics.families import Values, gauge, labels_of
from shadowloop.server.metrics.totals import Totals, select
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import candidates_of, controls_of
from shadowloop.server.shadowing.pending import read_coverage
from shadowloop.server.storage.backend import StorageBackend
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.segments import stored_keys
from shadowloop.server.storage.store import DERIVED, FACTS

_MAX_UNCONFIGURED_VERDICTS = 8
"""Each verdict reads all of its agent's runs, so their number is limited."""

_NO_CANDIDATES = (OTHER, "human", "unversioned")


def activity_gauges(activity: Sequence[Row]) -> Iterator[Metric]:
    """Yield each agent's time of last run and number of unfinished runs."""
    for name, column, description in (
        ("last_run_timestamp_seconds", "last_run_s", "When its newest live run was received."),
        ("incomplete_runs", "incomplete_runs", "Live runs whose root span has not come."),
    ):
        yield gauge(name, description, "agent", {(row["agent"],): row[column] for row in activity})


def gate_gauges(warehouse: Warehouse, totals: Totals) -> Iterator[Metric]:
    """Yield each candidate's verdict, and the estimate and noise floor of each limit."""
    verdicts: dict[tuple[str, ...], float] = {}
    net: dict[tuple[str, ...], float] = {}
    floors: dict[tuple[str, ...], float] = {}
    for agent, candidate in _candidates(warehouse, totals):
        result = read_gate(warehouse, agent, candidate)
        for verdict in get_args(Verdict):
            verdicts[agent, candidate, verdict] = verdict == result.verdict
        for limit in result.limits:
            if limit.estimate is not None:
                net[agent, candidate, limit.name] = limit.estimate
            if limit.noise_floor is not None:
                floors[agent, candidate, limit.name] = limit.noise_floor
    by_limit = "agent candidate limit"
    yield gauge("gate_verdict", "1 for the gate's verdict.", "agent candidate verdict", verdicts)
    yield gauge("gate_estimate", "A limit's rate net of the floor, or its ratio.", by_limit, net)
    yield gauge("gate_noise_floor", "The control's rate for a limit.", by_limit, floors)


def _candidates(warehouse: Warehouse, totals: Totals) -> list[tuple[str, str]]:
    """Return the configured candidates, and a few other versions that have been compared."""
    configured = [
        (agent, name)
        for agent in totals.agents
        for name in warehouse.config.agent(agent).candidates
    ]
    shown = (series for series in totals.counts if series not in totals.retired)
    compared = {
        (labels["agent"], labels["candidate"])
        for labels in map(labels_of, shown)
        if labels.get("role") == "candidate" and labels["candidate"] not in _NO_CANDIDATES
    }
    return configured + sorted(compared - {*configured})[:_MAX_UNCONFIGURED_VERDICTS]


def drift_gauges(warehouse: Warehouse, totals: Totals) -> Iterator[Metric]:
    """Yield whether each agent has drifted, and the strength of the evidence for each metric."""
    drifted: dict[tuple[str, ...], float] = {}
    strengths: dict[tuple[str, ...], float] = {}
    runs: Counter[str] = Counter()
    for (name, (agent, *_)), count in totals.counts.items():
        runs[agent] += int(count) if name == "runs" else 0
    for agent in totals.agents:
        if runs[agent] < warehouse.config.agent(agent).drift.min_conversations:
            continue  # It cannot be judged, and asking would take time.
        [drift] = read_drift(warehouse, agent)
        if drift.status == "not judged" or drift.is_stale:
            continue
        drifted[agent,] = drift.drifted
        for shift in drift.shifts:
            key = agent, shift.metric
            strengths[key] = max(strengths.get(key, 0), shift.strength)
    yield gauge(
        "drift", "1 if the agent has drifted; absent if it is not judged.", "agent", drifted
    )
    description = "The evidence that a metric moved, as a share of what it takes."
    yield gauge("drift_strength", description, "agent metric", strengths)


def pending_gauges(warehouse: Warehouse, totals: Totals) -> Iterator[Metric]:
    """Yield the steps that wait for each candidate, and the runs that are not mirrored to it."""
    config = warehouse.config
    known = with_tables(
        warehouse, ["agents"], lambda tables: select(tables, "references", agents=totals.agents)
    )
    coverages = [
        (experiment, read_coverage(warehouse, experiment))
        for row in known
        for experiment in (
            *candidates_of(row["agent"], config),
            *controls_of(row["agent"], config, row["reference"]),
        )
    ]
    pending: Values = {
        (experiment.agent, experiment.name, experiment.candidate.mode): coverage.pending_steps
        for experiment, coverage in coverages
    }
    description = "Steps that are chosen for a candidate, and have no outcome yet."
    yield gauge("shadow_pending_steps", description, "agent candidate mode", pending)
    passed_over: Values = {
        (experiment.agent, experiment.name, reason): runs
        for experiment, coverage in coverages
        if not experiment.is_control
        for reason, runs in coverage.passed_over.items()
    }
    description = "Stored runs that are not mirrored to a candidate."
    yield gauge("shadow_passed_over_runs", description, "agent candidate reason", passed_over)


def size_gauges(warehouse: Warehouse, totals: Totals) -> Iterator[Metric]:
    """Yield the size of the facts and of the derived tables."""
    backend = warehouse.store.backend
    sizes: Values = {
        ("facts",): _bytes_in(backend, FACTS),
        ("derived",): sum(_bytes_in(backend, f"{DERIVED}/{key}") for key in stored_keys(backend)),
    }
    yield gauge("store_bytes", "The size of the store's files.", "part", sizes)


def _bytes_in(backend: StorageBackend, folder: str) -> int:
    total = 0
    for entry in backend.listing(folder):
        with contextlib.suppress(FileNotFoundError):  # It was compacted just now.
            total += backend.size(entry)
    return total


def alert_gauges(alerts: Sequence[Alert], agents: Sequence[str]) -> Iterator[Metric]:
    """Yield the numbers of alerts by state, by rule and by delivery status."""
    states: Counter[tuple[str, ...]] = Counter({(state,): 0 for state in get_args(State)})
    states.update((alert.state,) for alert in alerts)
    yield gauge("alerts", "shadowloop's own alerts.", "state", states)

    firing: Counter[tuple[str, ...]] = Counter(
        (alert.rule, (alert.agent or "") if alert.agent in (None, *agents) else OTHER)
        for alert in alerts
        if alert.state == "firing" and not alert.silenced_until
    )
    yield gauge("alerts_firing", "Those that are firing, and not silenced.", "rule agent", firing)

    statuses: Counter[tuple[str, ...]] = Counter(
        {(status,): 0 for status in get_args(DeliveryStatus)}
    )
    statuses.update(
        (alert.delivery_status(channel),) for alert in alerts for channel in alert.deliveries
    )
    yield gauge("alert_deliveries", "How each alert stands with each channel.", "status", statuses)


def assembly_lag_s(warehouse: Warehouse) -> float:
    """Return the age of the oldest commit that is not yet in the tables."""
    reader = FactReader(warehouse.store)
    newest, done = reader.watermarks(), warehouse.watermarks()
    now_ns = time.time_ns()
    oldest_ns = now_ns
    for writer, last in newest.items():
        if (following := done.get(writer, 0) + 1) <= last:
            for _, facts in reader.new_files(done, {writer: following}):
                if fact := next(facts, None):
                    oldest_ns = min(oldest_ns, fact.received_ns)
    return (now_ns - oldest_ns) / 1e9


class ShadowLag(Collector):
    """Reports the Kafka lag of this process's shadow work."""

    def __init__(self, settings: KafkaSettings, lag: Callable[[], Mapping[int, int]]) -> None:
        self._names = settings.shadow_group, settings.shadow_topic
        self._lag = lag

    def collect(self) -> Iterator[Metric]:
        lags: Values = {
            (*self._names, str(partition)): lag for partition, lag in self._lag().items()
        }
        description = "Messages past the group's committed offset."
        yield gauge("kafka_lag", description, "group topic partition", lags)
