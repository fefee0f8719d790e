"""What the access middleware must know about the pages, without importing them."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shadowloop.server.gate.results import Verdict

GATE_PATHS: Mapping[str, "Verdict | None"] = {
    "/gate": None,
    "/gate/promote": "promote",
    "/gate/rollback": "reject",
}
"""The gate's routes, each with the verdict for which it answers 200. None means any verdict."""

signed_in = ContextVar("signed_in", default=False)
"""Whether the current request came with a session. If so, its page offers to sign out."""

token_name = ContextVar[str | None]("token_name", default=None)
"""The name of the token that the current request or its session came with, if it has one."""

config_notice = ContextVar[str | None]("config_notice", default=None)
"""What every page must say about an edit of the configuration that is not in force."""
