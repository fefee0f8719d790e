"""Spare an idle server the dear rules' queries."""

from collections.abc import Callable

from shadowloop.alerts.alert import Signal
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived

Check = Callable[[float], list[Signal]]  # of the time, in seconds since 1970

_KEPT_S = 60  # Conversations settle and windows end with time alone.


class Resting:
    """A check whose answer stands for a while once the store has not changed for `settle_s`."""

    def __init__(self, derived: Derived, check: Check, settle_s: float = 0) -> None:
        self._derived = derived
        self._check = check
        self._settle_s = settle_s
        self._progress: object = None
        self._changed_s = self._checked_s = 0.0
        self._signals: list[Signal] | None = None

    def __call__(self, now_s: float) -> list[Signal]:
        catch_up(self._derived)
        if (progress := self._derived.progress()) != self._progress:
            self._progress, self._changed_s, self._signals = progress, now_s, None
        is_settled = self._checked_s >= self._changed_s + self._settle_s
        if self._signals is None or not is_settled or abs(now_s - self._checked_s) > _KEPT_S:
            self._signals, self._checked_s = self._check(now_s), now_s
        return self._signals
