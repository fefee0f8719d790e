"""An alert, what a rule saw to raise it, and how far each channel has been told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from shadowloop.records.alert_settings import Rules
from shadowloop.records.ids import derive_id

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
        return source not in Rules.model_fields


@dataclass(frozen=True, kw_only=True)
class Delivery:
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
    deliveries: Mapping[str, Delivery] = field(default_factory=dict)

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
