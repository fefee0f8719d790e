"""Alerting in `serve`: a thread for each lane of rules, and one for each channel."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from shadowloop.alerts.courier import Courier
from shadowloop.alerts.evaluation import evaluate
from shadowloop.alerts.lifecycle import retire
from shadowloop.alerts.rules.table import Lane, lanes
from shadowloop.alerts.state import changing
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import ShadowloopError

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.05  # that a lane spends looking, as far as its `at_worst_s` allows
_COURIER_PAUSE_S = 0.5
_AFTER_ERROR_S = 5.0
_FINISH_S = 30.0


def _now() -> datetime:
    return datetime.now(UTC)


class Alerting:
    """`base_url` is where `serve` listens. Links use it unless the configuration has its own."""

    def __init__(self, derived: Derived, base_url: str) -> None:
        """Raises `InputError` for a channel whose secrets are missing."""
        self._derived = derived
        self._stopping = threading.Event()
        settings = derived.config.alerts
        couriers = [
            Courier(derived.store, settings, name, base_url, _now) for name in settings.channels
        ]
        jobs = [
            *(partial(self._look, lane) for lane in lanes(derived)),
            *(partial(self._deliver, courier) for courier in couriers),
        ]
        self._threads = [
            threading.Thread(target=self._repeat, args=[job], name="alerts", daemon=True)
            for job in jobs
        ]

    def __enter__(self) -> "Alerting":
        with changing(self._derived.store) as memory:
            memory.alerts = retire(memory.alerts, self._derived.config.alerts, _now())
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        deadline = time.monotonic() + _FINISH_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _look(self, lane: Lane) -> float:
        began = time.monotonic()
        evaluate(self._derived, lane, _now())
        affordable_s = (time.monotonic() - began) / _SHARE_OF_TIME
        return min(max(lane.every_s, affordable_s), lane.at_worst_s)

    def _deliver(self, courier: Courier) -> float:
        return 0 if courier.deliver_next() else _COURIER_PAUSE_S

    def _repeat(self, job: Callable[[], float]) -> None:
        """A job returns the pause before its next turn."""
        pause_s = 0.0
        while not self._stopping.wait(pause_s):
            pause_s = _AFTER_ERROR_S
            try:
                pause_s = job()
            except (ShadowloopError, OSError) as error:
                log.error("alerting is held up: %s", error)
            except Exception:
                log.exception("alerting failed, and will be tried again")
