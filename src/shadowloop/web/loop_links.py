"""From a loop figure to the runs behind it. Each method takes a row that holds its slice."""

from dataclasses import dataclass

from shadowloop.analytics.links import link, run_link
from shadowloop.analytics.loops.slicing import Slicing
from shadowloop.analytics.queries import Row


@dataclass(frozen=True)
class LoopLinks:
    """A method gives None where no filter of /runs would select those runs."""

    agent: str
    by: str
    since: str | None

    def runs(self, row: Row, **filters: object) -> str | None:
        if row["kind"] == "named":
            label = Slicing(self.by).label
            filters |= {"label": f"{label}={row['name']}"} if label else {self.by: row["name"]}
        elif row["kind"] != "all":
            return None
        return link("/runs", agent=self.agent, source="live", since=self.since, **filters)

    def successes(self, row: Row) -> str | None:
        return self.runs(row, success=True) if row["labelled"] else self.runs(row, status="ok")

    def failures(self, row: Row) -> str | None:
        """No one filter takes both errors and trips, so without labels this is an example."""
        if row["labelled"]:
            return self.runs(row, success=False)
        return next(filter(None, map(self.failed_run, row["by_steps"])), None)

    def of_tool(self, row: Row) -> str | None:
        return self.runs(row, tool=row["tool"])

    def of_length(self, row: Row) -> str | None:
        """/runs counts the steps of a run, and not of a task of several."""
        if row["runs"] > row["tasks"]:
            return self.failed_run(row)
        return self.runs(row, min_steps=row["least"], max_steps=row["most"])

    def failed_run(self, row: Row) -> str | None:
        return run_link(row["failed_run_id"]) if row["failed_run_id"] else None

    def unrecovered_run(self, row: Row) -> str | None:
        run_id = row.get("unrecovered_run_id", row["recovery"]["unrecovered_run_id"])
        return run_link(run_id) if run_id else None
