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
    sql_text,
    with_whole_tables,
)
from shadowloop.server.metrics.families import (
    COUNTERS,
    HISTOGRAMS,
    LONGEST,
    MOST,
    OTHER,
    SUM,
    Admitted,
    LabelValue,
    MonotonicCounters,
    Series,
    admit,
    advanced,
    agents_in,
    labels_of,
    load_ledger,
    rebased,
    retired_versions,
    save_ledger,
)
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.metrics")


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    return _SQL.rows(connection, name, **parameters, **_standing(name))


def create(connection: Connection, name: str, **parameters: object) -> None:
    _SQL.execute(connection, name, **parameters, **_standing(name))


def _standing(name: str) -> dict[str, object]:
    """`$other` and `$longest` are given to any query that has them."""
    text = sql_text(name, _SQL.package)
    standing = {"other": OTHER, "longest": LONGEST}
    return {key: value for key, value in standing.items() if f"${key}" in text}


_ADMITTED = pa.schema({**dict.fromkeys(LabelValue._fields, pa.string()), "since_us": pa.int64()})


@dataclass(frozen=True)
class Totals:
    """`retired` series are counted, and not shown. `activity` has a row for each agent."""

    counts: Mapping[Series, float]
    retired: frozenset[Series]
    agents: Sequence[str]
    activity: Sequence[Row]


class TotalsReader:
    """Only one may work on a store, and `check_duty` raises once another may."""

    def __init__(self, warehouse: Warehouse, check_duty: Callable[[], None] = lambda: None) -> None:
        self._check_duty = check_duty
        self._warehouse = warehouse
        self._ledger: MonotonicCounters | None = None
        self._last: tuple[object, Totals] | None = None

    def read(self) -> Totals:
        """The tables must have caught up. No counter is given out before it is on disk."""
        progress, tables = self._warehouse.progress().rows, self._build()
        if self._last and self._last[0] == progress:
            return self._last[1]
        before = self._ledger or load_ledger(self._warehouse.store)
        ledger, totals = with_whole_tables(
            self._warehouse, (), lambda views: self._count(views, before, tables), ANALYSING
        )
        if self._build() != tables:
            raise StoreError("the tables are being rebuilt")
        if ledger != before:
            self._check_duty()
            save_ledger(self._warehouse.store, ledger)
        self._ledger, self._last = ledger, (progress, totals)
        return totals

    def _build(self) -> str:
        return f"{self._warehouse.key} {self._warehouse.segments.state().get('built_ns')}"

    def _count(
        self, connection: Connection, before: MonotonicCounters, tables: str
    ) -> tuple[MonotonicCounters, Totals]:
        execute(connection, "views")
        configured = list(self._warehouse.config.agents)
        found = select(connection, "agent_names", configured=configured, most=MOST["agent"])
        agents = {LabelValue("agent", "", row["name"]): row["last_us"] for row in found}
        admitted = admit(before.admitted, agents, before.until_us)
        found = select(connection, "other_names", agents=agents_in(admitted), most=MOST["tool"])
        seen = {LabelValue(row["kind"], row["agent"], row["name"]): row["last_us"] for row in found}
        admitted = admit(admitted, seen, before.until_us)

        _prepare(connection, admitted)
        counts = before.counts
        if before.tables not in (None, tables):
            counts = rebased(counts, _totals(connection, before.until_us))
        counts = advanced(counts, _totals(connection, None))
        [newest] = select(connection, "newest")
        retired = retired_versions(admitted, seen)
        return MonotonicCounters(tables, newest["received_us"], admitted, counts), Totals(
            counts={series: count.shown for series, count in counts.items()},
            retired=frozenset(series for series in counts if _version_of(series) in retired),
            agents=agents_in(admitted),
            activity=select(connection, "activity"),
        )


def _prepare(connection: Connection, admitted: Admitted) -> None:
    names = [{**name._asdict(), "since_us": since_us} for name, since_us in admitted.items()]
    connection.register("admitted", pa.Table.from_pylist(names, _ADMITTED))
    bounds = [
        {"figure": each.figure, "bounds": [*map(float, each.bounds)]}
        for each in HISTOGRAMS.values()
    ]
    connection.register("histograms", pa.Table.from_pylist(bounds))
    create(connection, "scope", until_us=0)
    for view in ("scope_findings", "scope_pairs"):
        execute(connection, view)


def _totals(connection: Connection, until_us: int | None) -> dict[Series, float]:
    create(connection, "scope", until_us=until_us)
    queries = {counted.query for counted in COUNTERS.values()}
    results = {query: select(connection, query) for query in queries}
    totals: dict[Series, float] = defaultdict(float)
    for name, counted in COUNTERS.items():
        for row in results[counted.query]:
            if row[counted.column] is not None:
                labels = tuple(row[label] for label in counted.labels)
                totals[name, labels] = float(row[counted.column])
    histograms = {each.figure: name for name, each in HISTOGRAMS.items()}
    for row in select(connection, "buckets"):
        name, labels = histograms[row["figure"]], (row["agent"], row["version"])
        for bucket in range(len(HISTOGRAMS[name].bounds) + 1):
            totals[name, (*labels, str(bucket))] += row["runs"] if bucket >= row["bucket"] else 0
        totals[name, (*labels, SUM)] += row["total"]
    return totals


def _version_of(series: Series) -> tuple[str, str | None]:
    labels = labels_of(series)
    return labels["agent"], labels.get("version", labels.get("candidate"))
