"""What the ingest and assemble roles each take, on a real S3 server. It needs `.ci/services s3`."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

import shadowloop as sl
from benchmarks import ingest
from benchmarks.workload import Transcript, count_steps, interleave, record, requests
from tests.support.processes import Serve
from tests.support.s3 import S3


def measure(transcripts: Sequence[Transcript]) -> dict[str, float]:
    copies = ingest.copies_of(transcripts)
    bodies, spans = requests(interleave(record(copies)))
    with tempfile.TemporaryDirectory() as name, S3(scratch := Path(name)) as s3:
        figures = {"baseline, CPU µs a span": _baseline_s(bodies, scratch) / spans * 1e6}
        place = s3.new_place()
        os.environ.update(s3.environment, SHADOWLOOP_CACHE=str(scratch / "cache"))
        with (
            Serve(scratch / "store", "--store", place, "--role", "ingest") as receiver,
            Serve(scratch / "store", "--store", place, "--role", "assemble") as assembler,
        ):
            roles = {"ingest": receiver.process.pid, "assemble": assembler.process.pid}
            idle_s = {role: _cpu_s(pid) for role, pid in roles.items()}
            started = time.perf_counter()
            ingest.send(receiver.url, bodies, ingest.SENDERS)
            if ingest.stored_steps(place) != count_steps(copies):
                raise RuntimeError("the views do not hold every step that was sent")
            figures["queryable, spans a second"] = spans / (time.perf_counter() - started)
            for role, pid in roles.items():
                figures[f"{role}, CPU µs a span"] = (_cpu_s(pid) - idle_s[role]) / spans * 1e6
                figures[f"{role}, peak MB"] = ingest.peak_megabytes(pid)
        for folder in ("facts", "derived"):
            prefix = f"{place.rpartition('/')[2]}/{folder}/"
            objects = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=prefix)["Contents"]
            figures[f"{folder}, bytes a span"] = sum(each["Size"] for each in objects) / spans
        figures["spans a run"] = spans / len(sl.open(place).sql("SELECT run_id FROM runs"))
    return figures


def _baseline_s(bodies: Sequence[bytes], folder: Path) -> float:
    started = time.process_time()
    ingest.parse_and_write(bodies, folder)
    return time.process_time() - started


def _cpu_s(pid: int) -> float:
    used = psutil.Process(pid).cpu_times()
    return used.user + used.system
