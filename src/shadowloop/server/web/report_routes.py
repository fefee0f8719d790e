"""The routes for the report, loop analytics and drift."""

from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse

from shadowloop.server.analytics.links import link, parse_since
from shadowloop.server.analytics.loops.figures import Loops
from shadowloop.server.analytics.loops.query import live_agents, read_loops
from shadowloop.server.drift import wording
from shadowloop.server.drift.query import read_drift
from shadowloop.server.drift.samples import Drift, DriftPeriod, Shift
from shadowloop.server.report.query import build_report
from shadowloop.server.scores.query import newest_scores
from shadowloop.server.web.dependencies import PageCacheDep, WarehouseDep
from shadowloop.server.web.links import LoopLinks
from shadowloop.server.web.pages import render, render_report

report_router = APIRouter()

# The report is one file, so its styles are inside it.
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: 'self'; form-action 'self'; "
    "frame-ancestors 'none'"
)

loop_router = APIRouter(tags=["loops"])

By = Annotated[str, Query(description="`version`, `model` or `label:NAME`")]
Since = Annotated[str | None, Query(description="`24h`, `7d` or an ISO time")]

drift_router = APIRouter(tags=["drift"])

_LONG_RUN_S = 300
"""A margin for links.

A period goes by when conversations settled, but /runs goes by when runs began.
"""


@report_router.get("/report", include_in_schema=False)
def report_page(
    warehouse: WarehouseDep,
    cached: PageCacheDep,
    agent: str | None = None,
    since: str | None = None,
) -> HTMLResponse:

    def render_page() -> HTMLResponse:
        start = parse_since(since) if since else None
        report = build_report(warehouse, agent, start)
        page = render_report(
            report, newest_scores(warehouse, agent, start), is_served=True, agent=agent
        )
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    return cached(render_page)


@loop_router.get("/api/v1/loops")
def list_loops(
    warehouse: WarehouseDep, agent: str | None = None, by: By = "version", since: Since = None
) -> list[Loops]:
    """Get success by length, recovery, retries and costs for each agent that has live runs."""
    return read_loops(warehouse, agent, parse_since(since) if since else None, by)


@loop_router.get("/loops", include_in_schema=False)
def loops_page(
    warehouse: WarehouseDep,
    cached: PageCacheDep,
    agent: str | None = None,
    by: By = "version",
    since: Since = None,
) -> HTMLResponse:
    """Show one agent's loop figures: the busiest agent's, unless another is named."""

    def render_page() -> HTMLResponse:
        agents = live_agents(warehouse)
        shown = agent or next(iter(agents), None)
        found = list_loops(warehouse, shown, by, since)
        return render(
            "loops.html",
            agents=agents,
            agent=shown,
            by=by,
            since=since,
            loops=asdict(found[0]) if found else None,
            links=LoopLinks(shown or "", by, since),
        )

    return cached(render_page)


@dataclass(frozen=True)
class DriftQuery:
    agent: Annotated[str | None, Query(description="Only this agent")] = None
    baseline: Annotated[
        str | None, Query(description="A version, in place of the configured baseline")
    ] = None
    version: Annotated[
        str | None, Query(description="Compare all of this version, in place of recent traffic")
    ] = None


@drift_router.get(
    "/api/v1/drift", summary="What moved between the baseline and recent conversations"
)
def drift(warehouse: WarehouseDep, question: Annotated[DriftQuery, Depends()]) -> list[Drift]:
    return read_drift(
        warehouse, question.agent, baseline=question.baseline, version=question.version
    )


@drift_router.get("/drift", include_in_schema=False)
def drift_page(
    warehouse: WarehouseDep, cached: PageCacheDep, question: Annotated[DriftQuery, Depends()]
) -> HTMLResponse:
    def runs_link(agent: str, shift: Shift, period: DriftPeriod) -> str:
        settle_s = warehouse.config.agent(agent).drift.settle_after_s
        since = period.since and period.since - timedelta(seconds=settle_s + _LONG_RUN_S)
        until = period.until and period.until + timedelta(seconds=1)
        times = {"since": since, "until": until}
        query = {name: f"{time:%Y-%m-%dT%H:%M:%SZ}" for name, time in times.items() if time}
        query |= _run_filters(shift)
        return link("/runs", agent=agent, source="live", version=period.version, **query)

    def render_page() -> HTMLResponse:
        drifts = sorted(drift(warehouse, question), key=lambda result: not result.drifted)
        return render(
            "drift.html", drifts=drifts, question=question, wording=wording, runs_link=runs_link
        )

    return cached(render_page)


def _run_filters(shift: Shift) -> dict[str, str]:
    """Return the filters of /runs that come nearest to what a shift measured."""
    if shift.metric == "success":
        return {"success": "false"}
    if shift.metric == "labels":
        return {"label": f"{shift.subject}={shift.value}"}
    if shift.metric in ("tools", "errors") and shift.subject is not None:
        return {"tool": shift.subject}
    return {"status": "error"} if (shift.metric, shift.value) == ("errors", "run") else {}
