"""The shadow topic's message: a run for a candidate to mirror. It holds ids, and no content."""

from pydantic import BaseModel, ConfigDict

from shadowloop.analytics.queries import Row
from shadowloop.records.config import Config
from shadowloop.records.ids import derive_id
from shadowloop.shadow.pairings import Pairing, pairings_of


class Order(BaseModel):
    model_config = ConfigDict(frozen=True)

    agent: str
    candidate: str
    definition: str
    run_id: str
    trace_id: str

    def pairing(self, config: Config) -> Pairing | None:
        """None where this configuration has no such candidate, or defines it otherwise."""
        for each in pairings_of(self.agent, config, self.candidate):
            if (each.name, each.candidate.definition) == (self.candidate, self.definition):
                return each
        return None


def message_for(pairing: Pairing, run: Row) -> tuple[bytes, bytes]:
    """Its key and value. A conversation's id may name a person, so the key is a digest of it."""
    order = Order(
        agent=pairing.agent,
        candidate=pairing.name,
        definition=pairing.candidate.definition,
        run_id=run["run_id"],
        trace_id=run["trace_id"],
    )
    key = derive_id(run["conversation_key"])
    return key.encode(), order.model_dump_json().encode()
