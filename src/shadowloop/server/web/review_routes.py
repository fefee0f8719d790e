"""The routes for reviews: the blind queue, and reviews given beside two named runs.

A review is acknowledged only once it is on disk.
"""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from shadowloop.server.analytics.comparing.alignment import AlignedRow
from shadowloop.server.analytics.comparing.pairing import PairKey, load_pairing
from shadowloop.server.analytics.comparing.side_by_side import (
    blind,
    differing_pairs,
    named_pair,
    review_facts,
)
from shadowloop.server.analytics.links import link
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.reviews import ReviewVerdict
from shadowloop.server.gate.query import assess
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.gate.rollout.pairs import Choice, QueuedReview, ReviewQueue
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.web.dependencies import CommitterDep, NotFound, WarehouseDep
from shadowloop.server.web.pages import render
from shadowloop.server.web.rollout_routes import folded_rows
from shadowloop.server.web.visit import token_name

_MAX_BODY_BYTES = 64 * 1024
_NOT_IN_QUEUE = "that conversation is not in the queue: it has gone on, or the candidate was edited"

Body = TypeVar("Body", bound=BaseModel)
Note = Annotated[str | None, Field(max_length=2000)]


class SizeLimitedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def check_size(request: Request) -> Response:
            if "transfer-encoding" in request.headers:
                raise HTTPException(411, "send the body with a Content-Length")
            if int(request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {_MAX_BODY_BYTES:,} bytes")
            return await handle(request)

        return check_size


router = APIRouter(tags=["reviews"], route_class=SizeLimitedRoute)


@dataclass(frozen=True, kw_only=True)
class BlindPair:
    """Two sides to review, without their names.

    `context` is what both sides were given. In `rows`, side A is `left` and side B is `right`.
    Where `rows` are two whole conversations, `differences` gathers the rows that count.
    """

    ticket: str
    context: Sequence[AlignedRow]
    differences: Sequence[AlignedRow]
    rows: Sequence[AlignedRow]


@dataclass(frozen=True, kw_only=True)
class QueueAnswer:
    """The number of conversations that wait for a review, and the next one."""

    waiting: int
    pair: BlindPair | None


class BlindReview(BaseModel):
    """A review of a conversation from the queue. `choice` is the side that was right."""

    model_config = ConfigDict(extra="forbid")

    agent: str
    candidate: str
    reference: str | None = None
    ticket: str
    choice: Choice
    note: Note = None


class OpenReview(BaseModel):
    """A review of two runs, by their ids. Only a pair in step mode has a `step`."""

    model_config = ConfigDict(extra="forbid")

    reference: str
    candidate: str
    step: Annotated[int | None, Field(ge=1, le=10**12)] = None
    verdict: ReviewVerdict
    note: Note = None


class ReviewReceipt(BaseModel):
    """Confirms that a review was stored. It does not say which side was which."""

    recorded: bool = True


@router.get("/api/v1/review")
def queue(
    warehouse: WarehouseDep,
    agent: str,
    candidate: str,
    reference: str | None = None,
    after: str = "",
    ticket: str | None = None,
) -> QueueAnswer:
    """Get the next conversation to review blind: the one `after` a ticket, or the `ticket`
    again.
    """
    waiting = _queue(warehouse, GateTarget(agent=agent, candidate=candidate, reference=reference))
    queued = _find_queued(waiting, ticket) if ticket else waiting.next(after) if waiting else None
    if queued is None:
        return QueueAnswer(waiting=0, pair=None)
    pairs = differing_pairs(warehouse, queued.reference, queued.candidate_run_ids)
    runs = dict.fromkeys((pair["reference_run_id"], pair["candidate_run_id"]) for pair in pairs)
    pairings = [pairing for ids in runs if (pairing := load_pairing(warehouse, *ids))]
    if not pairings:
        raise NotFound(_NOT_IN_QUEUE)
    shown = blind(pairings, reference_is_a=queued.reference_is_a)
    pair = BlindPair(
        ticket=queued.ticket, context=shown.context, differences=shown.differences, rows=shown.rows
    )
    return QueueAnswer(waiting=len(waiting or ()), pair=pair)


@router.post("/api/v1/review")
def review_blind(
    warehouse: WarehouseDep, committer: CommitterDep, given: BlindReview
) -> ReviewReceipt:
    """Record which side was right in a conversation from the queue, for all its differences."""
    target = GateTarget(agent=given.agent, candidate=given.candidate, reference=given.reference)
    queued = _find_queued(_queue(warehouse, target), given.ticket)
    pairs = differing_pairs(warehouse, queued.reference, queued.candidate_run_ids)
    if not pairs:
        raise NotFound(_NOT_IN_QUEUE)
    verdict = queued.verdict(given.choice)
    facts = review_facts(
        warehouse, pairs, verdict, given.note, is_blind=True, reviewer=token_name.get()
    )
    return _record(committer, facts)


@router.post("/api/v1/compare/review")
def review_openly(
    warehouse: WarehouseDep, committer: CommitterDep, given: OpenReview
) -> ReviewReceipt:
    """Record which side of a named pair was right."""
    pair = named_pair(warehouse, PairKey(given.reference, given.candidate, given.step))
    facts = review_facts(
        warehouse, [pair], given.verdict, given.note, is_blind=False, reviewer=token_name.get()
    )
    return _record(committer, facts)


async def _form_fields(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


Fields = Annotated[dict[str, str], Depends(_form_fields)]


@router.get("/review", include_in_schema=False)
def queue_page(
    warehouse: WarehouseDep,
    agent: str | None = None,
    candidate: str | None = None,
    reference: str | None = None,
    after: str = "",
    ticket: str | None = None,
    saved: bool = False,
) -> Response:
    if agent is None or candidate is None:
        return RedirectResponse(link("/rollouts", agent=agent), 303)
    return render(
        "review.html",
        queue=queue(warehouse, agent, candidate, reference, after, ticket),
        names={"agent": agent, "candidate": candidate, "reference": reference},
        nav_agent=agent,
        saved=after if saved else None,
        folded_rows=folded_rows,
    )


@router.post("/review", include_in_schema=False)
def blind_form(warehouse: WarehouseDep, committer: CommitterDep, fields: Fields) -> Response:
    given = parse_form(BlindReview, fields)
    review_blind(warehouse, committer, given)
    names = given.model_dump(include={"agent", "candidate", "reference"})
    return RedirectResponse(link("/review", **names, after=given.ticket, saved=True), 303)


@router.post("/compare/review", include_in_schema=False)
def open_form(warehouse: WarehouseDep, committer: CommitterDep, fields: Fields) -> Response:
    given = parse_form(OpenReview, fields)
    review_openly(warehouse, committer, given)
    page = link("/compare", reference=given.reference, candidate=given.candidate)
    return RedirectResponse(f"{page}#step-{given.step}" if given.step else page, 303)


def parse_form(model: type[Body], fields: dict[str, str]) -> Body:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _queue(warehouse: Warehouse, target: GateTarget) -> ReviewQueue | None:
    _, assessment = assess(warehouse, target)
    return ReviewQueue(assessment) if assessment else None


def _find_queued(waiting: ReviewQueue | None, ticket: str) -> QueuedReview:
    queued = None if waiting is None else waiting.find(ticket)
    if queued is None:
        raise NotFound(_NOT_IN_QUEUE)
    return queued


def _record(committer: Committer, facts: list[Fact]) -> ReviewReceipt:
    try:
        committer.submit(facts).result()
    except OSError as error:
        raise HTTPException(
            503, f"the store cannot be written: {error.strerror or error}"
        ) from None
    return ReviewReceipt()
