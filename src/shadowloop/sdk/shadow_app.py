"""`shadow_app`: serve an entry over HTTP, for a candidate that is a service of its own."""

from collections.abc import Awaitable, Callable
from typing import Any

from shadowloop.sdk.turn import Turn


def shadow_app(
    entry: Callable[[Turn], Any], *, token: str | None = None
) -> Callable[..., Awaitable[None]]:
    """An ASGI application to mount at the candidate's `url`.

    Tools are intercepted as in a worker, but the kernel confines nothing. With a `token`, only a
    collector that has it in the candidate's `api_key_env` is answered.
    """
    # Imported here because it loads Starlette and pydantic, which recording does not need.
    from shadowloop.sdk.shadowing.service import ShadowService

    return ShadowService(entry, token)
