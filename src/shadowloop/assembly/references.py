"""Each agent's reference version: the configured one, or else the one seen first."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shadowloop.assembly.rows import Rows
from shadowloop.records.config import Config
from shadowloop.records.ids import derive_id
from shadowloop.records.runs import Run

_CENTURY_NS = 100 * 365 * 86_400 * 10**9


class Sighting(NamedTuple):
    agent: str
    received_ns: int
    started_ns: int
    version: str | None
    run_digest: str  # not its id, since this outlasts its erasure


def sightings(runs: Iterable[Run]) -> list[Sighting]:
    found = []
    for run in runs:
        # Until a run is complete, its agent and version may not be known.
        if run.complete and run.source not in ("shadow", "replay"):
            # An operator's list of actions cannot be mirrored, so other runs come before it.
            is_list = run.source == "human" and not run.steps
            received_ns = run.received_ns + is_list * _CENTURY_NS
            digest = derive_id(run.run_id)
            found.append(Sighting(run.agent, received_ns, run.started_ns or 0, run.version, digest))
    return found


class References:
    """Carried from one segment to the next in its state."""

    def __init__(self, state: Mapping[str, Any], config: Config) -> None:
        self._config = config
        # For each agent: when the run was received, when it began, its version and its digest.
        self._first: dict[str, list[Any]] = dict(state.get("first_seen", {}))
        self._revision: int | None = state.get("agents_revision")
        self._changed = bool(self._first) and self._revision is None

    @property
    def state(self) -> dict[str, Any]:
        return {"first_seen": self._first, "agents_revision": self._revision}

    def of(self, agent: str) -> str | None:
        first = self._first.get(agent)
        return self._config.agent(agent).reference or (first[2] if first else None)

    def observe(self, sightings: Iterable[Sighting]) -> set[str]:
        """Returns the agents whose reference moved, as it can when facts are read out of order."""
        before = {agent: self.of(agent) for agent in self._first}
        for agent, *seen in sightings:
            first = self._first.get(agent)
            if first is None or seen[:2] < first[:2] or (first[3] == seen[3] and seen != first):
                self._first[agent] = seen
                self._changed = True
        return {agent for agent, reference in before.items() if reference != self.of(agent)}

    def write(self, rows: Rows) -> list[int]:
        """Rewrite the `agents` table if need be, and return the revisions that this replaces."""
        if not self._changed:
            return []
        replaced = [] if self._revision is None else [self._revision]
        self._revision = rows.revision
        for agent in self._first:
            rows.add("agents", agent=agent, reference=self.of(agent), live_versions=[])
        return replaced
