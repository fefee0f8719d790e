"""Spans a second and disk, beside Phoenix and MLflow, for the same requests.

Each server is timed in a network namespace that has only loopback, since Phoenix listens for gRPC
on every interface. Each first takes one other conversation, untimed.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import gauges
from benchmarks.figures import Figure
from benchmarks.peers.servers import PEERS, Peer, compacted_bytes, count_spans
from benchmarks.sending import send
from benchmarks.workload import Transcript, count_steps, interleave, record, requests
from tests.support.processes import Serve, eventually

OURS = "shadowloop"
_ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


class Batch(NamedTuple):
    bodies: list[bytes]
    spans: int
    steps: int


class Result(NamedTuple):
    seconds: float
    disk_bytes: int


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    for peer in PEERS.values():
        peer.install()  # while there is a network
    warm_up, work = _batch(transcripts[:1], "warm-up"), _batch(transcripts, "conversation")
    yield Figure("spans sent", work.spans)
    yield Figure("as OTLP, MB", sum(map(len, work.bodies)) / 1e6)
    rates, sizes = [], []
    for name in PEERS:
        result = _isolated(name, warm_up, work)
        rates.append(work.spans / result.seconds)
        sizes.append(result.disk_bytes / 1e6)
        yield Figure(f"{name}, queryable, spans/s", rates[-1])
        yield Figure(f"{name}, disk, MB", sizes[-1])
    ours = _isolated(OURS, warm_up, work)
    rate, size = work.spans / ours.seconds, ours.disk_bytes / 1e6
    yield Figure("queryable, against the quickest, spans/s", rate, against=max(rates), at_least=20)
    yield Figure("disk, against the smallest, MB", size, against=min(sizes), at_most=1 / 40)


def _batch(transcripts: Sequence[Transcript], name: str) -> Batch:
    bodies, spans = requests(interleave(record(transcripts, lambda number: f"{name}-{number}")))
    return Batch(bodies, spans, count_steps(transcripts))


def _isolated(name: str, warm_up: Batch, work: Batch) -> Result:
    done = subprocess.run(
        [*_ISOLATED, sys.executable, "-m", __name__, name],
        input=pickle.dumps([tuple(warm_up), tuple(work)]),
        stdout=subprocess.PIPE,
        check=True,
    )
    return Result(*json.loads(done.stdout))


def _of_ours(folder: Path, warm_up: Batch, work: Batch) -> Result:
    """The store is whole as `serve` leaves it: facts and derived tables."""
    with Serve(folder / "store") as server:
        send(server.url, warm_up.bodies)
        gauges.check_steps(server.store, warm_up.steps)
        started = time.perf_counter()
        send(server.url, work.bodies)
        gauges.check_steps(server.store, warm_up.steps + work.steps)
        seconds = time.perf_counter() - started
    return Result(seconds, gauges.folder_bytes(server.store))


def _of_peer(peer: Peer, folder: Path, warm_up: Batch, work: Batch) -> Result:
    with peer.serving(folder) as url:
        send(url, warm_up.bodies, 1, peer.headers)
        eventually(lambda: count_spans(folder) == warm_up.spans)
        started = time.perf_counter()
        send(url, work.bodies, peer.senders, peer.headers)
        eventually(lambda: count_spans(folder) == warm_up.spans + work.spans, 1800, pause_s=0.2)
        seconds = time.perf_counter() - started
    return Result(seconds, compacted_bytes(folder))


def _in_the_namespace(name: str) -> None:
    batches = [Batch(*fields) for fields in pickle.load(sys.stdin.buffer)]
    with tempfile.TemporaryDirectory() as scratch:
        if name == OURS:
            print(json.dumps(_of_ours(Path(scratch), *batches)))
        else:
            print(json.dumps(_of_peer(PEERS[name], Path(scratch), *batches)))


if __name__ == "__main__":
    _in_the_namespace(sys.argv[1])
