"""Links from a figure to the runs or trials behind it."""

from collections.abc import Callable
from dataclasses import dataclass

from shadowloop.server.analytics.cells import DisplayTable
from shadowloop.server.analytics.links import link, run_link
from shadowloop.server.analytics.loops.slices import Slicing
from shadowloop.server.analytics.queries import Row
from shadowloop.server.gate.rollout.pairs import Show
from shadowloop.server.report.scores import Filters, of_score
from shadowloop.server.scores.scoreboard import CandidateScores

PAIR_FILTER_TITLES: dict[Show, str] = {
    "diverged": "diverged",
    "evidence": "all evidence",
    "missed": "missed writes",
    "extra": "extra writes",
    "reads": "reads",
    "stopping": "stopped early or late",
    "texts": "replies and prose",
    "more_handoffs": "handed off alone",
    "fewer_handoffs": "did not hand off",
    "failed": "no answer",
    "tripped": "tripped",
    "broke_assertion": "broke an assertion",
    "forgiven": "forgiven",
    "reviewed": "reviewed",
}
"""The title of each tab of pairs on the rollout page."""

PAIR_FILTER_BY_LIMIT: dict[str, Show] = {
    "lost_success": "diverged",
    "missed_writes": "missed",
    "extra_writes": "extra",
    "missed_reads": "reads",
    "extra_reads": "reads",
    "stopped_early": "stopping",
    "kept_going": "stopping",
    "differing_replies": "texts",
    "differing_prose": "texts",
    "added_refusals": "texts",
    "added_cut_replies": "texts",
    "more_handoffs": "more_handoffs",
    "fewer_handoffs": "fewer_handoffs",
    "added_failures": "failed",
    "added_trips": "tripped",
    "added_assertion_failures": "broke_assertion",
    "added_judged_failures": "broke_assertion",
}
"""The pairs that count against each limit. The other limits are about whole runs."""


@dataclass(frozen=True)
class LoopLinks:
    """Links from the loop figures to their runs.

    A method returns None where no filter of /runs would select those runs.
    """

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
        """Link to the failed runs.

        No one filter takes both errors and trips, so without labels it links to an example.
        """
        if row["labelled"]:
            return self.runs(row, success=False)
        return next(filter(None, map(self.failed_run, row["by_steps"])), None)

    def of_tool(self, row: Row) -> str | None:
        return self.runs(row, tool=row["tool"])

    def of_length(self, row: Row) -> str | None:
        """Link to the runs of one length.

        /runs cannot count the steps of a task that has several runs, so that links to an example.
        """
        if row["runs"] > row["tasks"]:
            return self.failed_run(row)
        return self.runs(row, min_steps=row["least"], max_steps=row["most"])

    def failed_run(self, row: Row) -> str | None:
        return run_link(row["failed_run_id"]) if row["failed_run_id"] else None

    def unrecovered_run(self, row: Row) -> str | None:
        run_id = row.get("unrecovered_run_id", row["recovery"]["unrecovered_run_id"])
        return run_link(run_id) if run_id else None


@dataclass(frozen=True)
class TrialLinks:
    """Links from a replay's scores to their trials. In a saved file, every link is None."""

    replay_id: str
    is_served: bool

    def trials(self, filters: Filters | None) -> str | None:
        if filters is None or not self.is_served:
            return None
        return link(f"/replays/{self.replay_id}/trials", **filters)

    def score(self, scored: CandidateScores, name: str) -> str | None:
        return self.trials(of_score(scored, name))

    def table(self, table: DisplayTable) -> dict[str, Callable[[Row], str | None]]:
        """Return a function for each column that gives a row's link, as figures.html takes them.

        A failing case leads straight to a run that failed.
        """

        def of_column(title: str) -> Callable[[Row], str | None]:
            def address(row: Row) -> str | None:
                if title == "case" and row.get("run_ids") and self.is_served:
                    return run_link(row["run_ids"][0])
                return self.trials(row.get("filters", {}).get(title))

            return address

        return {column.title: of_column(column.title) for column in table.columns}
