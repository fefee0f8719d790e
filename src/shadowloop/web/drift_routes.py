"""What moved in each agent's traffic, as a page and as JSON."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse

from shadowloop.analytics.drift import wording
from shadowloop.analytics.drift.reading import read_drift
from shadowloop.analytics.drift.shifts import Drift, Period, Shift
from shadowloop.analytics.links import link
from shadowloop.web.dependencies import Recent, Tables
from shadowloop.web.page import render

router = APIRouter(tags=["drift"])

_LONG_RUN_S = 300  # a period is of when conversations settled, and /runs asks when runs began


@dataclass(frozen=True)
class Question:
    agent: Annotated[str | None, Query(description="Only this agent")] = None
    baseline: Annotated[
        str | None, Query(description="A version, in place of the configured baseline")
    ] = None
    version: Annotated[
        str | None, Query(description="Compare all of this version, in place of recent traffic")
    ] = None


@router.get("/api/v1/drift", summary="What moved between the baseline and recent conversations")
def drift(derived: Tables, asked: Annotated[Question, Depends()]) -> list[Drift]:
    return read_drift(derived, asked.agent, baseline=asked.baseline, version=asked.version)


@router.get("/drift", include_in_schema=False)
def drift_page(
    derived: Tables, recent: Recent, asked: Annotated[Question, Depends()]
) -> HTMLResponse:
    def runs_link(agent: str, shift: Shift, period: Period) -> str:
        settle_s = derived.config.agent(agent).drift.settle_after_s
        since = period.since and period.since - timedelta(seconds=settle_s + _LONG_RUN_S)
        until = period.until and period.until + timedelta(seconds=1)
        times = {"since": since, "until": until}
        query = {name: f"{time:%Y-%m-%dT%H:%M:%SZ}" for name, time in times.items() if time}
        query |= _filters(shift)
        return link("/runs", agent=agent, source="live", version=period.version, **query)

    def make() -> HTMLResponse:
        drifts = sorted(drift(derived, asked), key=lambda each: not each.drifted)
        return render(
            "drift.html", drifts=drifts, asked=asked, wording=wording, runs_link=runs_link
        )

    return recent(make)


def _filters(shift: Shift) -> dict[str, str]:
    """Those of /runs that come nearest to what was measured."""
    if shift.metric == "labels":
        return {"label": f"{shift.subject}={shift.value}"}
    if shift.metric in ("tools", "errors") and shift.subject is not None:
        return {"tool": shift.subject}
    return {"status": "error"} if (shift.metric, shift.value) == ("errors", "run") else {}
