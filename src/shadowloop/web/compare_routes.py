"""A reference and a candidate side by side."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from shadowloop.analytics.comparing.alignment import Row
from shadowloop.analytics.comparing.pairing import load_pairing
from shadowloop.analytics.comparing.side_by_side import Section, SideBySide, side_by_side
from shadowloop.web.dependencies import Tables
from shadowloop.web.page import render
from shadowloop.web.problems import NotFound

router = APIRouter(tags=["rollouts"])

_NEAR = 2  # rows or sections that stay open on each side of a difference
_LEAST_FOLDED = 4


@router.get("/api/v1/compare")
def compare(derived: Tables, reference: str, candidate: str) -> SideBySide:
    """Two runs by their ids, aligned. The first run of a trial stands for all of it."""
    pairing = load_pairing(derived, reference, candidate)
    if pairing is None:
        raise NotFound(f'the store lacks the run "{reference}", or the run "{candidate}"')
    return side_by_side(pairing)


@router.get("/compare", include_in_schema=False)
def compare_page(
    derived: Tables, reference: str | None = None, candidate: str | None = None
) -> HTMLResponse:
    if reference is None or candidate is None:
        return render("compare_empty.html")
    found = compare(derived, reference, candidate)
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


def folded_rows(rows: Sequence[Row]) -> Iterator[tuple[bool, slice]]:
    """Where no difference counts, any other is what the reader came for."""
    marks = [row.counts for row in rows]
    return folded(marks if any(marks) else [row.change is not None for row in rows])


def folded(stands_out: Sequence[bool]) -> Iterator[tuple[bool, slice]]:
    """Stretches of a list, each with whether it is far enough from a difference to be folded."""
    places = range(len(stands_out))
    is_far = [not any(stands_out[max(at - _NEAR, 0) : at + _NEAR + 1]) for at in places]
    for far, group in groupby(places, is_far.__getitem__):
        members = list(group)
        yield far and len(members) >= _LEAST_FOLDED, slice(members[0], members[-1] + 1)
