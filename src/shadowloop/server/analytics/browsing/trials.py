"""The search for the trials of a replay."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from shadowloop.records.faults import FaultOutcome
from shadowloop.server.analytics.queries import Connection, Queries, Row, with_tables
from shadowloop.server.facts.replays import ConditionKind
from shadowloop.server.facts.suites import Split
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.analytics.browsing")
Result = Literal["passed", "failed", "unfinished"]

_TABLES = ("replay_members", "replay_trials", "replay_turns")
_MAX_NUMBER = 10**9


class TrialSearch(BaseModel):
    """The filters and page of a search. A trial must pass every filter that is given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    candidate: str | None = None
    condition: str | None = None
    kind: list[ConditionKind] = Field(
        [], description="Any of these; may be repeated", max_length=20
    )
    level: float | None = Field(None, ge=0, le=_MAX_NUMBER, description="Such as the fault rate")
    split: Split | None = None
    case: str | None = None
    result: Result | None = None
    criterion: str | None = Field(None, description="It failed this criterion")
    faulted: bool | None = Field(None, description="It met a fault")
    outcome: FaultOutcome | None = Field(None, description="The worst of its turns")
    min_turn: int | None = Field(None, ge=0, le=_MAX_NUMBER, description="A turn is this deep")
    max_turn: int | None = Field(None, ge=0, le=_MAX_NUMBER, description="And no deeper than this")
    page: int = Field(1, ge=1, le=_MAX_NUMBER)
    limit: int = Field(50, ge=1, le=500, description="Trials on a page")


@dataclass(frozen=True)
class UnmetCriterion:
    """A criterion that a trial failed. `turn` is the one to blame, where there is one."""

    criterion: str
    detail: str
    turn: int | None


@dataclass(frozen=True)
class ListedTrial:
    """A trial in a list. `trial` counts from 0.

    A trial that never began has no `case_id` and no stored run.
    """

    run_id: str
    candidate: str
    condition: str
    kind: ConditionKind | None
    level: float | None
    split: Split | None
    case_id: str | None
    trial: int | None
    result: Result
    completed: bool | None
    outcome: FaultOutcome | None
    faults: int | None
    turns: int | None
    duration_s: float | None
    cost_usd: float | None
    failures: list[UnmetCriterion]


@dataclass(frozen=True)
class TrialList:
    """One page of trials, those that failed first. The lists of names cover the whole replay."""

    total: int
    next_page: int | None
    trials: list[ListedTrial]
    candidates: list[str]
    conditions: list[str]
    criteria: list[str]


def find_trials(warehouse: Warehouse, replay_id: str, search: TrialSearch) -> TrialList:
    """Return one page of a replay's trials that match."""

    def query(connection: Connection) -> TrialList:
        _SQL.execute(connection, "planned_trials", replay_id=replay_id)
        _SQL.execute(connection, "matching_trials", **search.model_dump(exclude={"page", "limit"}))
        [choices] = _SQL.rows(connection, "trial_choices")
        offset = (search.page - 1) * search.limit
        found = _SQL.rows(connection, "trials", limit=search.limit, offset=offset)
        has_more = offset + search.limit < choices["total"]
        return TrialList(
            next_page=search.page + 1 if has_more else None,
            trials=[_trial(row) for row in found],
            **choices,
        )

    return with_tables(warehouse, _TABLES, query)


def _trial(row: Row) -> ListedTrial:
    return ListedTrial(
        **{**row, "failures": [UnmetCriterion(**failure) for failure in row["failures"]]}
    )
