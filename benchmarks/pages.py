"""Time each page on a store of a million spans, as a ratio to a bare scan of its tables.

    python -m benchmarks.pages

A thousand runs go through the assembler. The rest are copies of their rows under new ids and
times, so the tables are full size and the facts are not: one run's page reads only its own.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.parquet as pq

from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.tables import SCHEMAS
from tests.support.chats import calls, result, says, usage, user
from tests.support.pages import served
from tests.support.workspace import Workspace

REAL_RUNS, AGENTS, LONG_RUN_STEPS = 1000, 5, 500
SCANNED = ("runs", "steps", "tool_calls", "findings")
PAGES = (
    "/",
    "/?since=all",
    "/runs",
    "/runs?agent=agent-1&flagged=trip&since=24h&sort=cost",
    "/runs?tool=tool_3&model=gpt-4o&label=tenant=7&page=3",
    "/alerts",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pages")
    parser.add_argument("--spans", type=int, default=1_000_000)
    wanted = parser.parse_args().spans
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch))
        workspace.add_transcripts(*_transcripts())
        long_run = workspace.value("SELECT arg_max(run_id, steps) FROM runs")
        short_run = workspace.value("SELECT min(run_id) FROM runs WHERE steps = 5")
        _multiply(workspace, -(-wanted // _spans(workspace)))
        runs = workspace.value("SELECT count(*) FROM runs")
        scan_s = _median_cpu_s(partial(_scan, workspace))
        print(f"{_spans(workspace):,} spans in {runs:,} runs; a bare scan takes {scan_s:.2f} CPU s")
        addresses = {page: page for page in PAGES}
        addresses["a run of 5 steps"] = f"/runs/{short_run}"
        addresses[f"a run of {LONG_RUN_STEPS} steps"] = f"/runs/{long_run}"
        with served(workspace.derived) as client:
            for name, path in addresses.items():
                size = len(client.get(path).raise_for_status().content)
                page_s = _median_cpu_s(partial(client.get, path))
                print(f"{name:<56}{page_s:6.2f} s{page_s / scan_s:6.1f} scans{size / 1e3:7,.0f} kB")


def _transcripts() -> Iterator[dict[str, Any]]:
    chance, now = random.Random(0), time.time()
    for number in range(REAL_RUNS):
        steps = LONG_RUN_STEPS if number == 0 else chance.randint(2, 9)
        loops = number and chance.random() < 0.1
        messages = [user("help", timestamp=now - 600)]
        for step in range(1, steps):
            call = ("look", {}) if loops else (f"tool_{chance.randrange(12)}", {"n": step})
            messages.append(calls(call, usage=usage(500 * step), timestamp=now - 600 + step))
            messages.append(result("none" if loops else chance.randbytes(200).hex()))
        yield {
            "agent": f"agent-{number % AGENTS}",
            "version": "v1",
            "model": "gpt-4o",
            "success": chance.random() < 0.8,
            "labels": {"tenant": str(chance.randrange(20))},
            "messages": [*messages, says("done", timestamp=now - 600 + steps)],
        }


def _spans(workspace: Workspace) -> int:
    """The SDK sends a span for a run, two for a step and one for a tool call."""
    return int(workspace.value("SELECT sum(1 + 2 * steps + tool_calls) FROM runs"))


def _multiply(workspace: Workspace, copies: int) -> None:
    """Each copy is an hour older than the last."""
    catch_up(workspace.derived)
    new_id = "if(copy = 0, {0}, left(md5({0} || copy), length({0}))) AS {0}".format
    earlier = "{0} - to_hours(copy) AS {0}".format
    changes = {name: [new_id("run_id")] for name in SCANNED}
    changes["runs"] += [new_id("case_id"), new_id("trace_id"), earlier("started_at")]
    changes["index"] = [new_id("trace_id")]
    for name, changed in changes.items():
        for file in workspace.tables.glob(f"*/{name}.parquet"):
            rows = duckdb.sql(
                f"SELECT * EXCLUDE (copy) REPLACE ({', '.join(changed)}) "
                "FROM read_parquet($file), range($copies) AS copies(copy) ORDER BY copy",
                params={"file": str(file), "copies": copies},
            )
            table = rows.to_arrow_table().cast(SCHEMAS[name])
            pq.write_table(table, file, compression="zstd", store_schema=False)


def _scan(workspace: Workspace) -> None:
    """Every column of the tables that the pages read, on a new connection."""
    with duckdb.connect() as connection:
        for name in SCANNED:
            files = str(workspace.tables / "*" / f"{name}.parquet")
            connection.execute("SELECT max(hash(COLUMNS(*))) FROM read_parquet(?)", [files])
            connection.fetchall()


def _median_cpu_s(work: Callable[[], object]) -> float:
    """CPU time of all threads, the server's too, which other work on the machine changes least."""
    times = []
    for _ in range(3):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return statistics.median(times)


if __name__ == "__main__":
    main()
