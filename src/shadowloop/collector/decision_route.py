"""`POST /v1/decisions`. A request is answered with 200 only when its decisions are on disk."""

import asyncio
import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shadowloop.collector.metrics.meters import Meters
from shadowloop.ingest.decisions import read_request
from shadowloop.ingest.masked_facts import mask_facts
from shadowloop.records.errors import InputError, TooLarge
from shadowloop.records.facts import Fact
from shadowloop.rules.masking import Masker
from shadowloop.store.committer import Committer
from shadowloop.web.request_body import media_type, read_body

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**20


def decision_route(committer: Committer, masker: Masker, meters: Meters) -> Route:
    def facts_of(body: bytes) -> list[Fact]:
        return mask_facts([decision.as_fact() for decision in read_request(body)], masker)

    async def receive(request: Request) -> Response:
        response = await answer(request)
        meters.count_request("http", "decision", response.status_code)
        return response

    async def answer(request: Request) -> Response:
        try:
            facts = await asyncio.to_thread(facts_of, await _json_body(request))
            await asyncio.wrap_future(meters.timed(committer.submit(facts)))
        except HTTPException as refusal:
            return _refuse(refusal.status_code, refusal.detail)
        except InputError as error:
            return _refuse(413 if isinstance(error, TooLarge) else 400, str(error))
        except OSError as error:
            log.error("cannot write to the store: %s", error)
            return _refuse(503, f"the store cannot be written: {error.strerror or error}")
        return JSONResponse({"cases": len({fact.trace_id for fact in facts})})

    return Route("/v1/decisions", receive, methods=["POST"])


async def _json_body(request: Request) -> bytes:
    # A page on another site can make a browser post a form or plain text here, but not JSON.
    if media_type(request) != "application/json":
        raise HTTPException(415, "Content-Type must be application/json")
    return await read_body(request, _check_size)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = MAX_BODY_BYTES // 2**20
        raise HTTPException(413, f"the request is over {limit} MiB; send fewer cases")


def _refuse(status: int, message: str) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return JSONResponse({"message": message}, status, headers)
