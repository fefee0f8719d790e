"""The views, the report and the gate for Python users, as `sl.open` returns them."""

import pandas as pd
import pyarrow as pa

from shadowloop.server.analytics.links import parse_since
from shadowloop.server.analytics.loops.query import flat_tables, read_loops
from shadowloop.server.analytics.user_sql import select
from shadowloop.server.config.root import Config
from shadowloop.server.drift.query import read_drift
from shadowloop.server.drift.samples import Drift
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import GateResult
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report.query import build_report
from shadowloop.server.storage.store import Store

# Without these, one unknown value would turn a column of counts into floats.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


class Frames:
    """A handle on a store, with methods that return pandas frames.

    It holds nothing open. Each call reads the store as it is then, even while `serve` runs.
    """

    def __init__(self, store: Store, config: Config) -> None:
        self._warehouse = Warehouse(store, config)

    def sql(self, query: str, parameters: object = None) -> pd.DataFrame:
        """Run one SELECT on the views. `parameters` is a list for `?`, or a dict for `$name`."""
        frame: pd.DataFrame = select(self._warehouse, query, parameters).to_pandas(
            types_mapper=_NULLABLE.get
        )
        return frame

    def runs(self) -> pd.DataFrame:
        """Return the view `runs`, the oldest first."""
        return self.sql("FROM runs ORDER BY coalesce(started_at, received_at), run_id")

    def steps(self) -> pd.DataFrame:
        """Return the view `steps`, in order within each run."""
        return self.sql("FROM steps ORDER BY run_id, step")

    def tool_calls(self) -> pd.DataFrame:
        """Return the view `tool_calls`, in order within each run."""
        return self.sql("FROM tool_calls ORDER BY run_id, position")

    def comparisons(self) -> pd.DataFrame:
        """Return the view `comparisons`, by agent and case."""
        return self.sql(
            "FROM comparisons ORDER BY agent, case_id, candidate_run_id, step, reference_run_id"
        )

    def findings(self) -> pd.DataFrame:
        """Return the view `findings`, by run and step."""
        return self.sql("FROM findings ORDER BY run_id, step, rule, detail")

    def shadow_steps(self) -> pd.DataFrame:
        """Return the view `shadow_steps`, by candidate, run and step."""
        return self.sql("FROM shadow_steps ORDER BY candidate, run_id, step, definition")

    def feedback(self) -> pd.DataFrame:
        """Return the view `feedback`, the oldest first."""
        return self.sql("FROM feedback ORDER BY given_at, agent, run_id, conversation_id, case_id")

    def report(self, agent: str | None = None, since: str | None = None) -> dict[str, pd.DataFrame]:
        """Return a frame for each section of the report, and one of its `notes`."""
        report = build_report(self._warehouse, agent, parse_since(since) if since else None)
        frames = {name: pd.DataFrame(list(rows)) for name, rows in report.sections.items()}
        return {**frames, "notes": pd.DataFrame({"note": list(report.notes)})}

    def loops(
        self, agent: str | None = None, since: str | None = None, by: str = "version"
    ) -> dict[str, pd.DataFrame]:
        """Return frames of the loop figures, keyed by name.

        The keys are `slices`, `by_steps`, `by_turns`, `by_window_share`, `by_tool` and `notes`.
        `by` is `version`, `model` or `label:NAME`. Rows whose `kind` is `all` cover a whole agent.
        """
        loops = read_loops(self._warehouse, agent, parse_since(since) if since else None, by)
        return {name: pd.json_normalize(rows, sep="_") for name, rows in flat_tables(loops).items()}

    def drift(
        self, agent: str | None = None, baseline: str | None = None, version: str | None = None
    ) -> list[Drift]:
        """Return what moved in each agent's traffic.

        See each one's `status`, `moved` and `shifts`.
        """
        return read_drift(self._warehouse, agent, baseline=baseline, version=version)

    def gate(self, agent: str, candidate: str, reference: str | None = None) -> GateResult:
        """Return whether to promote, hold or reject a candidate.

        See its `verdict` and `reasons`.
        """
        return read_gate(self._warehouse, agent, candidate, reference)
