"""The loop figures as a page and as JSON."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import HTMLResponse

from shadowloop.analytics.loops.figures import Loops
from shadowloop.analytics.loops.reading import live_agents, read_loops
from shadowloop.analytics.since import parse_since
from shadowloop.web.dependencies import Recent, Tables
from shadowloop.web.loop_links import LoopLinks
from shadowloop.web.page import render

router = APIRouter(tags=["loops"])

By = Annotated[str, Query(description="`version`, `model` or `label:NAME`")]
Since = Annotated[str | None, Query(description="`24h`, `7d` or an ISO time")]


@router.get("/api/v1/loops")
def list_loops(
    derived: Tables, agent: str | None = None, by: By = "version", since: Since = None
) -> list[Loops]:
    """Success by length, recovery, retries and costs of each agent that has live runs."""
    return read_loops(derived, agent, parse_since(since) if since else None, by)


@router.get("/loops", include_in_schema=False)
def loops_page(
    derived: Tables,
    recent: Recent,
    agent: str | None = None,
    by: By = "version",
    since: Since = None,
) -> HTMLResponse:
    """Of one agent: the busiest, unless another is named."""

    def make() -> HTMLResponse:
        agents = live_agents(derived)
        shown = agent or next(iter(agents), None)
        found = list_loops(derived, shown, by, since)
        return render(
            "loops.html",
            agents=agents,
            agent=shown,
            by=by,
            since=since,
            loops=asdict(found[0]) if found else None,
            links=LoopLinks(shown or "", by, since),
        )

    return recent(make)
