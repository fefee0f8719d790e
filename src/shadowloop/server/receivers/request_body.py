"""Reading a request's body within limits of size and time."""

import asyncio
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

_TIMEOUT_S = 60.0


async def read_body(request: Request, check_size: Callable[[int], None]) -> bytes:
    """Return the request's body.

    `check_size` is called with the number of bytes so far, and raises to stop the reading.
    """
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


def size_limit(limit: int) -> Callable[[int], None]:
    """Return a `check_size` for `read_body` that refuses more than `limit` bytes."""

    def check_size(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"the body is larger than {limit:,} bytes")

    return check_size


def media_type(request: Request) -> str:
    """Return the request's Content-Type in lower case, without its parameters."""
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()
