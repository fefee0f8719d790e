"""The routes for agents, alerts and runs."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, field_validator
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shadowloop.server.alerts.alert import DeliveryStatus, State
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.analytics.browsing.overview import AgentOverview, read_overview
from shadowloop.server.analytics.browsing.runs import RunList, RunSearch, find_runs
from shadowloop.server.analytics.browsing.timeline import MAX_STEPS, Timeline, read_timeline
from shadowloop.server.analytics.links import link, parse_since
from shadowloop.server.web.charts import growth_chart
from shadowloop.server.web.dependencies import Tables
from shadowloop.server.web.pages import render
from shadowloop.server.web.problems import NotFound

alert_router = APIRouter(tags=["alerts"])


class ShownDelivery(BaseModel):
    status: DeliveryStatus
    delivered_at: datetime | None
    failed_attempts: int
    error: str | None


class ShownAlert(BaseModel):
    """`since` is when it entered its state. `deliveries` is by channel."""

    id: str
    rule: str
    agent: str | None
    labels: dict[str, str]
    state: State
    severity: str
    since: datetime
    fired_at: datetime | None
    resolved_at: datetime | None
    summary: str
    value: float | None
    link: str
    deliveries: dict[str, ShownDelivery]

    @field_validator("link")
    @classmethod
    def _on_this_server(cls, link: str) -> str:
        """A rule's SQL may build its link from what an agent sent."""
        return link if re.match(r"/([a-z?]|$)", link) else "/alerts"


@alert_router.get("/api/v1/alerts")
def alerts(warehouse: Tables, agent: str | None = None) -> list[ShownAlert]:
    """Firing, then pending, then resolved, and the newest first in each."""
    chosen = (each for each in read_alerts(warehouse.store) if agent in (None, each.agent))
    return [ShownAlert.model_validate(each.as_json()) for each in chosen]


@alert_router.get("/alerts", include_in_schema=False)
def alerts_page(warehouse: Tables, agent: str | None = None) -> HTMLResponse:
    return render("alerts.html", alerts=alerts(warehouse, agent), agent=agent)


agent_router = APIRouter(tags=["agents"])

_USUAL_PERIOD = "24h"
_ALL_TIME = "all"
_Since = Annotated[
    str | None,
    Query(
        description="7d, an ISO time, or all. Without it: the last 24 hours, or all time for an "
        "agent that had no live run in them."
    ),
]


@dataclass(frozen=True)
class Overview:
    """Agents with an alert firing come first, then those with live runs in the period."""

    firing: list[ShownAlert]
    agents: list[AgentOverview]


@agent_router.get("/api/v1/agents")
def agents(warehouse: Tables, agent: str | None = None, since: _Since = None) -> Overview:
    """Each agent's traffic, success, findings, latency and cost, and the alerts that are firing."""
    now = datetime.now(UTC)
    start = None if since == _ALL_TIME else parse_since(since or _USUAL_PERIOD, now)
    glances = read_overview(warehouse, start, now, agent=agent, widen=since is None)
    firing = [each for each in alerts(warehouse, agent) if each.state == "firing"]
    alarmed = {each.agent for each in firing}
    glances.sort(key=lambda each: (each.agent not in alarmed, not each.since, -each.figures.runs))
    return Overview(firing, glances)


@agent_router.get("/", include_in_schema=False)
def agents_page(
    request: Request, warehouse: Tables, agent: str | None = None, since: _Since = None
) -> HTMLResponse:
    overview = agents(warehouse, agent, since)
    current = (each for each in overview.agents if each.since or since == _ALL_TIME)
    concerns = [(each, rule) for each in current for rule in each.rules if rule.kind != "warning"]
    concerns.sort(key=lambda concern: -concern[1].runs)
    has_candidates = any(each.candidates for each in overview.agents)
    return render(
        "agents.html",
        overview=overview,
        concerns=concerns,
        verdicts=request.app.state.verdicts.latest() if has_candidates else {},
        agent=agent,
        since=since,
        period=since or _USUAL_PERIOD,
    )


run_router = APIRouter(tags=["runs"])


@run_router.get("/api/v1/runs")
def runs(warehouse: Tables, search: Annotated[RunSearch, Query()]) -> RunList:
    """The runs that pass every filter, a page at a time."""
    return find_runs(warehouse, search, datetime.now(UTC))


@run_router.get("/api/v1/runs/{run_id}")
def run(
    warehouse: Tables,
    run_id: str,
    first: Annotated[int, Query(ge=1, le=10**9, description="The first step to give")] = 1,
    count: Annotated[int, Query(ge=1, le=MAX_STEPS, description="How many steps")] = MAX_STEPS,
) -> Timeline:
    """One run, step by step. The fewer steps are asked for, the less their texts are cut."""
    timeline = read_timeline(warehouse, run_id, first, count)
    if timeline is None:
        raise NotFound(f'there is no run "{run_id}" in this store')
    return timeline


@run_router.get("/runs", include_in_schema=False)
def runs_page(warehouse: Tables, search: Annotated[RunSearch, Query()]) -> HTMLResponse:
    asked = search.model_dump(exclude_defaults=True, exclude={"page"})

    def amended(**changes: object) -> str:
        return link("/runs", **{**asked, **changes})

    return render(
        "runs.html", listing=runs(warehouse, search), search=search, asked=asked, amended=amended
    )


@run_router.get("/runs/{run_id}", include_in_schema=False)
def run_page(timeline: Annotated[Timeline, Depends(run)]) -> HTMLResponse:
    flagged = {found.step for found in timeline.findings}
    chart = growth_chart(timeline.context, flagged) if timeline.context else None
    return render("run.html", timeline=timeline, chart=chart)
