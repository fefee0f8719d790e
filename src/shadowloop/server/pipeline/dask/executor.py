"""The executor that assembles on a Dask cluster, and its connection to the scheduler.

A trace's conversations are known only once it is decoded, and decoded traces cost as much to send
as to make. So traces are partitioned by a guess, and a worker returns their rows together with
their keys. The conversations that the guess split are then sent again, whole.
"""

import asyncio
import atexit
import contextlib
import logging
import pickle
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from shadowloop.records.errors import ClusterError, InputError
from shadowloop.server.config.root import Config
from shadowloop.server.facts.fact import Fact
from shadowloop.server.pipeline.cases import CaseRuns, compare_cases
from shadowloop.server.pipeline.dask import worker
from shadowloop.server.pipeline.dask.worker import (
    RawTrace,
    TraceShare,
    assemble_share,
    connected_traces,
    partition,
)
from shadowloop.server.pipeline.executor import AssemblyExecutor
from shadowloop.server.pipeline.rows import joined
from shadowloop.server.pipeline.trace_rows import AssembledTraces, TraceKeys, TraceRows, TraceTask
from shadowloop.server.pipeline.traces import TraceCache
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_reader import FactLocation, FactReader

log = logging.getLogger(__name__)

S = TypeVar("S")
R = TypeVar("R")

_REPLY_S = 10.0  # from the scheduler
_POLL_S = 2.0
_STALLED_S = 120.0  # with workers, but without one share done
_RETRY_S = 30.0  # between attempts, and between warnings
_ADVICE = "give the address of a running scheduler, as in tcp://host:8786"
_TLS_ADVICE = "check that it runs, and the DASK_DISTRIBUTED__COMM__TLS__ variables"

_BYTES_PER_RUN = 2_000  # about what its summary takes


class _NoWorkers(ClusterError):
    pass


class DaskCluster:
    """A connection to a Dask scheduler, which falls back to this process when that fails.

    `threads` is the number of shares that the cluster could work on at once, when last asked.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self.threads = 1
        self._client: Any = None
        self._lock = threading.RLock()
        self._retry_at_s = 0.0
        self._warned_at: float | None = None

    def check(self, config: Config) -> None:
        """Raise unless the scheduler answers and each worker would give the right answers."""
        with self._lock:
            try:
                with self._translating_errors():
                    workers = self._workers()
                    futures = [
                        self._submit(worker.pack_config(config), None, [at]) for at in workers
                    ]
                    for future in futures:
                        # One that is busy or gone is checked with its first share, as all are.
                        with contextlib.suppress(TimeoutError):
                            self._raise_if_refused(future.result(timeout=_RETRY_S / len(futures)))
            except _NoWorkers as error:
                self._fall_back(error)

    def is_ready(self) -> bool:
        """Return whether the cluster can take work now."""
        with self._lock:
            if time.monotonic() < self._retry_at_s:
                return False
            try:
                with self._translating_errors():
                    self._workers()
            except ClusterError as error:
                self._fall_back(error)
                return False
            return True

    def map(self, work: Callable[[S, Config], R], shares: Sequence[S], config: Config) -> list[R]:
        """Return the result of `work` on each share.

        Dask runs again what a dead worker had. If that fails too, the rest is done here.
        """
        done: list[R] = []
        with self._lock:
            if shares and time.monotonic() >= self._retry_at_s:
                try:
                    with self._translating_errors():
                        for result in self._on_workers([(work, share) for share in shares], config):
                            done.append(result)
                except ClusterError as error:
                    self._fall_back(error)
        return done + [work(share, config) for share in shares[len(done) :]]

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                client.close(timeout=_POLL_S)

    def _on_workers(self, shares: Sequence[object], config: Config) -> Iterator[Any]:
        packed = worker.pack_config(config)
        # Data that is part of a task outlives a worker. Scattered data would not.
        futures = [
            self._submit(packed, pickle.dumps(share, pickle.HIGHEST_PROTOCOL)) for share in shares
        ]
        while futures:
            yield pickle.loads(self._raise_if_refused(self._first_result(futures)))
            futures.pop(0).release()
        if self._warned_at is not None:
            self._warned_at = None
            log.info("assembling on the Dask cluster at %s again", self.address)

    def _submit(self, config: bytes, share: bytes | None, on: list[str] | None = None) -> Any:
        arguments = worker.release(), config, share
        return self._client.submit(worker.task(), *arguments, workers=on, pure=False)

    def _first_result(self, futures: Sequence[Any]) -> worker.TaskResult:
        finished, since = 0, time.monotonic()
        while True:
            # A result may take long to fetch, and a task that is not done may lack a worker.
            with contextlib.suppress(TimeoutError):
                result: worker.TaskResult = futures[0].result(
                    timeout=_RETRY_S if futures[0].done() else _POLL_S
                )
                return result
            self._workers()
            if (now_finished := sum(future.done() for future in futures)) > finished:
                finished, since = now_finished, time.monotonic()
            if time.monotonic() - since > _STALLED_S:
                raise ClusterError(f"{self._name} has finished nothing for {_STALLED_S:.0f} s")

    def _raise_if_refused(self, result: worker.TaskResult) -> bytes:
        if isinstance(result, str):
            raise ClusterError(f"{self._name} is refused: {result}")
        return result or b""

    def _workers(self) -> list[str]:
        if self._client is None or self._client.status != "running":
            self.close()
            self._connect()
        threads: dict[str, int] = self._client.nthreads(callback_timeout=_REPLY_S)
        if not threads:
            raise _NoWorkers(f"{self._name} has no workers")
        self.threads = sum(threads.values())
        return list(threads)

    def _connect(self) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "--cluster and SHADOWLOOP_CLUSTER need Dask: pip install 'shadowloop[dask]'"
            ) from None
        logging.getLogger("distributed.client").addFilter(_is_worth_logging)
        # One whose start failed must be closed too, or else it holds up the process's exit.
        client = self._client = distributed.Client.__new__(distributed.Client)
        try:
            client.__init__(self.address, timeout=_REPLY_S, set_as_default=False, name="shadowloop")
        except Exception as error:  # noqa: BLE001 (each kind of address fails in its own way)
            self.close()
            advice = _TLS_ADVICE if self.address.startswith("tls:") else _ADVICE
            cause = _cause(error.__cause__ or error)
            raise ClusterError(f"{self._name} cannot be reached ({cause}); {advice}") from None

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise any error as `ClusterError`. A bug of ours recurs when the work is done here."""
        try:
            yield
        except (ClusterError, InputError):
            raise
        except Exception as error:  # noqa: BLE001 (whatever Dask or a worker raised)
            raise ClusterError(f"{self._name} failed ({_cause(error)})") from None

    def _fall_back(self, error: ClusterError) -> None:
        now = time.monotonic()
        if not isinstance(error, _NoWorkers):  # to ask for workers again costs nothing
            self.close()
            self._retry_at_s = now + _RETRY_S
        if self._warned_at is None or now - self._warned_at >= _RETRY_S:
            self._warned_at = now
            log.warning("%s. Assembly goes on in this process meanwhile.", error)

    @property
    def _name(self) -> str:
        return f"the Dask cluster at {self.address}"


@cache
def cluster_at(address: str) -> DaskCluster:
    """Return the process's one connection to this scheduler, which is made when first used."""
    cluster = DaskCluster(address)
    atexit.register(cluster.close)
    return cluster


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the traceback that Dask logs when a client is closed while it reconnects."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _cause(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")
    text = re.sub(r"in <[^>]*>: ", "", text)  # one of Dask's objects
    return f"{type(error).__name__}: {text}"[:300] if text else type(error).__name__


class _Attempt(NamedTuple):
    """The share in which a trace was last assembled, and what was asked for it then."""

    share: int
    task: TraceTask


class DaskExecutor(AssemblyExecutor[RawTrace]):
    """Keeps a batch's facts undecoded, and has a cluster's workers assemble them."""

    def __init__(
        self, warehouse: Warehouse, cluster: DaskCluster, cache: TraceCache[RawTrace]
    ) -> None:
        super().__init__(RawTrace, cache)
        self._warehouse = warehouse
        self._cluster = cluster
        self._keys_by_trace: dict[str, TraceKeys] = {}
        self._shares: list[AssembledTraces] = []
        self._latest: dict[str, _Attempt] = {}

    def likely_conversations(self, stored: Iterable[str]) -> Collection[str]:
        return set(stored).union(*(trace.groups for trace in self._traces.values()))

    def trace_keys(
        self, tasks: Mapping[str, TraceTask], stored: Mapping[str, frozenset[str]]
    ) -> Mapping[str, TraceKeys]:
        guesses = {
            trace_id: {*stored.get(trace_id, ()), *trace.groups}
            for trace_id, trace in self._traces.items()
            if trace_id not in self._keys_by_trace
        }
        self._run_shares(tasks, guesses)
        return self._keys_by_trace

    def assemble(self, tasks: Mapping[str, TraceTask]) -> AssembledTraces:
        self._run_shares(tasks, {})
        tables = []
        finished: dict[str, TraceRows] = {}
        for number, share in enumerate(self._shares):
            current = [key for key in share.traces if self._latest[key].share == number]
            finished.update((trace_id, share.traces[trace_id]) for trace_id in current)
            if len(current) == len(share.traces):
                tables.append(share.tables)
            else:
                tables.append(_only(share.tables, [tasks[key].revision for key in current]))
        return AssembledTraces(joined(tables), finished)

    def compare(self, cases: Sequence[CaseRuns]) -> dict[str, pa.Table]:
        shares = list(partition(cases, _size_of_case, self._cluster.threads))
        return joined(self._cluster.map(compare_cases, shares, self._warehouse.config))

    def _run_shares(
        self, tasks: Mapping[str, TraceTask], guesses: Mapping[str, Collection[str]]
    ) -> None:
        known = {
            trace_id: trace_keys.conversations
            for trace_id, trace_keys in self._keys_by_trace.items()
        }
        sets = [
            members
            for members in connected_traces({**guesses, **known})
            if not self._is_up_to_date(members, tasks)
        ]
        shares = []
        for groups in partition(sets, self._size_of, self._cluster.threads):
            share_tasks = {trace_id: tasks[trace_id] for members in groups for trace_id in members}
            shares.append(
                TraceShare([self._traces[trace_id] for trace_id in share_tasks], share_tasks)
            )
        for keys_by_trace, assembled in self._cluster.map(
            assemble_share, shares, self._warehouse.config
        ):
            self._keys_by_trace.update(keys_by_trace)
            for trace_id in keys_by_trace:
                self._latest[trace_id] = _Attempt(len(self._shares), tasks[trace_id])
            self._shares.append(assembled)

    def _size_of(self, members: list[str]) -> int:
        return sum(self._traces[trace_id].size for trace_id in members)

    def _is_up_to_date(self, members: list[str], tasks: Mapping[str, TraceTask]) -> bool:
        """Return whether one worker had all these traces, with the tasks that they have now."""
        first = self._latest.get(members[0])
        return first is not None and all(
            self._latest.get(trace_id) == (first.share, tasks[trace_id]) for trace_id in members
        )

    def _add(self, trace: RawTrace, fact: Fact) -> None:
        trace.add(fact)

    def _read(self, locations: Mapping[str, list[FactLocation]]) -> None:
        for trace_id, commits in locations.items():
            self._traces[trace_id].locations.update(commits)
        for fact in FactReader(self._warehouse.store).of_traces(locations):
            self._traces[fact.trace_id].add(fact)


def _size_of_case(case: CaseRuns) -> int:
    return _BYTES_PER_RUN * len(case.runs)


def _only(tables: Mapping[str, pa.Table], revisions: list[int]) -> dict[str, pa.Table]:
    wanted = pa.array(revisions, pa.int64())
    return {name: rows.filter(pc.is_in(rows["revision"], wanted)) for name, rows in tables.items()}
