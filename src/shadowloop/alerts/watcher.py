"""Alerting in `serve`: in one replica at a time, a thread for each lane and for each channel."""

import time
from datetime import UTC, datetime
from functools import partial

from shadowloop.alerts.courier import Courier
from shadowloop.alerts.evaluation import evaluate
from shadowloop.alerts.lifecycle import retire
from shadowloop.alerts.rules.table import Lane, lanes
from shadowloop.alerts.state import changing
from shadowloop.analytics.paced import Allowance
from shadowloop.assembly.derived import Derived
from shadowloop.store.chores import Chores
from shadowloop.store.duty import Duty, Held, holding

_SHARE_OF_TIME = 0.05  # that a lane spends looking, as far as its `at_worst_s` allows
_COURIER_PAUSE_S = 0.5
_FINISH_S = 30.0


def _now() -> datetime:
    return datetime.now(UTC)


class Alerting(Duty[Chores]):
    """`base_url` is where `serve` listens. Links use it unless the configuration has its own."""

    def __init__(self, derived: Derived, base_url: str) -> None:
        """Raises `InputError` for a channel whose secrets are missing."""
        store, settings = derived.store, derived.config.alerts
        super().__init__(store, "alerting", partial(holding, store, "alerting"), self._begin)
        self._derived = derived
        self._couriers = [
            Courier(store, settings, name, base_url, _now) for name in settings.channels
        ]

    def _begin(self, held: Held) -> Chores:
        with changing(self._derived.store, outlasts_full_disk=True) as memory:
            memory.alerts = retire(memory.alerts, self._derived.config.alerts, _now())
        return Chores(
            "alerting",
            *(
                partial(self._look, lane, Allowance(_SHARE_OF_TIME, lane.at_worst_s), held)
                for lane in lanes(self._derived)
            ),
            *(partial(self._deliver, courier, held) for courier in self._couriers),
            finish_s=_FINISH_S,
        )

    def _look(self, lane: Lane, allowance: Allowance, held: Held) -> float:
        began = time.monotonic()
        evaluate(self._derived, lane, _now(), held.check)
        pause_s = allowance.spend(began, time.monotonic())
        return max(pause_s, lane.every_s, self._derived.store.poll_s)

    def _deliver(self, courier: Courier, held: Held) -> float:
        held.check()
        return 0 if courier.deliver_next() else max(_COURIER_PAUSE_S, self._derived.store.poll_s)
