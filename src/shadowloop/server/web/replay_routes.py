"""The routes for the list of replays, one replay's scores, and its trials."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse

from shadowloop.server.analytics.browsing.trials import TrialList, TrialSearch, find_trials
from shadowloop.server.analytics.links import link
from shadowloop.server.report.scores import OUTCOMES
from shadowloop.server.scores.query import list_replays, read_scores
from shadowloop.server.scores.scoreboard import ReplaySummary
from shadowloop.server.web.dependencies import NotFound, WarehouseDep
from shadowloop.server.web.pages import ReplayAnswer, render, replay_answer

router = APIRouter(tags=["replays"])

_MAX_SCOREBOARDS = 4
"""Each scoreboard reads all of its replay's trials, so the list shows only a few."""

_MAX_LISTED = 200


@router.get("/api/v1/replays")
def replays(
    warehouse: WarehouseDep,
    agent: Annotated[str | None, Query(description="Only this agent")] = None,
) -> list[ReplaySummary]:
    """List the replays in the store, the newest first."""
    return list_replays(warehouse, agent)


def _find_replay(warehouse: WarehouseDep, replay_id: str) -> ReplaySummary:
    for summary in list_replays(warehouse):
        if summary.replay_id == replay_id:
            return summary
    raise NotFound(f'there is no replay "{replay_id}" in this store')


ReplayDep = Annotated[ReplaySummary, Depends(_find_replay)]


@router.get("/api/v1/replays/{replay_id}")
def replay(warehouse: WarehouseDep, stored: ReplayDep) -> ReplayAnswer:
    """Get one replay's scores, as `shadowloop scores --json` prints them."""
    return replay_answer(read_scores(warehouse, stored.replay_id))


@router.get("/api/v1/replays/{replay_id}/trials")
def trials(
    warehouse: WarehouseDep, stored: ReplayDep, search: Annotated[TrialSearch, Query()]
) -> TrialList:
    """List a replay's trials that pass every filter, a page at a time."""
    return find_trials(warehouse, stored.replay_id, search)


@router.get("/replays", include_in_schema=False)
def replays_page(warehouse: WarehouseDep, agent: str | None = None) -> HTMLResponse:
    found = list_replays(warehouse, agent)
    newest: dict[str, str] = {}
    for summary in found:
        newest.setdefault(summary.agent, summary.replay_id)
    boards = [
        read_scores(warehouse, replay_id) for replay_id in list(newest.values())[:_MAX_SCOREBOARDS]
    ]
    return render(
        "replays.html", boards=boards, replays=found[:_MAX_LISTED], total=len(found), agent=agent
    )


@router.get("/replays/{replay_id}", include_in_schema=False)
def replay_page(warehouse: WarehouseDep, stored: ReplayDep) -> HTMLResponse:
    return render("replay.html", board=replay(warehouse, stored))


@router.get("/replays/{replay_id}/trials", include_in_schema=False)
def trials_page(
    warehouse: WarehouseDep, stored: ReplayDep, search: Annotated[TrialSearch, Query()]
) -> HTMLResponse:
    filters = search.model_dump(exclude_defaults=True, exclude={"page"})

    def link_with(**changes: object) -> str:
        return link(f"/replays/{stored.replay_id}/trials", **{**filters, **changes})

    return render(
        "trials.html",
        replay=stored,
        found=trials(warehouse, stored, search),
        outcomes=list(OUTCOMES),
        search=search,
        filters=filters,
        link_with=link_with,
    )
