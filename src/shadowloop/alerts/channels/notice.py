"""What every kind of channel is given, and how it fails."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from shadowloop.alerts.alert import Alert


@dataclass(frozen=True)
class Notice:
    """One message: alerts of one rule, agent and state."""

    alerts: Sequence[Alert]
    base_url: str
    sent_at: datetime

    def url_of(self, alert: Alert) -> str:
        return self.base_url + alert.link


@dataclass(frozen=True)
class Destination:
    url: str = field(repr=False)
    token: str | None = field(repr=False)
    timeout_s: float


class Undelivered(Exception):
    """Its text is stored and shown, so it quotes neither the address nor the reply."""

    def __init__(self, reason: str, retry_after_s: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


Send = Callable[[Notice], None]
