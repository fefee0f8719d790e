"""Put one candidate's pending runs on the shadow topic."""

import asyncio
import time
from collections.abc import Callable

from shadowloop.analytics.paced import Allowance
from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Progress
from shadowloop.shadow.sharing.orders import message_for
from shadowloop.shadow.sharing.schedule import Schedule
from shadowloop.shadow.worker import Worker

Send = Callable[[list[tuple[bytes, bytes]]], None]

_REVIEW_S = 3.0
_LONGEST_PAUSE_S = 60.0
_SHARE_OF_TIME = 0.05  # for reviews, which take longer as the backlog grows


class Dispatcher:
    """New runs are sent as they come. Now and then it reviews all that have not been done.

    `worker` only finds.
    """

    def __init__(self, worker: Worker, send: Send) -> None:
        self._worker = worker
        self._send = send
        self._schedule = Schedule()
        self._oldest: int | None = None  # of the revisions of the runs that wait
        self._review_at_s = 0.0
        self._allowance = Allowance(_SHARE_OF_TIME, _LONGEST_PAUSE_S)

    def watched(self, progress: Progress) -> object:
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
