"""Keep conversations and agents within their limits, so that no sender slows assembly for all.

The first to come have the places. The runs of the rest are kept, but lose that one name.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shadowloop.records.capacity import LONGEST_AGENT_NAME, MOST_AGENTS, MOST_CONVERSATION_TRACES
from shadowloop.records.config import Config
from shadowloop.store.segments import Segments


class Conversations:
    """The traces of each conversation that a batch touches, by its key."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._traces: dict[str, set[str]] = {}

    def load(self, keys: Collection[str]) -> None:
        unknown = [key for key in keys if key not in self._traces]
        self._traces.update((key, set()) for key in unknown)
        for row in self._segments.look_up("index", "conversation_key", unknown):
            self._traces[row["conversation_key"]].add(row["trace_id"])

    def admit(self, trace_id: str, keys: Collection[str]) -> bool:
        """Into all these conversations, or into none if one of them is full."""
        wanted = [self._traces[key] for key in keys]
        if any(len(each) >= MOST_CONVERSATION_TRACES and trace_id not in each for each in wanted):
            return False
        for traces in wanted:
            traces.add(trace_id)
        return True

    def traces_of(self, keys: Iterable[str]) -> set[str]:
        return set().union(*(self._traces[key] for key in keys))


class Agents:
    """Carried from one segment to the next in its state. A configured agent always has a place."""

    def __init__(self, state: Mapping[str, Any], config: Config) -> None:
        self._admitted = dict.fromkeys(state.get("admitted_agents", ()))
        self._configured = config.agents

    @property
    def state(self) -> dict[str, Any]:
        return {"admitted_agents": list(self._admitted)}

    def admit(self, name: str) -> bool:
        has_room = len(self._admitted) < MOST_AGENTS and len(name) <= LONGEST_AGENT_NAME
        if has_room or name in self._configured:
            self._admitted[name] = None
        return name in self._admitted
