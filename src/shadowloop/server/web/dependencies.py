"""What all routes share: the dependencies that they ask for by type, and their errors.

For example, `def page(warehouse: WarehouseDep)` is given the warehouse.
"""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from shadowloop.records.errors import InputError
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.web.cache import RenderPage, cached_page
from shadowloop.server.web.pages import render
from shadowloop.server.web.visit import config_notice, signed_in


async def _warehouse(request: Request) -> Warehouse:
    warehouse: Warehouse = request.app.state.warehouse
    return warehouse


async def _committer(request: Request) -> Committer:
    committer: Committer = request.app.state.committer
    return committer


async def _page_cache(request: Request) -> Callable[[RenderPage], HTMLResponse]:
    key = request.url.path, request.url.query, signed_in.get(), config_notice.get()
    return partial(cached_page, request.app.state.warehouse, key)


PageCacheDep = Annotated[Callable[[RenderPage], HTMLResponse], Depends(_page_cache)]
"""A function that returns this request's page from the cache, given the function that
renders it.
"""

WarehouseDep = Annotated[Warehouse, Depends(_warehouse)]
CommitterDep = Annotated[Committer, Depends(_committer)]


class NotFound(InputError):
    """The request names something that the store does not hold."""


class Problem(BaseModel):
    error: str


def is_api(request: Request) -> bool:
    return request.url.path.startswith("/api/")


async def error_response(request: Request, error: Exception) -> Response:
    """Return an error as JSON under /api, and as a page anywhere else."""
    status, message = _status_and_message(request, error)
    if is_api(request):
        return JSONResponse(Problem(error=message).model_dump(), status)
    title = HTTPStatus(status).phrase.capitalize()
    return render("problem.html", status_code=status, title=title, message=message)


def _status_and_message(request: Request, error: Exception) -> tuple[int, str]:
    match error:
        case RequestValidationError():
            return 400, "; ".join(
                f'"{".".join(map(str, problem["loc"][1:] or problem["loc"]))}": {problem["msg"]}'
                for problem in error.errors()
            )
        case HTTPException(status_code=404, detail="Not Found"):
            return 404, f"there is nothing at {request.url.path}"
        case HTTPException():
            return error.status_code, error.detail
        case NotFound():
            return 404, str(error)
        case InputError():
            return 400, str(error)
        case OSError():
            return 503, f"the store cannot be read: {error.strerror or error}"
    return 500, str(error)
