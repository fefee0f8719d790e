"""An alert, and how it goes from pending to firing to resolved."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from shadowloop.records.base import derive_id
from shadowloop.server.analytics.links import link
from shadowloop.server.config.alerts import AlertRule, AlertRules, AlertSettings

State = Literal["pending", "firing", "resolved"]
DeliveryStatus = Literal["owed", "failing", "delivered", "silenced", "covered"]

MAX_ALERTS_PER_RULE = 100
"""The most alerts of one rule that can be pending or firing at once."""

MAX_RESOLVED = 200
"""How many resolved alerts are kept as history."""

MAX_UNDELIVERED_RESOLVED = 1000
"""How many resolved alerts are kept while a channel has yet to be told of them."""

_RELAPSE_WITHIN = timedelta(days=1)
_DAMPING = 4
_MAX_DAMPING_S = 6 * 3600


@dataclass(frozen=True, kw_only=True)
class Signal:
    """A condition that a rule found in one evaluation.

    The rule, `agent` and `labels` together identify the alert that it raises.
    """

    rule: str
    agent: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    summary: str
    later_summary: str | None = None
    """The summary once the condition has ended, if the first would then be untrue."""

    value: float | None = None
    link: str = "/alerts"
    """The page that shows the evidence, as a path with its query."""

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
    """The delivery state of one alert on one channel. The field names are stored."""

    told: State | None = None
    """The state that was last delivered to the channel."""

    told_at: datetime | None = None
    attempts: int = 0
    """How many attempts have failed since then."""

    error: str | None = None
    held: Literal["silenced", "covered"] | None = None
    """Why the channel is not told that it fires. `holds.py` decides."""


@dataclass(frozen=True, kw_only=True)
class Alert(Signal):
    """One episode of an alert.

    If it fires again after resolving, that is a new episode with the same `id`.
    """

    state: State
    severity: str
    since: datetime
    """When it entered its current state."""

    fired_at: datetime | None = None
    clear_since: datetime | None = None
    """When the rule stopped reporting it, while it was firing."""

    relapses: int = 0
    """How many episodes came shortly before this one."""

    silenced_until: datetime | None = None
    covered_by: str | None = None
    """The id of an alert that is taken to have the same cause, and is sent in its place."""

    deliveries: Mapping[str, ChannelDelivery] = field(default_factory=dict)
    """The delivery state, by channel name."""

    @property
    def resolved_at(self) -> datetime | None:
        return self.since if self.state == "resolved" else None

    def delivery_status(self, channel: str) -> DeliveryStatus:
        delivery = self.deliveries[channel]
        if delivery.held:
            return delivery.held
        if delivery.error:
            return "failing"
        return "delivered" if delivery.told == self.state else "owed"

    def as_json(self) -> dict[str, Any]:
        """Return the alert in the form that the API, webhooks and `alerts --json` use."""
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
            "silenced_until": _iso(self.silenced_until),
            "covered_by": self.covered_by,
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


def runs_link(agent: str, since_s: float | None = None, **filters: str | None) -> str:
    """Return a link to an agent's live runs.

    The start is an absolute time, so that the link still shows those runs on the next day.
    """
    since = datetime.fromtimestamp(max(since_s, 0), UTC) if since_s is not None else None
    start = since.strftime("%Y-%m-%dT%H:%MZ") if since else None
    return link("/runs", agent=agent, source="live", **filters, since=start)


def advance(
    alerts: Sequence[Alert],
    rule_name: str,
    signals: Sequence[Signal],
    settings: AlertSettings,
    now: datetime,
    evaluated_ids: Collection[str] | None = None,
) -> tuple[Alert, ...]:
    """Return the alerts after one evaluation of a rule.

    If the evaluation covered only some of the rule's alerts, `evaluated_ids` lists them, and the
    others are left as they are.
    """
    rule = settings.every_rule[rule_name]
    unmatched = {signal.id: signal for signal in reversed(signals) if rule.watches(signal.agent)}
    after: list[Alert] = []
    for alert in alerts:
        if alert.rule != rule_name or alert.state == "resolved":
            after.append(alert)
        elif signal := unmatched.pop(alert.id, None):
            after.append(_on_signal(alert, signal, settings, now))
        elif evaluated_ids is not None and alert.id not in evaluated_ids:
            after.append(alert)
        elif alert.state == "firing":
            after.append(_on_clear(alert, rule.of(alert.agent), now))

    active = sum(alert.rule == rule_name and alert.state != "resolved" for alert in after)
    for signal in list(reversed(unmatched.values()))[: max(MAX_ALERTS_PER_RULE - active, 0)]:
        new = Alert(
            **vars(signal),
            state="pending",
            severity=rule.of(signal.agent).severity,
            since=now,
            relapses=_count_relapses(alerts, signal, now),
        )
        after.append(_on_signal(new, signal, settings, now))
    return _trim_history(after)


def retire(alerts: Sequence[Alert], settings: AlertSettings, now: datetime) -> tuple[Alert, ...]:
    """Return the alerts, with those whose rule is no longer configured resolved or dropped."""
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
    return _trim_history(after)


def _on_signal(alert: Alert, signal: Signal, settings: AlertSettings, now: datetime) -> Alert:
    """Return `alert` updated by a signal. A pending alert fires once `for_s` has passed."""
    alert = replace(alert, **vars(signal), clear_since=None)
    for_s = settings.every_rule[alert.rule].of(alert.agent).for_s
    if alert.state == "pending":
        if (now - alert.since).total_seconds() < for_s:
            return replace(alert, since=min(alert.since, now))  # The clock may have gone back.
        alert = replace(alert, state="firing", since=now, fired_at=now)
    # A channel that was told of the alert must be told of its end, even if it is no longer
    # configured.
    notified = {name: delivery for name, delivery in alert.deliveries.items() if delivery.told}
    matching = {
        name: alert.deliveries.get(name, ChannelDelivery())
        for name, channel in settings.channels.items()
        if channel.takes(alert.rule, alert.agent, alert.severity)
    }
    return replace(alert, deliveries={**notified, **matching})


def _on_clear(alert: Alert, rule: AlertRule, now: datetime) -> Alert:
    """Return a firing alert after an evaluation that did not report it.

    An alert that keeps coming back must stay clear for longer each time, which stops flapping.
    """
    alert = replace(alert, summary=alert.later_summary or alert.summary)
    damped_s = min(rule.keep_firing_s * _DAMPING ** min(alert.relapses, 10), _MAX_DAMPING_S)
    clear_since = min(alert.clear_since or now, now)
    if (now - clear_since).total_seconds() < max(rule.keep_firing_s, damped_s):
        return replace(alert, clear_since=clear_since)
    return replace(alert, state="resolved", since=now, clear_since=clear_since)


def _count_relapses(alerts: Sequence[Alert], signal: Signal, now: datetime) -> int:
    for alert in reversed(alerts):
        if (alert.rule, alert.agent, alert.labels) == (signal.rule, signal.agent, signal.labels):
            return alert.relapses + 1 if now - alert.since < _RELAPSE_WITHIN else 0
    return 0


def _trim_history(alerts: Sequence[Alert]) -> tuple[Alert, ...]:
    resolved = [index for index, alert in enumerate(alerts) if alert.state == "resolved"]
    resolved.sort(key=lambda index: alerts[index].since)
    dropped = set(resolved[:-MAX_UNDELIVERED_RESOLVED])
    for index in resolved[:-MAX_RESOLVED]:
        if all(delivery.told == "resolved" for delivery in alerts[index].deliveries.values()):
            dropped.add(index)
    return tuple(alert for index, alert in enumerate(alerts) if index not in dropped)
