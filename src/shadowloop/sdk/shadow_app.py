"""`shadow_app`, which serves a run-mode candidate's entry over HTTP."""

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
    """Return an ASGI application that serves a run-mode candidate from your own service.

    Mount it at the candidate's `url`. It never calls `entry` in this process: sandboxed workers
    import the entry again and run the turns. If they cannot start, the application refuses turns
    and tells the server why.

    Args:
        entry: The function that takes a `Turn` and answers it. Define it at the top level of a
            module.
        token: A secret that each request must carry. The server reads it from the variable that the
            candidate's `api_key_env` names.
        allow: Each `host:port` that a worker may reach. By default, it may only call its models.
        env: The names of the environment variables that a worker gets. By default, a sandboxed
            worker gets all of this process's, and an unconfined one only those of the OpenAI and
            Anthropic clients.
        unconfined: Run the workers without the sandbox. Side effects outside decorated tools then
            really happen.

    Example:
        app.mount("/shadow", sl.shadow_app(entry, token=os.environ["SHADOW_TOKEN"]))
    """
    # Imported here because it loads asyncio and subprocess, which recording does not need.
    from shadowloop.sdk.candidate.entry_source import locate
    from shadowloop.sdk.candidate.service import ShadowService

    source = locate(entry, sys._getframe(1))
    return ShadowService(source, token, allow=allow, env=env, unconfined=unconfined)
