"""What a reading of drift gives."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import orjson

from shadowloop.records.drift_settings import Metric


@dataclass(frozen=True)
class Period:
    """The conversations on one side of a comparison."""

    description: str
    conversations: int
    since: datetime | None = None  # None where they have no times
    until: datetime | None = None
    version: str | None = None


@dataclass(frozen=True)
class Shift:
    """How one thing differs between the baseline and the recent conversations."""

    metric: Metric
    subject: str | None  # the tool, finish reason, label or candidate; "run" or "model" latency
    value: str | None  # a label's value; whether a "run", "model" or "tool" had the errors
    title: str  # what `before` and `after` are figures of
    unit: Literal["share", "count", "seconds", "usd"]
    before: float
    after: float
    baseline_conversations: int  # those tested, for which it is known
    recent_conversations: int
    direction: Literal["rose", "fell"] | None  # None within the minimum effect
    strength: float  # the evidence, as a share of what it takes to be drift
    drifted: bool
    sentence: str
    baseline: Period | None = None
    recent: Period | None = None


@dataclass(frozen=True)
class Drift:
    """One agent's reading. `shifts` has those that drifted first, and then the strongest."""

    agent: str
    baseline: str
    reason: str | None = None  # why it could not be judged
    shifts: tuple[Shift, ...] = ()
    unmeasured: tuple[Metric, ...] = ()  # known for too few conversations on one side
    is_stale: bool = False  # no run ended within the window, so this is about the past
    versions: tuple[str, ...] = ()  # with live runs, the latest first
    drifted: bool = False
    status: Literal["drifted", "steady", "not judged"] = "steady"

    def __post_init__(self) -> None:
        """The last two follow from the rest, and are fields so that the JSON has them."""
        status = "not judged" if self.reason else "drifted" if self.moved else "steady"
        object.__setattr__(self, "drifted", bool(self.moved))
        object.__setattr__(self, "status", status)

    @property
    def moved(self) -> tuple[Shift, ...]:
        return tuple(shift for shift in self.shifts if shift.drifted)

    def as_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = orjson.loads(orjson.dumps(self, option=orjson.OPT_UTC_Z))
        return plain
