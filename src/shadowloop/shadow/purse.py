"""One budget among processes: each claims a little of it, in a note, before it spends.

A claim is durable before the call that it pays for, so a crash can waste money but not hide it.
"""

import logging
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic import TypeAdapter

from shadowloop.records.errors import DamageError
from shadowloop.records.ids import derive_id
from shadowloop.store.folder import Store
from shadowloop.store.notes import read_note, write_note

log = logging.getLogger(__name__)

_SPARE_OF_LIMIT, _SPARE_OF_REST = 0.01, 0.1  # the most that is claimed ahead of need
_SILENT_RENEWALS = 5
_LOCK_WAIT_S = 30.0
ROUNDING_USD = 1e-9


@dataclass(frozen=True)
class Claim:
    """`usd` includes `spent_usd`. The rest may be given back, unless its process has died."""

    usd: float
    spent_usd: float
    renewed_s: float
    underestimate_usd: float = 0.0
    """The most by which one of its calls passed its likely cost."""


class Need(NamedTuple):
    """`known_usd` is what the tables say that others spent, which counts if the note was lost."""

    limit_usd: float
    known_usd: float
    spent_usd: float
    least_usd: float
    wanted_usd: float | None
    underestimate_usd: float = 0.0


class Grant(NamedTuple):
    """`gone_usd` is what others have spent, or will never give back."""

    usd: float
    gone_usd: float
    underestimate_usd: float


_Claims = dict[str, Claim]
_FORMAT = TypeAdapter(dict[int, _Claims])


def granted(need: Need, others: _Claims, alive_since_s: float) -> Grant:
    """What is wanted and some to spare, or else only the least, which is spent or in flight."""
    claimed = max(need.known_usd, sum(each.usd for each in others.values()))
    gone = sum(
        each.spent_usd if each.renewed_s >= alive_since_s else each.usd for each in others.values()
    )
    usd = need.least_usd
    if need.wanted_usd is not None:
        rest = need.limit_usd - claimed - need.wanted_usd
        if rest > -ROUNDING_USD:
            spare = min(_SPARE_OF_LIMIT * need.limit_usd, _SPARE_OF_REST * max(rest, 0))
            usd = need.wanted_usd + spare
    underestimate_usd = max((each.underestimate_usd for each in others.values()), default=0.0)
    return Grant(usd, max(need.known_usd, gone), underestimate_usd)


class Purse:
    """`whose` names the budget, and `worker` this process's claim on it."""

    def __init__(self, store: Store, worker: str, *whose: str) -> None:
        self.renew_s = max(2.0, 5 * store.poll_s)
        self._store = store
        self._worker = worker
        self._id = derive_id(*whose)

    def claim(self, day: int, need: Need) -> Grant:
        """Takes the place of this worker's claim for the day. Raises `OSError`."""
        name, lock = f"budgets/{self._id}.json", self._store.lock(f"budget-{self._id}")
        with lock.acquire(timeout=_LOCK_WAIT_S):
            # Yesterday is kept, for a process whose clock is behind.
            days = {each: claims for each, claims in self._read(name).items() if each >= day - 1}
            claims, now_s = days.setdefault(day, {}), time.time()
            claims.pop(self._worker, None)
            for worker, each in claims.items():  # or a clock set back would keep the dead alive
                claims[worker] = replace(each, renewed_s=min(each.renewed_s, now_s))
            grant = granted(need, claims, now_s - _SILENT_RENEWALS * self.renew_s)
            if grant.usd:
                claims[self._worker] = Claim(
                    grant.usd, need.spent_usd, now_s, need.underestimate_usd
                )
            write_note(self._store.shelf, name, _FORMAT.dump_json(days), lock)
        return grant

    def _read(self, name: str) -> dict[int, _Claims]:
        try:
            return read_note(self._store.shelf, name, _FORMAT.validate_json) or {}
        except DamageError:
            log.warning("%s is damaged, so the budget goes by the stored charges", name)
            return {}
