"""Counting the store's runs for `/metrics`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shadowloop.records.errors import StoreError
from shadowloop.server.analytics.queries import (
    ANALYSING,
    Connection,
    Queries,
    Row,
    execute,
    with_whole_tables,
)
from shadowloop.server.config.store import OTHER
from shadowloop.server.metrics.counters import (
    MAX_LABEL_LENGTH,
    MAX_LABEL_VALUES,
    Admitted,
    LabelValue,
    MonotonicCounters,
    admit,
    advance_counts,
    agents_in,
    load_counters,
    rebase_counts,
    retired_versions,
    save_counters,
)
from shadowloop.server.metrics.families import COUNTERS, HISTOGRAMS, SUM, Series, labels_of
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.metrics")

_ADMITTED_SCHEMA = pa.schema(
    {**dict.fromkeys(LabelValue._fields, pa.string()), "since_us": pa.int64()}
)


@dataclass(frozen=True)
class Totals:
    """One reading of the store's counters."""

    counts: Mapping[Series, float]
    retired: frozenset[Series]
    """The series that are still counted, but no longer shown."""

    agents: Sequence[str]
    activity: Sequence[Row]
    """A row for each agent, with its newest run and its unfinished runs."""


class TotalsReader:
    """Reads the store's totals and keeps the stored counters up to date.

    Only one may work on a store. `check_leadership` raises once another may have taken over.
    """

    def __init__(
        self, warehouse: Warehouse, check_leadership: Callable[[], None] = lambda: None
    ) -> None:
        self._check_leadership = check_leadership
        self._warehouse = warehouse
        self._counters: MonotonicCounters | None = None
        self._last: tuple[object, Totals] | None = None

    def read(self) -> Totals:
        """Return the totals. The tables must be up to date.

        A counter is on disk before it is returned, so it cannot fall after a crash.
        """
        progress, tables = self._warehouse.progress().rows, self._build_id()
        if self._last and self._last[0] == progress:
            return self._last[1]
        before = self._counters or load_counters(self._warehouse.store)
        counters, totals = with_whole_tables(
            self._warehouse, (), lambda views: self._count(views, before, tables), ANALYSING
        )
        if self._build_id() != tables:
            raise StoreError("the tables are being rebuilt")
        if counters != before:
            self._check_leadership()
            save_counters(self._warehouse.store, counters)
        self._counters, self._last = counters, (progress, totals)
        return totals

    def _build_id(self) -> str:
        return f"{self._warehouse.key} {self._warehouse.segments.state().get('built_ns')}"

    def _count(
        self, connection: Connection, before: MonotonicCounters, tables: str
    ) -> tuple[MonotonicCounters, Totals]:
        execute(connection, "views")
        configured = list(self._warehouse.config.agents)
        found = select(
            connection, "agent_names", configured=configured, max_names=MAX_LABEL_VALUES["agent"]
        )
        agents = {LabelValue("agent", "", row["name"]): row["last_us"] for row in found}
        admitted = admit(before.admitted, agents, before.until_us)
        found = select(
            connection,
            "other_names",
            agents=agents_in(admitted),
            max_names=MAX_LABEL_VALUES["tool"],
        )
        received = {
            LabelValue(row["kind"], row["agent"], row["name"]): row["last_us"] for row in found
        }
        admitted = admit(admitted, received, before.until_us)

        _prepare(connection, admitted)
        counts = before.counts
        if before.tables not in (None, tables):
            counts = rebase_counts(counts, _totals(connection, before.until_us))
        counts = advance_counts(counts, _totals(connection, None))
        [newest] = select(connection, "newest")
        retired = retired_versions(admitted, received)
        return MonotonicCounters(tables, newest["received_us"], admitted, counts), Totals(
            counts={series: count.exported for series, count in counts.items()},
            retired=frozenset(series for series in counts if _version_of(series) in retired),
            agents=agents_in(admitted),
            activity=select(connection, "activity"),
        )


def _prepare(connection: Connection, admitted: Admitted) -> None:
    names = [{**name._asdict(), "since_us": since_us} for name, since_us in admitted.items()]
    connection.register("admitted", pa.Table.from_pylist(names, _ADMITTED_SCHEMA))
    bounds = [
        {"figure": spec.figure, "bounds": [*map(float, spec.bounds)]}
        for spec in HISTOGRAMS.values()
    ]
    connection.register("histograms", pa.Table.from_pylist(bounds))
    create(connection, "scope", until_us=0)
    for view in ("scope_findings", "scope_pairs"):
        execute(connection, view)


def _totals(connection: Connection, until_us: int | None) -> dict[Series, float]:
    create(connection, "scope", until_us=until_us)
    queries = {spec.query for spec in COUNTERS.values()}
    results = {query: select(connection, query) for query in queries}
    totals: dict[Series, float] = defaultdict(float)
    for name, spec in COUNTERS.items():
        for row in results[spec.query]:
            if row[spec.column] is not None:
                labels = tuple(row[label] for label in spec.labels)
                totals[name, labels] = float(row[spec.column])
    histograms = {spec.figure: name for name, spec in HISTOGRAMS.items()}
    for row in select(connection, "buckets"):
        name, labels = histograms[row["figure"]], (row["agent"], row["version"])
        for bucket in range(len(HISTOGRAMS[name].bounds) + 1):
            totals[name, (*labels, str(bucket))] += row["runs"] if bucket >= row["bucket"] else 0
        totals[name, (*labels, SUM)] += row["total"]
    return totals


def _version_of(series: Series) -> tuple[str, str | None]:
    labels = labels_of(series)
    return labels["agent"], labels.get("version", labels.get("candidate"))


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    return _SQL.rows(connection, name, **parameters, **_common_parameters(name))


def create(connection: Connection, name: str, **parameters: object) -> None:
    _SQL.execute(connection, name, **parameters, **_common_parameters(name))


def _common_parameters(name: str) -> dict[str, object]:
    """Return `$other` and `$max_length`, for a query that uses them."""
    text = _SQL.text(name)
    common = {"other": OTHER, "max_length": MAX_LABEL_LENGTH}
    return {key: value for key, value in common.items() if f"${key}" in text}
