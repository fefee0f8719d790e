"""An alert, and how it goes from pending to firing to resolved."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from shadowloop.records.base import derive_id
from shadowloop.server.analytics.links import link
from shadowloop.server.config.alerts import AlertRule, AlertRules, AlertSettings

State = Literal["pending", "firing", "resolved"]
DeliveryStatus = Literal["owed", "failing", "delivered"]


@dataclass(frozen=True, kw_only=True)
class Signal:
    """What a rule sees at one look. The rule, `agent` and `labels` are its alert's identity.

    `link` is a path on `serve`, with its query.
    """

    rule: str
    agent: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    summary: str
    value: float | None = None
    link: str = "/alerts"

    @property
    def id(self) -> str:
        labels = (text for label in sorted(self.labels.items()) for text in label)
        return derive_id(self.rule, self.agent or "", *labels)

    @property
    def may_quote_content(self) -> bool:
        """Whether its texts come from a user's own SQL rule, or from the error of one."""
        source = self.labels.get("failed_rule") if self.rule == "rule_failed" else self.rule
        return source not in AlertRules.model_fields


@dataclass(frozen=True, kw_only=True)
class ChannelDelivery:
    """`told` is the state that the channel last took. `attempts` have failed since."""

    told: State | None = None
    told_at: datetime | None = None
    attempts: int = 0
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Alert(Signal):
    """One episode: an alert that fires again after it resolved is another, with the same `id`.

    `since` is when it entered its state, and `clear_since` when a firing one was first not seen.
    `relapses` counts the episodes that came close before it. `deliveries` is by channel.
    """

    state: State
    severity: str
    since: datetime
    fired_at: datetime | None = None
    clear_since: datetime | None = None
    relapses: int = 0
    deliveries: Mapping[str, ChannelDelivery] = field(default_factory=dict)

    @property
    def resolved_at(self) -> datetime | None:
        return self.since if self.state == "resolved" else None

    def delivery_status(self, channel: str) -> DeliveryStatus:
        delivery = self.deliveries[channel]
        if delivery.error:
            return "failing"
        return "delivered" if delivery.told == self.state else "owed"

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "rule": self.rule,
            "agent": self.agent,
            "labels": dict(self.labels),
            "state": self.state,
            "severity": self.severity,
            "since": _iso(self.since),
            "fired_at": _iso(self.fired_at),
            "resolved_at": _iso(self.resolved_at),
            "summary": self.summary,
            "value": self.value,
            "link": self.link,
            "deliveries": {
                channel: {
                    "status": self.delivery_status(channel),
                    "delivered_at": _iso(delivery.told_at),
                    "failed_attempts": delivery.attempts,
                    "error": delivery.error,
                }
                for channel, delivery in self.deliveries.items()
            },
        }


def _iso(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds") if moment else None


def runs(agent: str, since_s: float | None = None, **filters: str | None) -> str:
    """The start is a time, so that the link still shows those runs when it is opened next day."""
    since = datetime.fromtimestamp(max(since_s, 0), UTC) if since_s is not None else None
    start = since.strftime("%Y-%m-%dT%H:%MZ") if since else None
    return link("/runs", agent=agent, source="live", **filters, since=start)


MAX_OF_A_RULE = 100  # pending and firing at once
HISTORY = 200
OWED_HISTORY = 1000

_RELAPSE_WITHIN = timedelta(days=1)
_DAMPING = 4
_LONGEST_DAMPING_S = 6 * 3600


def advance(
    alerts: Sequence[Alert],
    rule_name: str,
    signals: Sequence[Signal],
    settings: AlertSettings,
    now: datetime,
    judged: Collection[str] | None = None,
) -> tuple[Alert, ...]:
    """The alerts after one look by a rule. `judged` has the ids that it covered, if not all."""
    rule = settings.every_rule[rule_name]
    unmatched = {each.id: each for each in reversed(signals) if rule.watches(each.agent)}
    after: list[Alert] = []
    for alert in alerts:
        if alert.rule != rule_name or alert.state == "resolved":
            after.append(alert)
        elif signal := unmatched.pop(alert.id, None):
            after.append(_seen(alert, signal, settings, now))
        elif judged is not None and alert.id not in judged:
            after.append(alert)
        elif alert.state == "firing":
            after.append(_unseen(alert, rule.of(alert.agent), now))

    active = sum(alert.rule == rule_name and alert.state != "resolved" for alert in after)
    for signal in list(reversed(unmatched.values()))[: max(MAX_OF_A_RULE - active, 0)]:
        new = Alert(
            **vars(signal),
            state="pending",
            severity=rule.of(signal.agent).severity,
            since=now,
            relapses=_relapses(alerts, signal, now),
        )
        after.append(_seen(new, signal, settings, now))
    return _within_history(after)


def retire(alerts: Sequence[Alert], settings: AlertSettings, now: datetime) -> tuple[Alert, ...]:
    """End the alerts that the configuration no longer has a rule for."""
    rules = settings.every_rule
    after = []
    for alert in alerts:
        is_watched = alert.rule in rules and rules[alert.rule].watches(alert.agent)
        if alert.rule == "rule_failed":
            failed = rules.get(alert.labels["failed_rule"])
            is_watched = is_watched and failed is not None and failed.is_used
        if is_watched or alert.state == "resolved":
            after.append(alert)
        elif alert.state == "firing":
            after.append(replace(alert, state="resolved", since=now))
    return _within_history(after)


def _seen(alert: Alert, signal: Signal, settings: AlertSettings, now: datetime) -> Alert:
    alert = replace(alert, **vars(signal), clear_since=None)
    for_s = settings.every_rule[alert.rule].of(alert.agent).for_s
    if alert.state == "pending":
        if (now - alert.since).total_seconds() < for_s:
            return replace(alert, since=min(alert.since, now))  # the clock may have been set back
        alert = replace(alert, state="firing", since=now, fired_at=now)
    # A channel that has heard of it is owed its end, even if this configuration lacks the channel.
    told = {name: each for name, each in alert.deliveries.items() if each.told}
    chosen = {
        name: alert.deliveries.get(name, ChannelDelivery())
        for name, channel in settings.channels.items()
        if channel.takes(alert.rule, alert.agent, alert.severity)
    }
    return replace(alert, deliveries={**told, **chosen})


def _unseen(alert: Alert, rule: AlertRule, now: datetime) -> Alert:
    """One that keeps coming back must stay clear for longer each time, and so stops flapping."""
    damped_s = min(rule.keep_firing_s * _DAMPING ** min(alert.relapses, 10), _LONGEST_DAMPING_S)
    clear_since = min(alert.clear_since or now, now)
    if (now - clear_since).total_seconds() < max(rule.keep_firing_s, damped_s):
        return replace(alert, clear_since=clear_since)
    return replace(alert, state="resolved", since=now, clear_since=clear_since)


def _relapses(alerts: Sequence[Alert], signal: Signal, now: datetime) -> int:
    for alert in reversed(alerts):
        if (alert.rule, alert.agent, alert.labels) == (signal.rule, signal.agent, signal.labels):
            return alert.relapses + 1 if now - alert.since < _RELAPSE_WITHIN else 0
    return 0


def _within_history(alerts: Sequence[Alert]) -> tuple[Alert, ...]:
    resolved = [index for index, alert in enumerate(alerts) if alert.state == "resolved"]
    resolved.sort(key=lambda index: alerts[index].since)
    dropped = set(resolved[:-OWED_HISTORY])
    for index in resolved[:-HISTORY]:
        if all(each.told == "resolved" for each in alerts[index].deliveries.values()):
            dropped.add(index)
    return tuple(alert for index, alert in enumerate(alerts) if index not in dropped)
