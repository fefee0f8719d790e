"""The connection to a Dask scheduler. What the cluster cannot do is done here, with a warning."""

import asyncio
import atexit
import contextlib
import logging
import pickle
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from shadowloop.assembly.cluster import worker
from shadowloop.records.config import Config
from shadowloop.records.errors import ClusterError, InputError

log = logging.getLogger(__name__)

S = TypeVar("S")
R = TypeVar("R")

_REPLY_S = 10.0  # from the scheduler
_POLL_S = 2.0
_STALLED_S = 120.0  # with workers, but without one share done
_REST_S = 30.0  # between attempts, and between warnings
_ADVICE = "give the address of a running scheduler, as in tcp://host:8786"
_TLS_ADVICE = "check that it runs, and the DASK_DISTRIBUTED__COMM__TLS__ variables"


class _NoWorkers(ClusterError):
    pass


class Cluster:
    """`threads` is the number of shares that it could work on at once, when last asked."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.threads = 1
        self._client: Any = None
        self._using = threading.RLock()
        self._rests_until = 0.0
        self._warned_at: float | None = None

    def check(self, config: Config) -> None:
        """Raise unless the scheduler answers and each worker would give the right answers."""
        with self._using:
            try:
                with self._naming_faults():
                    workers = self._workers()
                    asked = [self._submit(worker.pack_config(config), None, [at]) for at in workers]
                    for future in asked:
                        # One that is busy or gone is checked with its first share, as all are.
                        with contextlib.suppress(TimeoutError):
                            self._accepted(future.result(timeout=_REST_S / len(asked)))
            except _NoWorkers as error:
                self._fall_back(error)

    def is_ready(self) -> bool:
        with self._using:
            if time.monotonic() < self._rests_until:
                return False
            try:
                with self._naming_faults():
                    self._workers()
            except ClusterError as error:
                self._fall_back(error)
                return False
            return True

    def map(self, work: Callable[[S, Config], R], shares: Sequence[S], config: Config) -> list[R]:
        """Dask runs again what a dead worker had. If that fails too, the rest is done here."""
        done: list[R] = []
        with self._using:
            if shares and time.monotonic() >= self._rests_until:
                try:
                    with self._naming_faults():
                        for each in self._on_workers([(work, share) for share in shares], config):
                            done.append(each)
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
            yield pickle.loads(self._accepted(self._first_result(futures)))
            futures.pop(0).release()
        if self._warned_at is not None:
            self._warned_at = None
            log.info("assembling on the Dask cluster at %s again", self.address)

    def _submit(self, config: bytes, share: bytes | None, on: list[str] | None = None) -> Any:
        arguments = worker.release(), config, share
        return self._client.submit(worker.task(), *arguments, workers=on, pure=False)

    def _first_result(self, futures: Sequence[Any]) -> worker.Answer:
        finished, since = 0, time.monotonic()
        while True:
            # A result may take long to fetch, and a task that is not done may lack a worker.
            with contextlib.suppress(TimeoutError):
                answer: worker.Answer = futures[0].result(
                    timeout=_REST_S if futures[0].done() else _POLL_S
                )
                return answer
            self._workers()
            if (now_finished := sum(future.done() for future in futures)) > finished:
                finished, since = now_finished, time.monotonic()
            if time.monotonic() - since > _STALLED_S:
                raise ClusterError(f"{self._name} has finished nothing for {_STALLED_S:.0f} s")

    def _accepted(self, answer: worker.Answer) -> bytes:
        if isinstance(answer, str):
            raise ClusterError(f"{self._name} is refused: {answer}")
        return answer or b""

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
        logging.getLogger("distributed.client").addFilter(_is_news)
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
    def _naming_faults(self) -> Iterator[None]:
        """A fault of assembly itself comes back when the work is done here."""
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
            self._rests_until = now + _REST_S
        if self._warned_at is None or now - self._warned_at >= _REST_S:
            self._warned_at = now
            log.warning("%s. Assembly goes on in this process meanwhile.", error)

    @property
    def _name(self) -> str:
        return f"the Dask cluster at {self.address}"


@cache
def cluster_at(address: str) -> Cluster:
    """One connection for the process, made when it is first needed."""
    cluster = Cluster(address)
    atexit.register(cluster.close)
    return cluster


def _is_news(record: logging.LogRecord) -> bool:
    """Dask logs a traceback when a client is closed while it tries to connect again."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _cause(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0].rstrip(".")
    text = re.sub(r"in <[^>]*>: ", "", text)  # one of Dask's objects
    return f"{type(error).__name__}: {text}"[:300] if text else type(error).__name__
