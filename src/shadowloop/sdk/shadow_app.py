"""`shadow_app`: serve an entry over HTTP, for a candidate that is a service of its own."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from shadowloop.sdk.turn import Turn


def shadow_app(
    entry: Callable[[Turn], Any],
    *,
    token: str | None = None,
    allow: Sequence[str] | None = None,
    env: Sequence[str] | None = None,
    unconfined: bool = False,
) -> Callable[..., Awaitable[None]]:
    """Return an ASGI application to mount at the candidate's `url`.

    It never calls `entry` in this process. Confined workers import the entry again and play the
    turns. Where they cannot, the application refuses turns, and tells the collector why.

    Args:
        entry: The function that plays one turn.
        token: Only a collector that has this in the candidate's `api_key_env` is answered.
        allow: Each `host:port` that a worker may reach. By default, it may only ask its models.
        env: The environment variables that a worker gets. By default, a confined worker gets this
            process's, and an unconfined one only those of the OpenAI and Anthropic clients.
        unconfined: Run the workers without confinement, so that undecorated side effects happen.
    """
    # Imported here because it loads asyncio and subprocess, which recording does not need.
    from shadowloop.sdk.candidate.entry_source import locate
    from shadowloop.sdk.candidate.service import ShadowService

    source = locate(entry, sys._getframe(1))
    return ShadowService(source, token, allow=allow, env=env, unconfined=unconfined)
