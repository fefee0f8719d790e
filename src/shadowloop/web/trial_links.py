"""From a replay's figures to the trials behind them."""

from collections.abc import Callable
from dataclasses import dataclass

from shadowloop.analytics.display import trial_filters
from shadowloop.analytics.display.cells import Table
from shadowloop.analytics.links import link, run_link
from shadowloop.analytics.queries import Row
from shadowloop.analytics.scores.scoreboard import CandidateScores


@dataclass(frozen=True)
class TrialLinks:
    """A file has no pages to lead to, so there every address is None."""

    replay_id: str
    is_served: bool

    def trials(self, filters: trial_filters.Filters | None) -> str | None:
        if filters is None or not self.is_served:
            return None
        return link(f"/replays/{self.replay_id}/trials", **filters)

    def score(self, scored: CandidateScores, name: str) -> str | None:
        return self.trials(trial_filters.of_score(scored, name))

    def table(self, table: Table) -> dict[str, Callable[[Row], str | None]]:
        """As figures.html takes them. A failing case leads straight to a run that failed."""

        def of_column(title: str) -> Callable[[Row], str | None]:
            def address(row: Row) -> str | None:
                if title == "case" and row.get("run_ids") and self.is_served:
                    return run_link(row["run_ids"][0])
                return self.trials(row.get("filters", {}).get(title))

            return address

        return {column.title: of_column(column.title) for column in table.columns}
