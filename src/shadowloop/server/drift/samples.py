"""What is measured of conversations, and the shifts that a reading of drift gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import orjson
from numpy.typing import NDArray

from shadowloop.server.config.analysis import Metric
from shadowloop.server.stats.intervals import Numbers

Rows = NDArray[np.intp]


class MetricSeries(NamedTuple):
    """One thing to watch: an amount, or a mark that a conversation has or has not.

    | metric         | subject             | value                                  |
    | tools          | the tool            | called at least "1", "3" or "10" times |
    | errors         | the tool, or None   | "tool", or "run" or "model"            |
    | finish_reasons | the reason          | None                                   |
    | labels         | the key             | the value                              |
    | divergence     | the candidate       | "diverged"                             |
    | latency        | "run" or "model"    | None                                   |
    """

    metric: Metric
    subject: str | None = None
    value: str | None = None

    @property
    def population(self) -> "MetricSeries | None":
        """The mark of the conversations for which this one is known, if not for all."""
        if self.metric == "finish_reasons":
            return MetricSeries(self.metric)
        return MetricSeries(self.metric, self.subject) if self.metric == "divergence" else None

    def matches(self, patterns: Sequence[str]) -> bool:
        name = f"{self.metric}.{self.subject or self.value}"
        return any(each == self.metric or fnmatchcase(name, each) for each in patterns)


AMOUNTS = {
    "steps": MetricSeries("steps"),
    "context": MetricSeries("context"),
    "run_s": MetricSeries("latency", "run"),
    "model_s": MetricSeries("latency", "model"),
    "cost_usd": MetricSeries("cost"),
    "input_length": MetricSeries("input_length"),
}


@dataclass(frozen=True, eq=False)
class Sample:
    """A row for each conversation. Marks are sparse, since a label may have any number of values.

    Those of row i are `marks[starts[i]:starts[i + 1]]`, as places in `series`.
    """

    amounts: Numbers  # a column for each of `AMOUNTS`; NaN is unknown
    series: Sequence[MetricSeries]
    marks: Rows
    starts: Rows

    @classmethod
    def of(cls, amounts: Numbers, series: Sequence[MetricSeries], rows: Rows, marks: Rows) -> Self:
        """Conversation `rows[i]` has the mark `series[marks[i]]`. No pair may come twice."""
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(len(amounts) + 1))
        return cls(amounts, series, marks[order], starts)

    def count(self, rows: Rows) -> tuple[Numbers, Numbers]:
        """For each mark, how many of these rows have it, and for how many it is known."""
        firsts = self.starts[rows]
        lengths = self.starts[rows + 1] - firsts
        skipped = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
        marks = self.marks[skipped + np.arange(len(skipped))]
        hits = np.bincount(marks, minlength=len(self.series)).astype(np.float64)
        return hits, np.append(hits, len(rows))[self.populations]

    @cached_property
    def is_divergence(self) -> NDArray[np.bool_]:
        return np.array([each.metric == "divergence" for each in self.series], np.bool_)

    @cached_property
    def populations(self) -> Rows:
        """The place of each mark's population, or one past the last for all conversations."""
        places: dict[MetricSeries | None, int] = {each: i for i, each in enumerate(self.series)}
        everyone = len(self.series)
        return np.array([places.get(each.population, everyone) for each in self.series], np.intp)


@dataclass(frozen=True)
class DriftPeriod:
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
    baseline: DriftPeriod | None = None
    recent: DriftPeriod | None = None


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
