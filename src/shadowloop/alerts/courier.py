"""Deliver what one channel is owed, at least once."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta

from shadowloop.alerts.alert import Alert
from shadowloop.alerts.channels.kinds import KINDS, open_channel
from shadowloop.alerts.channels.notice import Notice, Undelivered
from shadowloop.alerts.outbox import LONGEST_RETRY_AFTER_S, after_attempt, backoff_s, next_group
from shadowloop.alerts.state import Memory, Pause, changing, read_memory
from shadowloop.records.alert_settings import AlertSettings
from shadowloop.store.folder import Store

log = logging.getLogger(__name__)


class Courier:
    """It pauses the channel while it sends, so that no second courier sends the same."""

    def __init__(
        self,
        store: Store,
        settings: AlertSettings,
        name: str,
        base_url: str,
        clock: Callable[[], datetime],
    ) -> None:
        """Raises `InputError` where the channel's secrets are missing."""
        channel = settings.channels[name]
        refresh_s = KINDS[channel.kind].refresh_s
        self._store = store
        self._name = name
        self._base_url = settings.base_url or base_url
        self._clock = clock
        self._send = open_channel(name, channel)
        self._lease = timedelta(seconds=3 * channel.timeout_s)
        self._group_s = 0 if refresh_s else settings.group_s
        self._repeat_s = refresh_s or settings.repeat_s
        self._unnoted: tuple[list[Alert], str | None, Pause] | None = None

    def deliver_next(self) -> bool:
        """Whether there was a message to try."""
        if self._unnoted:  # the store went away, and the message must not be sent again for that
            self._note(*self._unnoted)
        if not self._due(read_memory(self._store)):
            return False
        with changing(self._store, outlasts_full_disk=True) as memory:
            if not (group := self._due(memory)):
                return False
            failures = memory.pauses[self._name].failures if self._name in memory.pauses else 0
            lease = Pause(self._clock() + self._lease, failures)
            memory.pauses = {**memory.pauses, self._name: lease}
        try:
            self._send(Notice(group, self._base_url, self._clock()))
        except Undelivered as failure:
            if not failures:
                log.warning("alerts to %s will be tried again: %s", self._name, failure)
            wait = timedelta(seconds=backoff_s(failures + 1, failure.retry_after_s))
            self._note(group, str(failure), Pause(self._clock() + wait, failures + 1))
        else:
            self._note(group, None, Pause(self._clock()))
        return True

    def _due(self, memory: Memory) -> list[Alert]:
        now, pause = self._clock(), memory.pauses.get(self._name)
        # A longer pause than any that is given comes of a clock that was set back.
        if pause and now < pause.until <= now + self._longest(pause):
            return []
        return next_group(
            memory.alerts, self._name, now, group_s=self._group_s, repeat_s=self._repeat_s
        )

    def _longest(self, pause: Pause) -> timedelta:
        return max(self._lease, timedelta(seconds=LONGEST_RETRY_AFTER_S if pause.failures else 0))

    def _note(self, group: list[Alert], error: str | None, pause: Pause) -> None:
        self._unnoted = group, error, pause
        with changing(self._store, outlasts_full_disk=True) as memory:
            memory.alerts = after_attempt(memory.alerts, group, self._name, self._clock(), error)
            memory.pauses = {**memory.pauses, self._name: pause}
        self._unnoted = None
