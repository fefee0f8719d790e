"""What was measured of each of some conversations."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shadowloop.analytics.drift.evidence import Numbers
from shadowloop.records.drift_settings import Metric

Rows = NDArray[np.intp]


class Series(NamedTuple):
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
    def population(self) -> "Series | None":
        """The mark of the conversations for which this one is known, if not for all."""
        if self.metric == "finish_reasons":
            return Series(self.metric)
        return Series(self.metric, self.subject) if self.metric == "divergence" else None

    def matches(self, patterns: Sequence[str]) -> bool:
        name = f"{self.metric}.{self.subject or self.value}"
        return any(each == self.metric or fnmatchcase(name, each) for each in patterns)


AMOUNTS = {
    "steps": Series("steps"),
    "context": Series("context"),
    "run_s": Series("latency", "run"),
    "model_s": Series("latency", "model"),
    "cost_usd": Series("cost"),
    "input_length": Series("input_length"),
}


@dataclass(frozen=True, eq=False)
class Sample:
    """A row for each conversation. Marks are sparse, since a label may have any number of values.

    Those of row i are `marks[starts[i]:starts[i + 1]]`, as places in `series`.
    """

    amounts: Numbers  # a column for each of `AMOUNTS`; NaN is unknown
    series: Sequence[Series]
    marks: Rows
    starts: Rows

    @classmethod
    def of(cls, amounts: Numbers, series: Sequence[Series], rows: Rows, marks: Rows) -> Self:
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
        places: dict[Series | None, int] = {each: i for i, each in enumerate(self.series)}
        everyone = len(self.series)
        return np.array([places.get(each.population, everyone) for each in self.series], np.intp)
