"""What a route may ask for, by the type of a parameter: `def page(derived: Tables)`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import Depends
from starlette.requests import Request
from starlette.responses import HTMLResponse

from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.web.cache import Make
from shadowloop.server.web.visit import signed_in


async def _warehouse(request: Request) -> Warehouse:
    warehouse: Warehouse = request.app.state.warehouse
    return warehouse


async def _committer(request: Request) -> Committer:
    committer: Committer = request.app.state.committer
    return committer


async def _recent(request: Request) -> Callable[[Make], HTMLResponse]:
    key = request.url.path, request.url.query, signed_in.get()
    return partial(request.app.state.recent.get, key)


Recent = Annotated[Callable[[Make], HTMLResponse], Depends(_recent)]
Tables = Annotated[Warehouse, Depends(_warehouse)]
Commits = Annotated[Committer, Depends(_committer)]
