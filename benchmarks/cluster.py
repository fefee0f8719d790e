"""The coordinator's CPU with a Dask cluster, as a share of the CPU of assembly in one process.

That share is the part that no number of workers takes away, so it bounds the speed-up.
"""

import gc
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson

from benchmarks import gauges
from benchmarks.figures import Figure
from benchmarks.workload import Transcript, interleave, record, requests
from shadowloop.server.config.root import Config
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.pipeline.assembler import Assembler, check_cluster
from shadowloop.server.pipeline.dask.executor import cluster_at
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store
from tests.support.dask_cluster import DaskCluster

COPIES = 5


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    copies = [
        {**transcript, "case": f"{transcript['case']}/{copy}"}
        for copy in range(COPIES)
        for transcript in transcripts
    ]
    gc.set_threshold(50_000, 20, 20)  # as the command does
    with tempfile.TemporaryDirectory() as scratch, DaskCluster(Path(scratch)) as cluster:
        cluster.add_workers("first", "second")
        spans, imported = _spans(copies, Path(scratch)), _imported(copies, Path(scratch))
        gc.freeze()  # the workload is no part of a real coordinator's heap
        check_cluster(Warehouse(spans, Config(), cluster.address))
        for name, store, is_live in [
            ("spans", spans, False),
            ("live", spans, True),
            ("transcripts", imported, False),
        ]:
            alone_s = _cpu_s(Warehouse(store, Config()), is_live)
            before_s = _cpu_of(cluster.workers.values()), _cpu_of([cluster.scheduler])
            coordinator_s = _cpu_s(Warehouse(store, Config(), cluster.address), is_live)
            workers_s, scheduler_s = _cpu_of(cluster.workers.values()), _cpu_of([cluster.scheduler])
            yield Figure(
                f"{name}: coordinator against alone, CPU s", coordinator_s, against=alone_s
            )
            yield Figure(f"{name}: workers, CPU s", workers_s - before_s[0])
            yield Figure(f"{name}: scheduler, CPU s", scheduler_s - before_s[1])
        cluster_at(cluster.address).close()


def _spans(transcripts: Sequence[Transcript], folder: Path) -> Store:
    store = Store.create(folder / "spans")
    with FactWriter(store) as writer:
        for body in requests(interleave(record(transcripts)), size=2048)[0]:
            writer.commit(read_protobuf(body).facts())
    return store


def _imported(transcripts: Sequence[Transcript], folder: Path) -> Store:
    store, file = Store.create(folder / "imported"), folder / "runs.jsonl"
    file.write_bytes(b"\n".join(map(orjson.dumps, transcripts)))
    import_files(store, [file])
    return store


def _cpu_s(warehouse: Warehouse, is_live: bool) -> float:
    """Live, each commit is a pass of its own, and most runs are seen in several."""
    warehouse.segments.clear()
    [(writer, last)] = FactReader(warehouse.store).watermarks().items()
    started = time.process_time()
    with Assembler(warehouse) as assembler:
        for commit in range(1 if is_live else last, last + 1):
            assembler.assemble({writer: commit})
            assembler.tidy(idle=False, grace_s=0)
    return time.process_time() - started


def _cpu_of(processes) -> float:
    return sum(gauges.cpu_s(process.pid) for process in processes)
