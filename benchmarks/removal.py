"""CPU time to erase one conversation and to expire the oldest, against a rebuild of the tables."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta

from benchmarks.figures import Figure
from benchmarks.workload import Transcript, interleave, record, requests
from shadowloop.server.analytics.user_sql import select
from shadowloop.server.config.root import parse_config
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.clock import RetentionPeriod
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.remover import RemovalCounts, open_remover
from shadowloop.server.retention.selection import select_expired
from shadowloop.server.storage.fact_file import file_order
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store
from tests.support.removal import commit

COPIES = 4  # of the transcripts. The first fifth of the requests is old.


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    copies = [
        {**transcript, "case": f"{transcript['case']}/{copy}"}
        for copy in range(COPIES)
        for transcript in transcripts
    ]
    bodies, spans = requests(interleave(record(copies)))
    with tempfile.TemporaryDirectory() as scratch:
        warehouse = Warehouse(Store.create(scratch), parse_config({}))
        with FactWriter(warehouse.store) as writer:
            for number, body in enumerate(bodies):
                facts = sorted(read_protobuf(body).facts(), key=file_order)
                commit(writer, facts, days_ago=0 if number < len(bodies) / 5 else -2)
                writer.compact()

        def rebuilt() -> int:
            catch_up(warehouse)
            return select(warehouse, "SELECT run_id FROM runs").num_rows

        def expired() -> int:
            tomorrow, removed = datetime.now(UTC) + timedelta(days=1), RemovalCounts()
            with open_remover(warehouse) as remover:
                remover.remove(
                    select_expired(warehouse, RetentionPeriod(tomorrow, tomorrow)), removed
                )
            return removed.runs

        one = [f"conversation-{len(copies) // 2}"]
        yield Figure("spans", spans)
        yield Figure("runs", len(copies))
        yield from _timed("rebuild", rebuilt)
        yield from _timed("erase", lambda: erase(warehouse, conversations=one).runs)
        yield from _timed("expire", expired)


def _timed(name: str, work: Callable[[], int]) -> list[Figure]:
    began_s = time.process_time()
    runs = work()
    return [Figure(f"{name}, runs", runs), Figure(f"{name}, CPU s", time.process_time() - began_s)]
