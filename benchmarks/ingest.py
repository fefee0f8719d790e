"""Spans a second until queryable, against one thread that only parses them and writes Parquet."""

import math
import os
import re
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import shadowloop as sl
from benchmarks.workload import Transcript, count_steps, interleave, record, requests
from tests.support.processes import Serve

COPIES = 10  # of the transcripts, so that compaction is part of what is measured
SENDERS = 4


def send(url: str, bodies: Sequence[bytes], senders: int) -> None:
    headers = {"content-type": "application/x-protobuf"}
    with httpx.Client(headers=headers, timeout=120) as client, ThreadPoolExecutor(senders) as pool:
        for reply in pool.map(lambda body: client.post(f"{url}/v1/traces", content=body), bodies):
            reply.raise_for_status()


def stored_steps(store: Path | str) -> int:
    return int(
        sl.open(store).sql("SELECT coalesce(sum(steps), 0) FROM runs WHERE complete").iloc[0, 0]
    )  # type: ignore[arg-type]


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copies_of(transcripts: Sequence[Transcript]) -> list[Transcript]:
    return [
        {**each, "case": f"{each['case']}/{copy}"} for copy in range(COPIES) for each in transcripts
    ]


def measure(transcripts: Sequence[Transcript]) -> dict[str, float]:
    copies = copies_of(transcripts)
    bodies, spans = requests(interleave(record(copies)))
    with tempfile.TemporaryDirectory() as scratch:
        baseline_s = parse_and_write(bodies, Path(scratch))
        store = Path(scratch) / "store"
        with Serve(store) as server:
            stored_steps(store)  # loads pandas and DuckDB into this process before the clock starts
            started = time.perf_counter()
            send(server.url, bodies, SENDERS)
            acknowledged_s = time.perf_counter() - started
            if stored_steps(store) != count_steps(copies):
                raise RuntimeError("the views do not hold every step that was sent")
            queryable_s = time.perf_counter() - started
            memory = peak_megabytes(server.process.pid)
        return {
            "spans": spans,
            "OTLP, MB": sum(map(len, bodies)) / 1e6,
            "baseline, spans a second": spans / baseline_s,
            "acknowledged, spans a second": spans / acknowledged_s,
            "queryable, spans a second": spans / queryable_s,
            "ratio": baseline_s / queryable_s,
            "store, MB": folder_bytes(store) / 1e6,
            "peak memory of serve, MB": memory,
        }


def parse_and_write(bodies: Sequence[bytes], folder: Path) -> float:
    started = time.perf_counter()
    for number, body in enumerate(bodies):
        rows = [
            {
                "trace_id": span.trace_id,
                "span_id": span.span_id,
                "start": span.start_time_unix_nano,
                "attributes": [[each.key, each.value.string_value] for each in span.attributes],
            }
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        with (folder / f"{number}.parquet").open("wb") as file:
            pq.write_table(pa.Table.from_pylist(rows), file, compression="zstd")
            os.fsync(file)
    return time.perf_counter() - started


def peak_megabytes(pid: int) -> float:
    """NaN on a system that does not say."""
    status = Path(f"/proc/{pid}/status")
    peak = re.search(r"VmHWM:\s+(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 / 1e6 if peak else math.nan
