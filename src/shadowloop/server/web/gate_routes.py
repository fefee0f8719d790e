"""The gate over HTTP, for Argo Rollouts and Flagger.

An answer holds only names, counts and rates, so a token for these routes alone gives away little.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import cast, get_args

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from shadowloop.formats.values import fields
from shadowloop.records.errors import InputError, ShadowloopError
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import Stage, Verdict
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.receivers.request_body import read_body, size_limit
from shadowloop.server.web.visit import GATE_PATHS

log = logging.getLogger(__name__)

_NAMES = ("agent", "candidate", "reference", "stage")
_MAX_BODY_BYTES = 64 * 1024
_OTHER_VERDICT_STATUS = 412
"""The status when the verdict is not the one asked for.

Flagger takes any status above 202 as a no.
"""


def gate_routes(warehouse: Warehouse) -> list[Route]:
    """Return the gate's routes.

    Argo reads the body. Flagger reads only the status, and rolls back when its hook succeeds, so
    there is a route for each verdict that it acts on.
    """
    return [
        Route(path, _endpoint(warehouse, verdict), methods=["GET", "POST"])
        for path, verdict in GATE_PATHS.items()
    ]


def _endpoint(
    warehouse: Warehouse, wanted: Verdict | None
) -> Callable[[Request], Awaitable[Response]]:
    async def gate(request: Request) -> Response:
        try:
            names = await _names(request)
        except InputError as error:
            return JSONResponse({"error": str(error)}, 400)
        except HTTPException as refusal:
            return JSONResponse({"error": refusal.detail}, 400)
        try:
            result = await run_in_threadpool(
                read_gate,
                warehouse,
                names["agent"],
                names["candidate"],
                names.get("reference"),
                stage=cast(Stage | None, names.get("stage")),
            )
        except (ShadowloopError, OSError) as error:
            log.error("%s", error)
            return JSONResponse({"error": "the store cannot be read; see the server's log"}, 503)
        status = 200 if wanted in (None, result.verdict) else _OTHER_VERDICT_STATUS
        return JSONResponse(result.as_json(), status, {"Cache-Control": "no-store"})

    return gate


async def _names(request: Request) -> dict[str, str]:
    given = {**await _metadata(request), **request.query_params}
    names = {key: name for key in _NAMES if isinstance(name := given.get(key), str) and name}
    for key in ("agent", "candidate"):
        if key not in names:
            raise InputError(f'"{key}" is missing: give it in the query, or in a POST\'s metadata')
    if names.get("stage") not in (None, *get_args(Stage)):
        raise InputError('"stage" is "shadow" or "canary"')
    return names


async def _metadata(request: Request) -> Mapping[str, object]:
    body = await read_body(request, size_limit(_MAX_BODY_BYTES))
    try:
        return fields(fields(orjson.loads(body or b"{}")).get("metadata"))
    except orjson.JSONDecodeError:
        raise InputError("the body is not JSON") from None
