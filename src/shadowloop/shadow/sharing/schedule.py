"""Which of a candidate's pending runs to send now. A run is sent until the store shows it done."""

from collections.abc import Sequence
from typing import NamedTuple

from shadowloop.analytics.queries import Row

MOST_OUT = 10_000  # runs of one candidate, which bounds what the workers hold in memory
FIRST_REPEAT_S = 15.0
_LONGEST_REPEAT_S = 60.0


class _Sent(NamedTuple):
    at_s: float
    repeat_s: float


class Schedule:
    def __init__(self) -> None:
        self._sent: dict[str, _Sent] = {}

    def keep_only(self, pending: Sequence[Row]) -> None:
        """`pending` is all that is."""
        ids = (run["run_id"] for run in pending)
        self._sent = {run_id: self._sent[run_id] for run_id in ids if run_id in self._sent}

    def due(self, pending: Sequence[Row], now_s: float) -> list[Row]:
        room = MOST_OUT - len(self._sent)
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
