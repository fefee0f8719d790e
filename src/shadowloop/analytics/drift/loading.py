"""Measure conversations, with the queries in `sql/`."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shadowloop.analytics.drift.looks import MOST
from shadowloop.analytics.drift.samples import AMOUNTS, Rows, Sample, Series
from shadowloop.analytics.queries import Connection, Queries, with_tables
from shadowloop.assembly.derived import Derived

_SQL = Queries("shadowloop.analytics.drift")
TABLES = ("runs", "steps", "tool_calls", "comparisons", "shadow_steps")


def load_sample(connection: Connection, units: NDArray[np.uint64]) -> Sample:
    """A row for each of these units of the table `members`, in the order given."""
    connection.register("wanted", pa.table({"unit": units, "place": np.arange(len(units))}))
    _SQL.execute(connection, "chosen")
    amounts, marks = _SQL.table(connection, "amounts"), _SQL.table(connection, "marks")
    places = marks["places"].combine_chunks()
    return Sample.of(
        amounts=np.column_stack([amounts[name].to_numpy() for name in AMOUNTS]),
        series=[Series(**row) for row in marks.drop_columns("places").to_pylist()],
        rows=pc.list_flatten(places).to_numpy(),
        marks=pc.list_parent_indices(places).to_numpy(),
    )


def sample_of_runs(
    derived: Derived, some: Collection[str], others: Collection[str]
) -> tuple[Sample, Rows, Rows]:
    """The conversations of two sets of run ids, and the rows of each. Large sets are thinned."""
    sides = np.repeat([0, 1], [len(some), len(others)])
    given = pa.table({"run_id": pa.array([*some, *others], pa.string()), "side": sides})

    def read(connection: Connection) -> tuple[Sample, Rows, Rows]:
        connection.register("given", given)
        found = _SQL.table(connection, "given")
        units, side = found["unit"].to_numpy(), found["side"].to_numpy()
        first, second = units[side == 0][:MOST], units[side == 1][:MOST]
        sample = load_sample(connection, np.concatenate([first, second]))
        return sample, np.arange(len(first)), len(first) + np.arange(len(second))

    return with_tables(derived, TABLES, read)
