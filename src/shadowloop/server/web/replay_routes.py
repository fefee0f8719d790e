"""The replays, one replay's scores, and its trials."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse

from shadowloop.server.analytics.browsing.trials import TrialList, TrialSearch, find_trials
from shadowloop.server.analytics.links import link
from shadowloop.server.report.scores import OUTCOMES
from shadowloop.server.scores.query import list_replays, read_scores
from shadowloop.server.scores.scoreboard import ReplaySummary
from shadowloop.server.web.dependencies import Tables
from shadowloop.server.web.pages import render
from shadowloop.server.web.problems import NotFound
from shadowloop.server.web.replay_answer import ReplayAnswer, answer

router = APIRouter(tags=["replays"])

_MAX_ANSWERS = 4  # each reads all of its replay's trials
_MAX_LISTED = 200


@router.get("/api/v1/replays")
def replays(
    warehouse: Tables, agent: Annotated[str | None, Query(description="Only this agent")] = None
) -> list[ReplaySummary]:
    """The replays in the store, the newest first."""
    return list_replays(warehouse, agent)


def _stored(warehouse: Tables, replay_id: str) -> ReplaySummary:
    for each in list_replays(warehouse):
        if each.replay_id == replay_id:
            return each
    raise NotFound(f'there is no replay "{replay_id}" in this store')


Stored = Annotated[ReplaySummary, Depends(_stored)]


@router.get("/api/v1/replays/{replay_id}")
def replay(warehouse: Tables, stored: Stored) -> ReplayAnswer:
    """One replay's scores, as `shadowloop scores --json` prints them."""
    return answer(read_scores(warehouse, stored.replay_id))


@router.get("/api/v1/replays/{replay_id}/trials")
def trials(warehouse: Tables, stored: Stored, search: Annotated[TrialSearch, Query()]) -> TrialList:
    """A replay's trials that pass every filter, a page at a time."""
    return find_trials(warehouse, stored.replay_id, search)


@router.get("/replays", include_in_schema=False)
def replays_page(warehouse: Tables, agent: str | None = None) -> HTMLResponse:
    found = list_replays(warehouse, agent)
    newest: dict[str, str] = {}
    for each in found:
        newest.setdefault(each.agent, each.replay_id)
    boards = [read_scores(warehouse, each) for each in list(newest.values())[:_MAX_ANSWERS]]
    return render(
        "replays.html", boards=boards, replays=found[:_MAX_LISTED], total=len(found), agent=agent
    )


@router.get("/replays/{replay_id}", include_in_schema=False)
def replay_page(warehouse: Tables, stored: Stored) -> HTMLResponse:
    return render("replay.html", board=replay(warehouse, stored))


@router.get("/replays/{replay_id}/trials", include_in_schema=False)
def trials_page(
    warehouse: Tables, stored: Stored, search: Annotated[TrialSearch, Query()]
) -> HTMLResponse:
    asked = search.model_dump(exclude_defaults=True, exclude={"page"})

    def amended(**changes: object) -> str:
        return link(f"/replays/{stored.replay_id}/trials", **{**asked, **changes})

    return render(
        "trials.html",
        replay=stored,
        found=trials(warehouse, stored, search),
        outcomes=list(OUTCOMES),
        search=search,
        asked=asked,
        amended=amended,
    )
