"""Which firing alerts are not sent: those that are silenced, and those that another one covers.

One fault shows in several ways: a tool fails, so runs end in errors, so success falls, so the agent
drifts. The first such alert covers the others, which stay on the pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, get_args

from shadowloop.records.base import derive_id
from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.config.alerts import Severity

_COVERING = (
    *("canary", "success_rate", "error_rate", "refusals", "empty_replies", "new_error"),
    "call_errors",
)
"""The rules whose alerts cover others, the most harmful first."""

_LESSER = ("reply_length", "tail_latency")
"""These cover only a drift with no harm in it."""

_COVERED = (*_COVERING[1:], *_LESSER, "drift")
_SAME_CAUSE_WITHIN = timedelta(hours=1)
_SAME_CAUSE_OF_DRIFT_WITHIN = timedelta(days=1)
"""Drift's longest window, which is how long it can take to notice."""


@dataclass(frozen=True, kw_only=True)
class Silence:
    """A time during which matching alerts are not sent. A field that is None matches any."""

    alert: str | None = None
    """An alert's id, which stays the same when it fires again."""

    rule: str | None = None
    agent: str | None = None
    until: datetime
    by: str | None = None
    """The name of the token that began it."""

    @property
    def id(self) -> str:
        """The same for the same matchers, so that silencing again moves the end."""
        return derive_id("silence", self.alert or "", self.rule or "", self.agent or "")

    def matches(self, alert: Alert) -> bool:
        return (
            self.rule in (None, alert.rule)
            and self.agent in (None, alert.agent)
            and self.alert in (None, alert.id)
        )

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, **vars(self), "until": self.until.isoformat(timespec="seconds")}


def harm_order(alert: Alert) -> tuple[int, ...]:
    """Return a key that sorts the alerts that most need attention first."""
    by_rule = _COVERING.index(alert.rule) if alert.rule in _COVERING else len(_COVERING)
    return bool(alert.silenced_until), bool(alert.covered_by), _severity(alert), by_rule


def apply_holds(
    alerts: Sequence[Alert], silences: Sequence[Silence], now: datetime
) -> tuple[Alert, ...]:
    """Return the alerts, with each delivery held or released."""
    active = [silence for silence in silences if silence.until > now]
    after = list(alerts)
    for index in sorted(range(len(after)), key=lambda index: harm_order(after[index])):
        alert = after[index]
        if alert.state == "firing":
            ends = [silence.until for silence in active if silence.matches(alert)]
            after[index] = _held(alert, max(ends, default=None), _cover_of(alert, after, now))
        elif alert.silenced_until or any(each.held for each in alert.deliveries.values()):
            # A channel hears of the end only if it heard of the beginning.
            deliveries = {
                name: replace(delivery, held=None)
                for name, delivery in alert.deliveries.items()
                if delivery.told or not delivery.held
            }
            after[index] = replace(alert, deliveries=deliveries, silenced_until=None)
    return tuple(after)


def _held(alert: Alert, silenced_until: datetime | None, cover: Alert | None) -> Alert:
    def held(channel: str, delivery: ChannelDelivery) -> ChannelDelivery:
        if silenced_until:
            return replace(delivery, held="silenced")
        is_covered = cover is not None and channel in cover.deliveries and not delivery.told
        return replace(delivery, held="covered" if is_covered else None)

    return replace(
        alert,
        silenced_until=silenced_until,
        covered_by=cover.id if cover else None,
        deliveries={name: held(name, delivery) for name, delivery in alert.deliveries.items()},
    )


def _cover_of(alert: Alert, alerts: Sequence[Alert], now: datetime) -> Alert | None:
    """Return the alert that is sent in the place of this one.

    That is settled when it fires. If it still fires an hour after its cover resolved, it has
    another cause, and is sent. One that a silence kept from everybody covers nothing.
    """
    if alert.covered_by:
        cover = next((other for other in reversed(alerts) if other.id == alert.covered_by), None)
        is_over = cover and cover.state != "firing" and now - cover.since > _SAME_CAUSE_WITHIN
        return None if is_over and not alert.clear_since else cover
    if alert.fired_at != now or alert.rule not in _COVERED:
        return None
    within = _SAME_CAUSE_OF_DRIFT_WITHIN if alert.rule == "drift" else _SAME_CAUSE_WITHIN
    is_harmless = alert.rule == "drift" and not alert.labels
    covering = (*_COVERING, *_LESSER) if is_harmless else _COVERING
    covers = (
        other
        for other in alerts
        if other.agent == alert.agent
        and other.rule in covering
        and other.rule != alert.rule
        and other.state == "firing"
        and not (other.clear_since or other.covered_by)
        and (not other.silenced_until or any(each.told for each in other.deliveries.values()))
        and _severity(other) <= _severity(alert)
        and now - other.since <= within
        and (other.since < now or harm_order(other) < harm_order(alert))
    )
    return min(covers, key=harm_order, default=None)


def _severity(alert: Alert) -> int:
    severities = get_args(Severity)
    return severities.index(alert.severity) if alert.severity in severities else len(severities)
