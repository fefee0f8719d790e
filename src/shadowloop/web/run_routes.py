"""The list of runs, and one run."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse

from shadowloop.analytics.browsing.listing import Listing, Search, find_runs
from shadowloop.analytics.browsing.timeline import MOST_STEPS, Timeline, read_timeline
from shadowloop.analytics.links import link
from shadowloop.web.charts import growth_chart
from shadowloop.web.dependencies import Tables
from shadowloop.web.page import render
from shadowloop.web.problems import NotFound

router = APIRouter(tags=["runs"])


@router.get("/api/v1/runs")
def runs(derived: Tables, search: Annotated[Search, Query()]) -> Listing:
    """The runs that pass every filter, a page at a time."""
    return find_runs(derived, search, datetime.now(UTC))


@router.get("/api/v1/runs/{run_id}")
def run(
    derived: Tables,
    run_id: str,
    first: Annotated[int, Query(ge=1, le=10**9, description="The first step to give")] = 1,
    count: Annotated[int, Query(ge=1, le=MOST_STEPS, description="How many steps")] = MOST_STEPS,
) -> Timeline:
    """One run, step by step. The fewer steps are asked for, the less their texts are cut."""
    timeline = read_timeline(derived, run_id, first, count)
    if timeline is None:
        raise NotFound(f'there is no run "{run_id}" in this store')
    return timeline


@router.get("/runs", include_in_schema=False)
def runs_page(derived: Tables, search: Annotated[Search, Query()]) -> HTMLResponse:
    asked = search.model_dump(exclude_defaults=True, exclude={"page"})

    def amended(**changes: object) -> str:
        return link("/runs", **{**asked, **changes})

    return render(
        "runs.html", listing=runs(derived, search), search=search, asked=asked, amended=amended
    )


@router.get("/runs/{run_id}", include_in_schema=False)
def run_page(timeline: Annotated[Timeline, Depends(run)]) -> HTMLResponse:
    flagged = {found.step for found in timeline.findings}
    chart = growth_chart(timeline.context, flagged) if timeline.context else None
    return render("run.html", timeline=timeline, chart=chart)
