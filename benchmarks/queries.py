"""The report, the gate and each page on a large store, against a bare scan of what they read.

Each is timed cold, with nothing kept from an earlier reading. Its baseline is one pass over the
columns that the plans of its own queries name. Then a real `serve` answers every page, for its
memory and for the time of a page that is asked for again.
"""

import json
import re
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import duckdb
import httpx

from benchmarks import gauges, large_store
from benchmarks.figures import Figure
from benchmarks.large_store import CANDIDATE
from benchmarks.workload import Transcript
from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.analytics.queries import Connection, Queries, limit_memory
from shadowloop.server.gate.query import read_gate
from shadowloop.server.metrics.totals import TotalsReader
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report.query import build_report
from tests.support.pages import served
from tests.support.processes import Serve
from tests.support.workspace import Workspace

SPANS, ROUNDS = 10_000_000, 3
COMMANDS = ("report", "gate")  # the rest is what `serve` does, within its memory
MAX_SCANS, MAX_PAGE_S, MAX_MB = 3, 1, 500

Columns = dict[str, set[str]]
# It sets up, and gives the work to be timed.
Job = Callable[[Warehouse], AbstractContextManager[Callable[[], object]]]


def measure(transcripts: Sequence[Transcript], spans: int = SPANS) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        workspace = large_store.build(Path(scratch), transcripts, spans)
        yield Figure("spans", large_store.count_spans(workspace))
        for name, job in jobs(workspace).items():
            yield from _against_a_scan(workspace, name, job)
        yield from in_serve(workspace)


def pages(workspace: Workspace) -> dict[str, str]:
    """The pair is one whose facts are there."""
    [pair] = workspace.dicts(
        "SELECT agent, reference_run_id, candidate_run_id FROM comparisons "
        f"JOIN (SELECT run_id, started_at FROM runs) ON run_id = reference_run_id "
        f"WHERE diverged AND candidate = '{CANDIDATE}' ORDER BY started_at DESC LIMIT 1"
    )
    agent, reference, candidate = pair.values()
    return {
        **{path: path for path in ("/", "/runs", "/report", "/loops", "/drift", "/rollouts")},
        "/runs, filtered": "/runs?tool=think&success=false&since=24h&sort=cost&page=3",
        "a run": f"/runs/{reference}",
        "a rollout": f"/rollout?agent={agent}&candidate={CANDIDATE}",
        "/compare": f"/compare?reference={reference}&candidate={candidate}",
        **{path: path for path in ("/alerts", "/replays")},
    }


def jobs(workspace: Workspace) -> dict[str, Job]:
    agent = workspace.value("SELECT min(agent) FROM runs")
    works: dict[str, Callable[[Warehouse], object]] = {
        "report": build_report,
        "gate": lambda warehouse: read_gate(warehouse, agent, CANDIDATE),
        "the counts behind /metrics": lambda warehouse: TotalsReader(warehouse).read(),
        "every alert rule once": _look,
    }
    return {
        **{name: partial(_plainly, work) for name, work in works.items()},
        **{name: partial(_on_a_port, path) for name, path in pages(workspace).items()},
    }


def _plainly(work: Callable[[Warehouse], object], warehouse: Warehouse) -> Any:
    return nullcontext(partial(work, warehouse))


@contextmanager
def _on_a_port(path: str, warehouse: Warehouse) -> Iterator[Callable[[], object]]:
    with served(warehouse) as client:
        yield lambda: client.get(path).raise_for_status()


def _look(warehouse: Warehouse) -> None:
    now_s = datetime.now(UTC).timestamp()
    for group in rule_groups(warehouse):
        for check in group.checks.values():
            check(now_s)


def _against_a_scan(workspace: Workspace, name: str, job: Job) -> Iterator[Figure]:
    def cold_s() -> float:
        warehouse = Warehouse(workspace.store, workspace.warehouse.config)
        if name not in COMMANDS:
            limit_memory(warehouse)
        with job(warehouse) as work:
            took_s = _seconds(work)
        _until_idle()
        return took_s

    with columns_read() as columns:
        cold_s()
    took_s = statistics.median(cold_s() for _ in range(ROUNDS))
    if columns:
        scan_s = statistics.median(
            _seconds(partial(scan, workspace, columns)) for _ in range(ROUNDS)
        )
        label = f"{name}, against {sum(map(len, columns.values()))} columns, s"
        yield Figure(label, took_s, against=scan_s, at_most=MAX_SCANS)
    if name in pages(workspace):
        yield Figure(f"{name}, cold, s", took_s, at_most=MAX_PAGE_S)


def in_serve(workspace: Workspace) -> Iterator[Figure]:
    """Alerts are judged and metrics are read meanwhile."""
    with (
        Serve(workspace.store.root, "--config", workspace.config_file) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        addresses = {"/metrics": "/metrics", **pages(workspace)}
        for path in addresses.values():
            client.get(path).raise_for_status()
        for name, path in addresses.items():
            again_s = statistics.median(_seconds(partial(client.get, path)) for _ in range(ROUNDS))
            yield Figure(f"{name}, again in serve, s", again_s, at_most=MAX_PAGE_S)
        yield Figure(
            "peak memory of that serve, MB", gauges.peak_mb(server.process.pid), at_most=MAX_MB
        )


@contextmanager
def columns_read() -> Iterator[Columns]:
    """By table: those that DuckDB's profiler sees read from Parquet by the queries in the block."""
    columns: Columns = defaultdict(set)

    def table(queries: Queries, connection: Connection, name: str, /, **values: object) -> Any:
        is_awaited = not threading.current_thread().name.startswith("refresh")
        connection.execute("SET enable_profiling = 'no_output'; SET profiling_coverage = 'ALL'")
        for statement in connection.extract_statements(queries.text(name)):
            own = {key: values[key] for key in statement.named_parameters}
            rows = connection.sql(statement, params=own)
            found = None if rows is None else rows.to_arrow_table()
            profile = json.loads(connection.get_profiling_information())
            for read, named in _scans(profile.get("operator", ()) if is_awaited else ()):
                columns[read] |= named & set(SCHEMAS[read].names)
        return found

    with mock.patch.multiple(Queries, table=table, execute=table):
        yield columns


def _scans(operators: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, set[str]]]:
    for operator in operators:
        yield from _scans(operator.get("children", ()))
        details = operator["extra_info"]
        file = re.search(r"(\w+)\.parquet", str(details.get("Filename(s)")))
        if file and file[1] in SCHEMAS:
            named = f"{details.get('Projections')} {details.get('Filters')}"
            yield file[1], set(re.findall(r"\w+", named))


def scan(workspace: Workspace, columns: Columns) -> None:
    """Each value is hashed, since a count or a maximum can come from the files' statistics."""
    folders = [
        workspace.store.root / segment.entry.name for segment in workspace.warehouse.segments.live()
    ]
    with duckdb.connect() as connection:
        for table, names in columns.items():
            files = [str(file) for folder in folders for file in folder.glob(f"{table}.parquet")]
            digests = ", ".join(f'bit_xor(hash("{name}"))' for name in names) or "count(*)"
            connection.execute(f"SELECT {digests} FROM read_parquet(?)", [files]).fetchall()


def _until_idle() -> None:
    """The first page leaves the gate to be read in the background."""
    while True:
        began_s = time.process_time()
        time.sleep(0.3)
        if time.process_time() - began_s < 0.01:
            return


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
