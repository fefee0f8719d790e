"""Read a request's body within a limit of size and of time."""

import asyncio
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

_TIMEOUT_S = 60.0


async def read_body(request: Request, check_size: Callable[[int], None]) -> bytes:
    """`check_size` is given the bytes so far, and raises `HTTPException` to stop the reading."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            async for chunk in request.stream():
                size += len(chunk)
                check_size(size)
                chunks.append(chunk)
    except (ClientDisconnect, TimeoutError):
        raise HTTPException(503, "the body did not arrive whole") from None
    return b"".join(chunks)


def at_most(limit: int) -> Callable[[int], None]:
    def check_size(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than {limit:,} bytes")

    return check_size


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()
