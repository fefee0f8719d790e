"""The shadow topic's messages, and which of a candidate's pending runs to put on it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from shadowloop.records.base import derive_id
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.analytics.queries import Row
from shadowloop.server.config.root import Config
from shadowloop.server.pipeline.warehouse import AssemblyProgress
from shadowloop.server.shadowing.experiments import Experiment, experiments_of
from shadowloop.server.shadowing.worker import ShadowWorker

MAX_OUTSTANDING_RUNS = 10_000
"""The most unfinished runs sent for one candidate, which bounds the workers' memory."""
FIRST_REPEAT_S = 15.0
_MAX_REPEAT_S = 60.0

Send = Callable[[list[tuple[bytes, bytes]]], None]

_RESCAN_S = 3.0
_MAX_PAUSE_S = 60.0
_SHARE_OF_TIME = 0.05  # This limits rescans, which take longer as the backlog grows.


class ShadowTask(BaseModel):
    """A message on the shadow topic, which asks for one run to be mirrored to one candidate."""

    model_config = ConfigDict(frozen=True)

    agent: str
    candidate: str
    definition: str
    run_id: str
    trace_id: str

    def experiment(self, config: Config) -> Experiment | None:
        """Return the task's experiment, or None if this configuration has none that matches."""
        for experiment in experiments_of(self.agent, config, self.candidate):
            if (experiment.name, experiment.candidate.definition) == (
                self.candidate,
                self.definition,
            ):
                return experiment
        return None


def message_for(experiment: Experiment, run: Row) -> tuple[bytes, bytes]:
    """Return the key and value of the message for a run.

    A conversation's id may name a person, so the key is a digest of it.
    """
    task = ShadowTask(
        agent=experiment.agent,
        candidate=experiment.name,
        definition=experiment.candidate.definition,
        run_id=run["run_id"],
        trace_id=run["trace_id"],
    )
    key = derive_id(run["conversation_key"])
    return key.encode(), task.model_dump_json().encode()


class _Sent(NamedTuple):
    at_s: float
    repeat_s: float


class DispatchSchedule:
    """Decides when a pending run is sent, and sent again after ever longer waits."""

    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}

    def keep_only(self, pending: Sequence[Row]) -> None:
        """Forget the runs that are done. `pending` must hold all that are not."""
        ids = (run["run_id"] for run in pending)
        self._sent = {run_id: self._sent[run_id] for run_id in ids if run_id in self._sent}

    def due(self, pending: Sequence[Row], now_s: float) -> list[Row]:
        """Return the pending runs that should be sent now."""
        free = MAX_OUTSTANDING_RUNS - len(self._sent)
        due = []
        for run in pending:
            if sent := self._sent.get(run["run_id"]):
                if now_s >= sent.at_s + sent.repeat_s:
                    due.append(run)
            elif free > 0:
                free -= 1
                due.append(run)
        return due

    def mark_sent(self, runs: Sequence[Row], now_s: float) -> None:
        for run in runs:
            before = self._sent.get(run["run_id"])
            repeat_s = min(2 * before.repeat_s, _MAX_REPEAT_S) if before else FIRST_REPEAT_S
            self._sent[run["run_id"]] = _Sent(now_s, repeat_s)


class Dispatcher:
    """Sends an experiment's new runs to the topic, and now and then rescans the unfinished ones.

    It uses `worker` only to find runs.
    """

    def __init__(self, worker: ShadowWorker, send: Send) -> None:
        self._worker = worker
        self._send = send
        self._schedule = DispatchSchedule()
        self._oldest_revision: int | None = None  # This is among the pending runs.
        self._rescan_at_s = 0.0
        self._allowance = TimeAllowance(_SHARE_OF_TIME, _MAX_PAUSE_S)

    def change_key(self, progress: AssemblyProgress) -> object:
        """Return a value that changes when there may be something to send."""
        return progress.recordings, self._is_rescan_due and self._rescan_at_s

    async def dispatch(self, after_revision: int, ended_after_us: int) -> list[Row]:
        """Send what is due, and return the pending runs written since `after_revision`."""
        worker, began_s = self._worker, time.monotonic()
        is_rescan = after_revision == 0 or self._is_rescan_due
        floor = after_revision
        if is_rescan and self._oldest_revision is not None:
            floor = min(floor, self._oldest_revision - 1)
        chosen = await worker.find(floor, ended_after_us)
        found_s = time.monotonic()

        if is_rescan:
            self._schedule.keep_only(chosen)
        if due := self._schedule.due(chosen, began_s):
            await asyncio.to_thread(
                self._send, [message_for(worker.experiment, run) for run in due]
            )
            self._schedule.mark_sent(due, time.monotonic())
        revisions = [run["revision"] for run in chosen]
        if is_rescan:
            pause_s = self._allowance.spend(began_s, found_s)
            self._rescan_at_s = time.monotonic() + max(_RESCAN_S, pause_s)
        elif self._oldest_revision is not None:
            revisions.append(self._oldest_revision)
        self._oldest_revision = min(revisions, default=None)
        return [run for run in chosen if run["revision"] > after_revision]

    @property
    def _is_rescan_due(self) -> bool:
        return self._oldest_revision is not None and time.monotonic() >= self._rescan_at_s
