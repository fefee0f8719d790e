"""What a route may ask for, by the type of a parameter: `def page(derived: Tables)`."""

from typing import Annotated

from fastapi import Depends
from starlette.requests import Request

from shadowloop.assembly.derived import Derived
from shadowloop.store.committer import Committer


async def _derived(request: Request) -> Derived:
    derived: Derived = request.app.state.derived
    return derived


async def _committer(request: Request) -> Committer:
    committer: Committer = request.app.state.committer
    return committer


Tables = Annotated[Derived, Depends(_derived)]
Commits = Annotated[Committer, Depends(_committer)]
