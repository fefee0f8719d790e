"""The routes for agents and runs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shadowloop.server.analytics.browsing.overview import AgentOverview, RunFigures, read_overview
from shadowloop.server.analytics.browsing.runs import RunList, RunSearch, find_runs
from shadowloop.server.analytics.browsing.timeline import MAX_STEPS, Timeline, read_timeline
from shadowloop.server.analytics.links import link, parse_since
from shadowloop.server.web.alert_routes import ShownAlert, alerts
from shadowloop.server.web.charts import growth_chart
from shadowloop.server.web.dependencies import NotFound, WarehouseDep
from shadowloop.server.web.pages import render

agent_router = APIRouter(tags=["agents"])

_DEFAULT_PERIOD = "24h"
_ALL_TIME = "all"
_Since = Annotated[
    str | None,
    Query(
        description="7d, an ISO time, or all. Without it: the last 24 hours, or all time for an "
        "agent that had no live run in them."
    ),
]

run_router = APIRouter(tags=["runs"])


@dataclass(frozen=True)
class Overview:
    """The firing alerts and the agents.

    Agents with an alert come first, then those with live runs in the period.
    """

    firing: list[ShownAlert]
    agents: list[AgentOverview]


@agent_router.get("/api/v1/agents")
def agents(warehouse: WarehouseDep, agent: str | None = None, since: _Since = None) -> Overview:
    """Get each agent's traffic, success, findings, latency and cost, and the firing alerts."""
    now = datetime.now(UTC)
    start = None if since == _ALL_TIME else parse_since(since or _DEFAULT_PERIOD, now)
    overviews = read_overview(warehouse, start, now, agent=agent, widen=since is None)
    firing = [alert for alert in alerts(warehouse, agent) if alert.state == "firing"]
    alerting = {alert.agent for alert in firing}
    overviews.sort(key=lambda row: (row.agent not in alerting, not row.since, -row.figures.runs))
    return Overview(firing, overviews)


@agent_router.get("/", include_in_schema=False)
def agents_page(
    request: Request, warehouse: WarehouseDep, agent: str | None = None, since: _Since = None
) -> HTMLResponse:
    overview = agents(warehouse, agent, since)
    current = (row for row in overview.agents if row.since or since == _ALL_TIME)
    concerns = [(row, rule) for row in current for rule in row.rules if rule.kind != "warning"]
    concerns.sort(key=lambda concern: -concern[1].runs)
    failing = [
        row
        for row in overview.agents
        if (row.since or since == _ALL_TIME) and _is_failing(row.figures)
    ]
    has_candidates = any(row.candidates for row in overview.agents)
    return render(
        "agents.html",
        overview=overview,
        concerns=concerns,
        failing=failing,
        verdicts=request.app.state.verdicts.latest() if has_candidates else {},
        agent=agent,
        since=since,
        period=since or _DEFAULT_PERIOD,
    )


def _is_failing(figures: RunFigures) -> bool:
    """Return whether so many runs go wrong that the page must not look well, alert or not."""
    among = figures.runs if figures.has_only_complaints else figures.labelled_runs
    return 2 * figures.failed_runs > among or 10 * figures.errors > figures.runs


@run_router.get("/api/v1/runs")
def runs(warehouse: WarehouseDep, search: Annotated[RunSearch, Query()]) -> RunList:
    """List the runs that pass every filter, a page at a time."""
    return find_runs(warehouse, search, datetime.now(UTC))


@run_router.get("/api/v1/runs/{run_id}")
def run(
    warehouse: WarehouseDep,
    run_id: str,
    first: Annotated[int, Query(ge=1, le=10**9, description="The first step to give")] = 1,
    count: Annotated[int, Query(ge=1, le=MAX_STEPS, description="How many steps")] = MAX_STEPS,
) -> Timeline:
    """Get one run, step by step. The fewer steps are asked for, the less their texts are cut."""
    timeline = read_timeline(warehouse, run_id, first, count)
    if timeline is None:
        raise NotFound(f'there is no run "{run_id}" in this store')
    return timeline


@run_router.get("/runs", include_in_schema=False)
def runs_page(warehouse: WarehouseDep, search: Annotated[RunSearch, Query()]) -> HTMLResponse:
    filters = search.model_dump(exclude_defaults=True, exclude={"page"})

    def link_with(**changes: object) -> str:
        return link("/runs", **{**filters, **changes})

    return render(
        "runs.html",
        listing=runs(warehouse, search),
        search=search,
        filters=filters,
        link_with=link_with,
    )


@run_router.get("/runs/{run_id}", include_in_schema=False)
def run_page(timeline: Annotated[Timeline, Depends(run)]) -> HTMLResponse:
    flagged = {finding.step for finding in timeline.findings}
    chart = growth_chart(timeline.context, flagged) if timeline.context else None
    return render("run.html", timeline=timeline, chart=chart)
