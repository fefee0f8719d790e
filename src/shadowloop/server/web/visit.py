"""What the collector's guard must know of the pages, for a process that does not load them."""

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

# Whether the request came with a session, as the guard found. Such a page offers to sign out.
signed_in = ContextVar("signed_in", default=False)
