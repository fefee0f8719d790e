"""Spans a second until queryable, against one thread that only parses them and writes Parquet."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import gauges
from benchmarks.figures import Figure
from benchmarks.sending import send
from benchmarks.traffic import Traffic, spans_of
from benchmarks.workload import Transcript
from tests.support.processes import Serve

LAPS = 15  # so that compaction is part of what is measured
BASELINE_ROUNDS = 3


@dataclass(frozen=True)
class Burst:
    spans: int
    acknowledged_s: float
    queryable_s: float
    cpu_s: float
    peak_mb: float

    @property
    def spans_a_second(self) -> float:
        return self.spans / self.queryable_s


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    traffic = Traffic(transcripts)
    baseline, ours = baseline_rate(traffic), burst(traffic)
    yield Figure("spans sent", ours.spans)
    yield Figure("acknowledged as durable, spans/s", ours.spans / ours.acknowledged_s)
    yield Figure(
        "queryable, against parsing and writing alone, spans/s",
        ours.spans_a_second,
        against=baseline,
        at_least=1 / 3,
    )
    yield Figure("CPU of serve, µs a span", ours.cpu_s / ours.spans * 1e6)
    yield Figure("peak memory of serve at that rate, MB", ours.peak_mb)


def burst(traffic: Traffic) -> Burst:
    """As fast as a new `serve` takes them."""
    bodies = traffic.bodies(LAPS)
    with tempfile.TemporaryDirectory() as scratch, Serve(Path(scratch) / "store") as server:
        gauges.check_steps(server.store, 0)  # loads DuckDB here before the clock starts
        idle_s, started = gauges.cpu_s(server.process.pid), time.perf_counter()
        send(server.url, bodies)
        acknowledged_s = time.perf_counter() - started
        gauges.check_steps(server.store, LAPS * traffic.steps_a_lap)
        return Burst(
            spans=LAPS * traffic.spans_a_lap,
            acknowledged_s=acknowledged_s,
            queryable_s=time.perf_counter() - started,
            cpu_s=gauges.cpu_s(server.process.pid) - idle_s,
            peak_mb=gauges.peak_mb(server.process.pid),
        )


def baseline_rate(traffic: Traffic) -> float:
    """Its best round: a cold one, or one behind another writer's sync, would flatter `serve`."""
    bodies = traffic.bodies(LAPS)
    with tempfile.TemporaryDirectory() as scratch:
        took_s = [parse_and_write(bodies, Path(scratch)) for _ in range(BASELINE_ROUNDS)]
    return LAPS * traffic.spans_a_lap / min(took_s)


def parse_and_write(bodies: Sequence[bytes], folder: Path) -> float:
    """Seconds to put each request's ids, times and text attributes in a synced file."""
    started = time.perf_counter()
    for number, body in enumerate(bodies):
        spans = spans_of(ExportTraceServiceRequest.FromString(body))
        pairs = [
            [(attribute.key, attribute.value.string_value) for attribute in s.attributes]
            for s in spans
        ]
        columns = {
            "trace_id": pa.array([span.trace_id for span in spans], pa.binary()),
            "span_id": pa.array([span.span_id for span in spans], pa.binary()),
            "start": pa.array([span.start_time_unix_nano for span in spans], pa.int64()),
            "attributes": pa.array(pairs, pa.map_(pa.string(), pa.string())),
        }
        with (folder / f"{number}.parquet").open("wb") as file:
            table = pa.table(columns)
            pq.write_table(
                table, file, compression="zstd", use_dictionary=False, write_statistics=False
            )
            file.flush()
            os.fsync(file)
    return time.perf_counter() - started
