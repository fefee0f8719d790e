"""The routes for a rollout's verdict and for two runs side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.server.analytics.comparing.alignment import AlignedRow
from shadowloop.server.analytics.comparing.pairing import load_pairing
from shadowloop.server.analytics.comparing.side_by_side import Section, SideBySide, side_by_side
from shadowloop.server.analytics.links import link
from shadowloop.server.gate import wording
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import GateTarget, Verdict
from shadowloop.server.gate.rollout.pairs import PairFilter, Show, Side
from shadowloop.server.gate.rollout.summary import Rollout, candidates, read_rollout
from shadowloop.server.web import rollout_charts
from shadowloop.server.web.dependencies import Recent, Tables
from shadowloop.server.web.pages import render
from shadowloop.server.web.problems import NotFound

router = APIRouter(tags=["rollouts"])

Count = Annotated[int, Query(ge=1, le=10**12)]
OptionalCount = Annotated[int | None, Query(ge=1, le=10**12)]
_MAX_VERDICTS = 32


@dataclass(frozen=True, kw_only=True)
class ListedRollout:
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
) -> PairFilter:
    return PairFilter(side=side, show=show, pattern=pattern, first=first, last=last)


Selected = Annotated[PairFilter, Depends(_selection)]


@router.get("/api/v1/rollouts")
def rollouts(warehouse: Tables, agent: str | None = None) -> Sequence[ListedRollout]:
    """Every candidate, with the gate's verdict."""
    listed = []
    for place, subject in enumerate(candidates(warehouse, agent)):
        names = subject.agent, subject.candidate
        ruling = read_gate(warehouse, *names) if place < _MAX_VERDICTS else None
        listed.append(
            ListedRollout(
                agent=subject.agent,
                candidate=subject.candidate,
                verdict=ruling.verdict if ruling else None,
                reason=ruling.summary if ruling else None,
            )
        )
    return listed


@router.get("/api/v1/rollout")
def rollout(
    warehouse: Tables,
    agent: str,
    candidate: str,
    selection: Selected,
    reference: str | None = None,
    page: Count = 1,
) -> Rollout:
    """The ruling, divergence over time, patterns, and a page of the selected pairs."""
    subject = GateTarget(agent=agent, candidate=candidate, reference=reference)
    return read_rollout(warehouse, subject, selection, page)


@router.get("/rollouts", include_in_schema=False)
def rollouts_page(warehouse: Tables, recent: Recent, agent: str | None = None) -> HTMLResponse:
    return recent(
        lambda: render("rollouts.html", rollouts=rollouts(warehouse, agent), nav_agent=agent)
    )


@router.get("/rollout", include_in_schema=False)
def rollout_page(
    warehouse: Tables,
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
            rollout=rollout(warehouse, agent, candidate, selection, reference, page),
            names=names,
            nav_agent=agent,
            selection=asdict(selection),
            pairs_link=pairs_link,
            wording=wording,
            figures=rollout_charts,
        )

    return recent(make)


_NEAR = 2  # rows or sections that stay open on each side of a difference
_MIN_FOLDED = 4


@router.get("/api/v1/compare")
def compare(warehouse: Tables, reference: str, candidate: str) -> SideBySide:
    """Two runs by their ids, aligned. The first run of a trial stands for all of it."""
    pairing = load_pairing(warehouse, reference, candidate)
    if pairing is None:
        raise NotFound(f'the store lacks the run "{reference}", or the run "{candidate}"')
    return side_by_side(pairing)


@router.get("/compare", include_in_schema=False)
def compare_page(
    warehouse: Tables, reference: str | None = None, candidate: str | None = None
) -> HTMLResponse:
    if reference is None or candidate is None:
        return render("compare_empty.html")
    found = compare(warehouse, reference, candidate)
    by_step = {each.step: each for each in found.comparisons}
    differing = {step for step, each in by_step.items() if each.kind != "same"}

    def stands_out(section: Section) -> bool:
        if found.basis == "step":
            return section.number in differing
        return found.basis == "case" or any(row.counts for row in section.rows)

    return render(
        "compare.html",
        found=found,
        by_step=by_step,
        nav_agent=found.agent,
        stretches=list(folded([stands_out(each) for each in found.sections])),
        folded_rows=folded_rows,
    )


def folded_rows(rows: Sequence[AlignedRow]) -> Iterator[tuple[bool, slice]]:
    """Where no difference counts, any other is what the reader came for."""
    marks = [row.counts for row in rows]
    return folded(marks if any(marks) else [row.change is not None for row in rows])


def folded(stands_out: Sequence[bool]) -> Iterator[tuple[bool, slice]]:
    """Stretches of a list, each with whether it is far enough from a difference to be folded."""
    places = range(len(stands_out))
    is_far = [not any(stands_out[max(at - _NEAR, 0) : at + _NEAR + 1]) for at in places]
    for far, group in groupby(places, is_far.__getitem__):
        members = list(group)
        yield far and len(members) >= _MIN_FOLDED, slice(members[0], members[-1] + 1)
