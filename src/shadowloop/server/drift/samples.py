"""The measurements of conversations that drift tests, and the types of its result."""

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
from shadowloop.server.stats.labels import are_complaints
from shadowloop.server.stats.likelihood import Floats

RowIndices = NDArray[np.intp]


class MetricSeries(NamedTuple):
    """One thing to watch: an amount, or an indicator that a conversation has or lacks.

    | metric         | subject             | value                                  |
    | success        | None                | "true", or "false" for a complaint     |
    | replies        | "refusal", "empty"  | None                                   |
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
        """The indicator of the conversations for which this one is known, or None for all."""
        if self.metric in ("finish_reasons", "success", "replies") and self != COMPLAINT:
            return MetricSeries(self.metric)
        return MetricSeries(self.metric, self.subject) if self.metric == "divergence" else None

    def matches(self, patterns: Sequence[str]) -> bool:
        """Return whether any of the `ignore` setting's patterns names this series."""
        name = f"{self.metric}.{self.subject or self.value}"
        return any(pattern == self.metric or fnmatchcase(name, pattern) for pattern in patterns)


SUCCESS = MetricSeries("success", None, "true")
COMPLAINT = MetricSeries("success", None, "false")
"""A failure among all conversations. It stands in for `SUCCESS` where only failures get a label."""

AMOUNTS = {
    "steps": MetricSeries("steps"),
    "context": MetricSeries("context"),
    "run_s": MetricSeries("latency", "run"),
    "model_s": MetricSeries("latency", "model"),
    "cost_usd": MetricSeries("cost"),
    "input_length": MetricSeries("input_length"),
    "reply_length": MetricSeries("reply_length"),
}


@dataclass(frozen=True, eq=False)
class Sample:
    """The amounts and indicators of some conversations, with a row for each conversation.

    Indicators are stored sparsely, since a label may have any number of values. Those of row i are
    `indicators[starts[i]:starts[i + 1]]`, as positions in `series`.
    """

    amounts: Floats
    """A column for each of `AMOUNTS`. NaN is unknown."""
    series: Sequence[MetricSeries]
    indicators: RowIndices
    starts: RowIndices
    acting_tools: frozenset[str] = frozenset()
    """The tools that write or hand off."""

    @classmethod
    def of(
        cls,
        amounts: Floats,
        series: Sequence[MetricSeries],
        rows: RowIndices,
        indicators: RowIndices,
    ) -> Self:
        """Build a sample in which conversation `rows[i]` has `series[indicators[i]]`.

        No pair may occur twice.
        """
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(len(amounts) + 1))
        return cls(amounts, series, indicators[order], starts)

    def count(self, rows: RowIndices) -> tuple[Floats, Floats]:
        """Return how many of these rows have each indicator, and for how many it is known."""
        firsts = self.starts[rows]
        lengths = self.starts[rows + 1] - firsts
        skipped = np.repeat(firsts - (np.cumsum(lengths) - lengths), lengths)
        indicators = self.indicators[skipped + np.arange(len(skipped))]
        hits = np.bincount(indicators, minlength=len(self.series)).astype(np.float64)
        return hits, np.append(hits, len(rows))[self.populations]

    def has(self, index: int) -> Floats:
        """Return 1 for each row with this indicator, 0 for the others, and NaN where unknown."""
        rows = np.repeat(np.arange(len(self.amounts)), np.diff(self.starts))
        is_known_for_all = self.populations[index] == len(self.series)
        values = np.full(len(self.amounts), 0 if is_known_for_all else np.nan, np.float64)
        values[rows[self.indicators == self.populations[index]]] = 0
        values[rows[self.indicators == index]] = 1
        return values

    @cached_property
    def is_watched(self) -> NDArray[np.bool_]:
        """False for whichever of `SUCCESS` and `COMPLAINT` does not suit the labels."""
        counts = dict(zip(self.series, self.count(np.arange(len(self.amounts)))[0], strict=True))
        failed, labelled = (counts.get(one, 0) for one in (COMPLAINT, MetricSeries("success")))
        unsuited = SUCCESS if are_complaints(failed, labelled, len(self.amounts)) else COMPLAINT
        return np.array([series != unsuited for series in self.series], np.bool_)

    @cached_property
    def is_divergence(self) -> NDArray[np.bool_]:
        return np.array([series.metric == "divergence" for series in self.series], np.bool_)

    @cached_property
    def populations(self) -> RowIndices:
        """The position of each indicator's population, or one past the last for all rows."""
        positions: dict[MetricSeries | None, int] = {
            series: i for i, series in enumerate(self.series)
        }
        all_conversations = len(self.series)
        return np.array(
            [positions.get(series.population, all_conversations) for series in self.series], np.intp
        )


@dataclass(frozen=True)
class DriftPeriod:
    """The conversations on one side of a comparison."""

    description: str
    conversations: int
    since: datetime | None = None
    """Like `until`, this is None if the conversations have no times."""
    until: datetime | None = None
    version: str | None = None


@dataclass(frozen=True)
class Shift:
    """How one metric differs between the baseline and the recent conversations."""

    metric: Metric
    subject: str | None
    """The tool, finish reason, label or candidate. For latency, "run" or "model"."""
    value: str | None
    """A label's value. For errors, whether a "run", "model" or "tool" had them."""
    title: str
    """What `before` and `after` measure, in words."""
    unit: Literal["share", "count", "seconds", "usd"]
    before: float
    after: float
    baseline_conversations: int
    """The conversations that were tested, which are those for which the metric is known."""
    recent_conversations: int
    direction: Literal["rose", "fell"] | None
    """None if the change is within the minimum effect."""
    strength: float
    """The evidence, as a share of what it takes to count as drift."""
    drifted: bool
    sentence: str
    baseline: DriftPeriod | None = None
    recent: DriftPeriod | None = None
    is_harm: bool = False
    """Whether users are likely to be hurt: by less success, more errors or bad replies, or a change
    in what is written or handed off.
    """


@dataclass(frozen=True)
class Drift:
    """The result for one agent."""

    agent: str
    baseline: str
    reason: str | None = None
    """Why the agent could not be judged, if it could not."""
    shifts: tuple[Shift, ...] = ()
    """Those that drifted come first, by their harm, and then the strongest."""
    unmeasured: tuple[Metric, ...] = ()
    """The metrics that are known for too few conversations on one side."""
    is_stale: bool = False
    """Whether no run ended within the window, so that the result is about the past."""
    versions: tuple[str, ...] = ()
    """The versions that have live runs, the latest first."""
    recent_versions: tuple[str, ...] = ()
    """Those that still ran in the later half of the first shift's recent period."""
    drifted: bool = False
    status: Literal["drifted", "steady", "not judged"] = "steady"

    def __post_init__(self) -> None:
        """Derive `drifted` and `status`, which are fields so that the JSON has them."""
        status = "not judged" if self.reason else "drifted" if self.moved else "steady"
        object.__setattr__(self, "drifted", bool(self.moved))
        object.__setattr__(self, "status", status)

    @property
    def moved(self) -> tuple[Shift, ...]:
        """The shifts that count as drift."""
        return tuple(shift for shift in self.shifts if shift.drifted)

    def headlines(self, at_least: int) -> tuple[Shift, ...]:
        """Return the first shifts for a summary, and more if it takes that to name every harm."""
        return self.moved[: max(sum(shift.is_harm for shift in self.moved), at_least)]

    def as_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = orjson.loads(orjson.dumps(self, option=orjson.OPT_UTC_Z))
        return plain
