"""Which candidates and controls shadow an agent, and which of its runs each takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import DEFAULTS, Config
from shadowloop.records.ids import derive_id
from shadowloop.records.samples import SampleKeys, selection
from shadowloop.rules.sampling import has_labels, is_sampled

CONTROL = "control"


@dataclass(frozen=True, slots=True)
class Pairing:
    """A candidate, with the agent that it shadows.

    A control is named after the reference version. It takes what any of its `peers` takes.
    """

    agent: str
    name: str
    candidate: Candidate
    is_control: bool = False
    peers: Sequence[Candidate] = ()

    @property
    def choosers(self) -> Sequence[Candidate]:
        return self.peers or [self.candidate]

    @property
    def title(self) -> str:
        return f"the {self.candidate.mode}-mode control" if self.is_control else self.name

    def digest(self, config: Config) -> str:
        """Changes with the candidate's definition, and with which runs it is to be given."""
        name = CONTROL if self.is_control else self.name
        chosen = selection(self.choosers)
        return table_digest(self.agent, config, name, self.candidate.definition, chosen)

    def why_left_out(self, run: Row) -> str | None:
        return why_left_out(run, self.choosers)


def table_digest(agent: str, config: Config, *identity: str | bytes) -> str:
    """What a start of `serve` notes of a candidate or a judge."""
    return derive_id(agent if agent in config.agents else DEFAULTS, *identity)


def why_left_out(run: Row, choosers: Sequence[SampleKeys]) -> str | None:
    labels = orjson.loads(run["labels"])
    shares = [each.sample for each in choosers if has_labels(labels, each)]
    if not shares:
        return "their labels do not match `only`"
    if not is_sampled(run["conversation_key"], max(shares)):
        return "they are outside the sample"
    return None


def candidates_of(agent: str, config: Config) -> list[Pairing]:
    return [Pairing(agent, name, each) for name, each in config.agent(agent).candidates.items()]


def controls_of(agent: str, config: Config, reference: str | None) -> list[Pairing]:
    table = config.agent(agent)
    return [
        Pairing(
            agent,
            reference or "unversioned",
            control,
            is_control=True,
            peers=[each for each in table.candidates.values() if each.mode == control.mode],
        )
        for control in table.control
    ]


def pairings_of(agent: str, config: Config, reference: str | None) -> list[Pairing]:
    return [*candidates_of(agent, config), *controls_of(agent, config, reference)]
