"""The routes for a rollout's verdict and for two runs side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.server.analytics.cache import BackgroundRefresh
from shadowloop.server.analytics.comparing.alignment import AlignedRow
from shadowloop.server.analytics.comparing.pairing import load_pairing
from shadowloop.server.analytics.comparing.side_by_side import Section, SideBySide, side_by_side
from shadowloop.server.analytics.links import link
from shadowloop.server.gate import wording
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import GateTarget, Verdict
from shadowloop.server.gate.rollout.pairs import PairFilter, Show, Side
from shadowloop.server.gate.rollout.summary import Rollout, candidates, read_rollout
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.web import charts, links
from shadowloop.server.web.cache import is_large
from shadowloop.server.web.dependencies import NotFound, PageCacheDep, WarehouseDep
from shadowloop.server.web.pages import render

router = APIRouter(tags=["rollouts"])

Count = Annotated[int, Query(ge=1, le=10**12)]
OptionalCount = Annotated[int | None, Query(ge=1, le=10**12)]
_MAX_VERDICTS = 32

_CONTEXT_ROWS = 2
"""How many rows or sections stay open on each side of a difference."""

_MIN_FOLDED = 4

_VERDICTS_SHARE_OF_TIME = 0.05

_MAX_WAIT_S = 2.0


@dataclass(frozen=True, kw_only=True)
class ListedRollout:
    """A candidate and its verdict. Only the first candidates of a long list are given a verdict."""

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
def rollouts(warehouse: WarehouseDep, agent: str | None = None) -> Sequence[ListedRollout]:
    """List every candidate, with the gate's verdict."""
    listed = []
    for index, subject in enumerate(candidates(warehouse, agent)):
        names = subject.agent, subject.candidate
        result = read_gate(warehouse, *names) if index < _MAX_VERDICTS else None
        listed.append(
            ListedRollout(
                agent=subject.agent,
                candidate=subject.candidate,
                verdict=result.verdict if result else None,
                reason=result.summary if result else None,
            )
        )
    return listed


@router.get("/api/v1/rollout")
def rollout(
    warehouse: WarehouseDep,
    agent: str,
    candidate: str,
    selection: Selected,
    reference: str | None = None,
    page: Count = 1,
) -> Rollout:
    """Get the gate's result, divergence over time, patterns, and a page of the selected pairs."""
    subject = GateTarget(agent=agent, candidate=candidate, reference=reference)
    return read_rollout(warehouse, subject, selection, page)


@router.get("/rollouts", include_in_schema=False)
def rollouts_page(
    warehouse: WarehouseDep, cached: PageCacheDep, agent: str | None = None
) -> HTMLResponse:
    return cached(
        lambda: render("rollouts.html", rollouts=rollouts(warehouse, agent), nav_agent=agent)
    )


@router.get("/rollout", include_in_schema=False)
def rollout_page(
    warehouse: WarehouseDep,
    cached: PageCacheDep,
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

    def render_page() -> HTMLResponse:
        return render(
            "rollout.html",
            rollout=rollout(warehouse, agent, candidate, selection, reference, page),
            names=names,
            nav_agent=agent,
            selection=asdict(selection),
            pairs_link=pairs_link,
            wording=wording,
            charts=charts,
            pair_filter_titles=links.PAIR_FILTER_TITLES,
            pair_filter_by_limit=links.PAIR_FILTER_BY_LIMIT,
        )

    return cached(render_page)


@router.get("/api/v1/compare")
def compare(warehouse: WarehouseDep, reference: str, candidate: str) -> SideBySide:
    """Align two runs, given by their ids. The first run of a trial stands for all of it."""
    pairing = load_pairing(warehouse, reference, candidate)
    if pairing is None:
        raise NotFound(f'the store lacks the run "{reference}", or the run "{candidate}"')
    return side_by_side(pairing)


@router.get("/compare", include_in_schema=False)
def compare_page(
    warehouse: WarehouseDep, reference: str | None = None, candidate: str | None = None
) -> HTMLResponse:
    if reference is None or candidate is None:
        return render("compare_empty.html")
    found = compare(warehouse, reference, candidate)
    by_step = {pair.step: pair for pair in found.comparisons}
    differing = {step for step, pair in by_step.items() if pair.kind != "same"}

    def stands_out(section: Section) -> bool:
        if found.basis == "step":
            return section.number in differing
        return found.basis == "case" or any(row.counts for row in section.rows)

    return render(
        "compare.html",
        found=found,
        by_step=by_step,
        nav_agent=found.agent,
        ranges=list(fold_ranges([stands_out(section) for section in found.sections])),
        folded_rows=folded_rows,
    )


def folded_rows(rows: Sequence[AlignedRow]) -> Iterator[tuple[bool, slice]]:
    """Return the ranges of `rows` to fold or show.

    If no difference counts, any difference stays open.
    """
    marks = [row.counts for row in rows]
    return fold_ranges(marks if any(marks) else [row.change is not None for row in rows])


def fold_ranges(stands_out: Sequence[bool]) -> Iterator[tuple[bool, slice]]:
    """Yield the ranges of a list, each with whether it is far enough from a difference to fold."""
    places = range(len(stands_out))
    is_far = [
        not any(stands_out[max(at - _CONTEXT_ROWS, 0) : at + _CONTEXT_ROWS + 1]) for at in places
    ]
    for far, group in groupby(places, is_far.__getitem__):
        members = list(group)
        yield far and len(members) >= _MIN_FOLDED, slice(members[0], members[-1] + 1)


class VerdictCache:
    """The gate's verdicts for the first page, which must not wait for a large store to be read."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._refresh = BackgroundRefresh(
            partial(rollouts, warehouse), partial(catch_up, warehouse), _VERDICTS_SHARE_OF_TIME
        )

    def close(self) -> None:
        """End the thread, without waiting for a reading that is under way."""
        self._refresh.close(waits=False)

    def latest(self) -> Mapping[tuple[str, str], ListedRollout]:
        """Return the verdicts by agent and candidate.

        If reading is slow, they are from the reading before.
        """
        self._refresh.renew()
        if not is_large(self._warehouse):
            self._refresh.wait_if_quick(_MAX_WAIT_S)
        return {(listed.agent, listed.candidate): listed for listed in self._refresh.value or ()}
