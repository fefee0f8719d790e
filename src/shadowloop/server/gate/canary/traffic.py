"""The live conversations of a canary and of the version before it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shadowloop.server.stats.betting import Floats
from shadowloop.server.stats.matching import Flags, Indices

_NAMES = ("error", "failed_tool", "trip", "assertion", "handoff")
_MIN_ABSENCE = 10
_CHANCE_OF_ABSENCE = 1e-4
_MAX_SHARED = 0.05


@dataclass(frozen=True)
class CanaryTraffic:
    """The columns of `sql/conversations.sql`. An unknown number is NaN."""

    columns: Mapping[str, NDArray[Any]]

    @classmethod
    def of(cls, table: pa.Table) -> "CanaryTraffic":
        """Return the traffic in the query's result."""
        columns = {name: table[name].to_numpy() for name in table.column_names}
        return cls(
            {
                name: values if name in _NAMES else values.astype(np.float64)
                for name, values in columns.items()
            }
        )

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    @property
    def is_canary(self) -> Flags:
        return self["is_canary"] > 0

    @property
    def is_interleaved(self) -> bool:
        """Whether each request is routed by itself, so that versions share conversations.

        The version with more traffic then has more runs in each, so figures must be per run.
        """
        sides = (self["is_shared"][side] for side in (self.is_canary, ~self.is_canary))
        return any(shared.sum() > _MAX_SHARED * len(shared) for shared in sides)

    def with_canary(self, rows: Indices) -> "CanaryTraffic":
        """Return the traffic with only these rows of the canary."""
        kept = ~self.is_canary
        kept[rows] = True
        return CanaryTraffic({name: values[kept] for name, values in self.columns.items()})

    def commonest(self, name: str, rows: Flags) -> str | None:
        """Return the commonest name in a column, among these rows."""
        counts = Counter(filter(None, self.columns[name][rows]))
        return next((str(value) for value, _ in counts.most_common(1)), None)

    def returns(self) -> list[int]:
        """Return how many conversations the canary had had, each time that it came back.

        It was away if the reference had more in a row than the canary's share so far explains.
        """
        passed = self["references_before"][self.is_canary]
        absence, own = np.diff(passed), np.arange(1, len(passed))
        share = own / (own + passed[:-1] - passed[:1] + 1)
        is_away = (absence >= _MIN_ABSENCE) & ((1 - share) ** absence < _CHANCE_OF_ABSENCE)
        return [int(count) for count in own[is_away]]
