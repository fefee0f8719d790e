"""A test alert, sent the way that real ones are."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shadowloop.alerts.alert import Alert
from shadowloop.alerts.channels.kinds import KINDS, open_channel
from shadowloop.alerts.channels.notice import Notice, Undelivered
from shadowloop.records.alert_settings import Channel
from shadowloop.records.errors import InputError

_LASTS = timedelta(minutes=2)  # longer than Alertmanager's usual wait before it notifies


def rehearse(channels: Mapping[str, Channel], base_url: str) -> dict[str, str | None]:
    """Each channel's error, or None. The alert is resolved too, so that it leaves no incident."""
    with ThreadPoolExecutor() as pool:
        errors = pool.map(lambda name: _attempt(name, channels[name], base_url), channels)
        return dict(zip(channels, errors, strict=True))


def _attempt(name: str, channel: Channel, base_url: str) -> str | None:
    now = datetime.now(UTC)
    firing = Alert(
        rule="test",
        summary="a test from `shadowloop alerts --test`; nothing is wrong",
        state="firing",
        severity=next(iter(channel.severities), "critical"),
        since=now,
        fired_at=now,
    )
    if KINDS[channel.kind].refresh_s:
        messages = [replace(firing, state="resolved", since=now + _LASTS)]  # active until then
    else:
        messages = [firing, replace(firing, state="resolved")]
    try:
        send = open_channel(name, channel)
        for alert in messages:
            send(Notice([alert], base_url, now))
    except (InputError, Undelivered) as error:
        return str(error)
    return None
