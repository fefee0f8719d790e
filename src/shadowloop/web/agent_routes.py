"""The first page: what is firing, and each agent at a glance."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shadowloop.analytics.browsing.overview import Glance, read_overview
from shadowloop.analytics.since import parse_since
from shadowloop.web.alert_routes import ShownAlert, alerts
from shadowloop.web.dependencies import Tables
from shadowloop.web.page import render

router = APIRouter(tags=["agents"])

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
    agents: list[Glance]


@router.get("/api/v1/agents")
def agents(derived: Tables, agent: str | None = None, since: _Since = None) -> Overview:
    """Each agent's traffic, success, findings, latency and cost, and the alerts that are firing."""
    now = datetime.now(UTC)
    start = None if since == _ALL_TIME else parse_since(since or _USUAL_PERIOD, now)
    glances = read_overview(derived, start, now, agent=agent, widen=since is None)
    firing = [each for each in alerts(derived, agent) if each.state == "firing"]
    alarmed = {each.agent for each in firing}
    glances.sort(key=lambda each: (each.agent not in alarmed, not each.since, -each.figures.runs))
    return Overview(firing, glances)


@router.get("/", include_in_schema=False)
def agents_page(
    request: Request, derived: Tables, agent: str | None = None, since: _Since = None
) -> HTMLResponse:
    overview = agents(derived, agent, since)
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
