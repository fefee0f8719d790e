"""What the ingest and assemble roles each take, on a real S3 server. It needs `.ci/services s3`."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import shadowloop as sl
from benchmarks import gauges, ingest
from benchmarks.figures import Figure
from benchmarks.sending import send
from benchmarks.traffic import Traffic
from benchmarks.workload import Transcript
from tests.support.processes import Serve
from tests.support.s3 import S3


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    traffic = Traffic(transcripts)
    yield Figure("parsing and writing alone, µs a span", 1e6 / ingest.baseline_rate(traffic))
    bodies, spans = traffic.bodies(ingest.LAPS), ingest.LAPS * traffic.spans_a_lap
    with tempfile.TemporaryDirectory() as name, S3(scratch := Path(name)) as s3:
        place = s3.new_place()
        os.environ.update(s3.environment, SHADOWLOOP_CACHE=str(scratch / "cache"))
        with (
            Serve(scratch / "store", "--store", place, "--role", "ingest") as receiver,
            Serve(scratch / "store", "--store", place, "--role", "assemble") as assembler,
        ):
            roles = {"ingest": receiver.process.pid, "assemble": assembler.process.pid}
            idle_s = {role: gauges.cpu_s(pid) for role, pid in roles.items()}
            started = time.perf_counter()
            send(receiver.url, bodies)
            gauges.check_steps(place, ingest.LAPS * traffic.steps_a_lap)
            yield Figure("queryable, spans/s", spans / (time.perf_counter() - started))
            for role, pid in roles.items():
                used_s = gauges.cpu_s(pid) - idle_s[role]
                yield Figure(f"{role}, CPU µs a span", used_s / spans * 1e6)
                yield Figure(f"{role}, peak MB", gauges.peak_mb(pid))
        for folder in ("facts", "derived"):
            prefix = f"{place.rpartition('/')[2]}/{folder}/"
            objects = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=prefix)["Contents"]
            yield Figure(
                f"{folder}, bytes a span", sum(stored["Size"] for stored in objects) / spans
            )
        yield Figure("spans a run", spans / len(sl.open(place).sql("SELECT run_id FROM runs")))
