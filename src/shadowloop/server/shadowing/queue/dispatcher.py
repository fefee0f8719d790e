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


class ShadowTask(BaseModel):
    model_config = ConfigDict(frozen=True)

    agent: str
    candidate: str
    definition: str
    run_id: str
    trace_id: str

    def pairing(self, config: Config) -> Experiment | None:
        """None where this configuration has no such candidate, or defines it otherwise."""
        for each in experiments_of(self.agent, config, self.candidate):
            if (each.name, each.candidate.definition) == (self.candidate, self.definition):
                return each
        return None


def message_for(pairing: Experiment, run: Row) -> tuple[bytes, bytes]:
    """Its key and value. A conversation's id may name a person, so the key is a digest of it."""
    order = ShadowTask(
        agent=pairing.agent,
        candidate=pairing.name,
        definition=pairing.candidate.definition,
        run_id=run["run_id"],
        trace_id=run["trace_id"],
    )
    key = derive_id(run["conversation_key"])
    return key.encode(), order.model_dump_json().encode()


MAX_OUT = 10_000  # runs of one candidate, which bounds what the workers hold in memory
FIRST_REPEAT_S = 15.0
_LONGEST_REPEAT_S = 60.0


class _Sent(NamedTuple):
    at_s: float
    repeat_s: float


class DispatchSchedule:
    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}

    def keep_only(self, pending: Sequence[Row]) -> None:
        """`pending` is all that is."""
        ids = (run["run_id"] for run in pending)
        self._sent = {run_id: self._sent[run_id] for run_id in ids if run_id in self._sent}

    def due(self, pending: Sequence[Row], now_s: float) -> list[Row]:
        room = MAX_OUT - len(self._sent)
        due = []
        for run in pending:
            if sent := self._sent.get(run["run_id"]):
                if now_s >= sent.at_s + sent.repeat_s:
                    due.append(run)
            elif room > 0:
                room -= 1
                due.append(run)
        return due

    def note_sent(self, runs: Sequence[Row], now_s: float) -> None:
        for run in runs:
            before = self._sent.get(run["run_id"])
            repeat_s = min(2 * before.repeat_s, _LONGEST_REPEAT_S) if before else FIRST_REPEAT_S
            self._sent[run["run_id"]] = _Sent(now_s, repeat_s)


Send = Callable[[list[tuple[bytes, bytes]]], None]

_REVIEW_S = 3.0
_LONGEST_PAUSE_S = 60.0
_SHARE_OF_TIME = 0.05  # for reviews, which take longer as the backlog grows


class Dispatcher:
    """New runs are sent as they come. Now and then it reviews all that have not been done.

    `worker` only finds.
    """

    def __init__(self, worker: ShadowWorker, send: Send) -> None:
        self._worker = worker
        self._send = send
        self._schedule = DispatchSchedule()
        self._oldest: int | None = None  # of the revisions of the runs that wait
        self._review_at_s = 0.0
        self._allowance = TimeAllowance(_SHARE_OF_TIME, _LONGEST_PAUSE_S)

    def watched(self, progress: AssemblyProgress) -> object:
        return progress.recordings, self._is_review_due and self._review_at_s

    async def take(self, after_revision: int, ended_after_us: int) -> list[Row]:
        """Returns the pending runs that were written since `after_revision`."""
        worker, began_s = self._worker, time.monotonic()
        is_review = after_revision == 0 or self._is_review_due
        floor = after_revision
        if is_review and self._oldest is not None:
            floor = min(floor, self._oldest - 1)
        chosen = await worker.find(floor, ended_after_us)
        found_s = time.monotonic()

        if is_review:
            self._schedule.keep_only(chosen)
        if due := self._schedule.due(chosen, began_s):
            await asyncio.to_thread(self._send, [message_for(worker.pairing, run) for run in due])
            self._schedule.note_sent(due, time.monotonic())
        revisions = [run["revision"] for run in chosen]
        if is_review:
            pause_s = self._allowance.spend(began_s, found_s)
            self._review_at_s = time.monotonic() + max(_REVIEW_S, pause_s)
        elif self._oldest is not None:
            revisions.append(self._oldest)
        self._oldest = min(revisions, default=None)
        return [run for run in chosen if run["revision"] > after_revision]

    @property
    def _is_review_due(self) -> bool:
        return self._oldest is not None and time.monotonic() >= self._review_at_s
