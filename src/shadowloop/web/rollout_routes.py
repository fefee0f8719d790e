"""A rollout: the gate's verdict, and the evidence behind each of its numbers."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.analytics.gate import wording
from shadowloop.analytics.gate.reading import read_gate
from shadowloop.analytics.gate.results import GateTarget, Verdict
from shadowloop.analytics.links import link
from shadowloop.analytics.rollout.candidates import candidates
from shadowloop.analytics.rollout.pairs import Selection, Show, Side
from shadowloop.analytics.rollout.reading import Rollout, read_rollout
from shadowloop.web import rollout_figures
from shadowloop.web.dependencies import Recent, Tables
from shadowloop.web.page import render

router = APIRouter(tags=["rollouts"])

Count = Annotated[int, Query(ge=1, le=10**12)]
OptionalCount = Annotated[int | None, Query(ge=1, le=10**12)]
_MOST_VERDICTS = 32


@dataclass(frozen=True, kw_only=True)
class Listed:
    """Only the first candidates of a long list are given a verdict."""

    agent: str
    candidate: str
    verdict: Verdict | None = None
    reason: str | None = None


async def _selection(
    side: Side = "candidate",
    show: Show = "diverged",
    pattern: str | None = None,
    first: OptionalCount = None,
    last: OptionalCount = None,
) -> Selection:
    return Selection(side=side, show=show, pattern=pattern, first=first, last=last)


Selected = Annotated[Selection, Depends(_selection)]


@router.get("/api/v1/rollouts")
def rollouts(derived: Tables, agent: str | None = None) -> Sequence[Listed]:
    """Every candidate, with the gate's verdict."""
    listed = []
    for place, subject in enumerate(candidates(derived, agent)):
        names = subject.agent, subject.candidate
        ruling = read_gate(derived, *names) if place < _MOST_VERDICTS else None
        listed.append(
            Listed(
                agent=subject.agent,
                candidate=subject.candidate,
                verdict=ruling.verdict if ruling else None,
                reason=ruling.summary if ruling else None,
            )
        )
    return listed


@router.get("/api/v1/rollout")
def rollout(
    derived: Tables,
    agent: str,
    candidate: str,
    selection: Selected,
    reference: str | None = None,
    page: Count = 1,
) -> Rollout:
    """The ruling, divergence over time, patterns, and a page of the selected pairs."""
    subject = GateTarget(agent=agent, candidate=candidate, reference=reference)
    return read_rollout(derived, subject, selection, page)


@router.get("/rollouts", include_in_schema=False)
def rollouts_page(derived: Tables, recent: Recent, agent: str | None = None) -> HTMLResponse:
    return recent(
        lambda: render("rollouts.html", rollouts=rollouts(derived, agent), nav_agent=agent)
    )


@router.get("/rollout", include_in_schema=False)
def rollout_page(
    derived: Tables,
    recent: Recent,
    selection: Selected,
    agent: str | None = None,
    candidate: str | None = None,
    reference: str | None = None,
    page: Count = 1,
) -> Response:
    if agent is None or candidate is None:
        return RedirectResponse(link("/rollouts", agent=agent), 303)
    names = {"agent": agent, "candidate": candidate, "reference": reference}

    def pairs_link(**query: object) -> str:
        return f"{link('/rollout', **names, **query)}#pairs"

    def make() -> HTMLResponse:
        return render(
            "rollout.html",
            rollout=rollout(derived, agent, candidate, selection, reference, page),
            names=names,
            nav_agent=agent,
            selection=asdict(selection),
            pairs_link=pairs_link,
            wording=wording,
            figures=rollout_figures,
        )

    return recent(make)
