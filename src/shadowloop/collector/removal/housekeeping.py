"""The removals that the assemble role sees to by itself."""

import contextlib
import logging
import time

from filelock import Timeout

from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.orders import unfinished_order
from shadowloop.collector.removal.remover import is_unsettled, removing
from shadowloop.collector.removal.retention import expire
from shadowloop.records.words import counted
from shadowloop.store.chores import Chores
from shadowloop.store.rewriting import writers_to_sweep

log = logging.getLogger(__name__)

_POLLS_BETWEEN_LOOKS = 10
_LONGEST_PAUSE_S = 3600.0
_PASSES_IN_A_PERIOD = 24
_FINISH_S = 10.0  # a removal that takes longer is finished by the next process


def housekeeping(derived: Derived) -> Chores:
    """Applies retention, finishes a removal that was cut short, and removes what came back.

    It works beside the assembler, which answers its removals as it does those of `erase`.
    """
    keep = derived.config.store.keep
    expired_s, pause_s = 0.0, 0.0
    settled: object = None

    def has_work() -> bool:
        """The search for what came back reads every segment, so only new rows call for it."""
        nonlocal settled
        rows = derived.progress().rows if derived.erased.current() else None
        if rows == settled:
            store = derived.store
            return bool(unfinished_order(store.shelf) or (rows and writers_to_sweep(store)))
        if is_unsettled(derived):
            return True
        settled = rows
        return False

    def one_look() -> float:
        nonlocal expired_s, pause_s
        is_due = abs(time.time() - expired_s) >= pause_s  # so that each jump of the clock is noted
        if (keep and is_due) or has_work():
            with contextlib.suppress(Timeout), removing(derived, wait=False) as remover:
                if keep and is_due:
                    tally = expire(derived, remover, chores.stopping.is_set)
                    pause_s = min(keep.total_seconds() / _PASSES_IN_A_PERIOD, _LONGEST_PAUSE_S)
                    expired_s = time.time()
                    if tally.runs:
                        log.info("%s expired", counted(tally.runs, "run"))
        return derived.store.poll_s * _POLLS_BETWEEN_LOOKS

    chores = Chores("removal", one_look, finish_s=_FINISH_S)
    return chores
