"""Which candidates and controls shadow an agent, and which of its runs each takes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import DEFAULTS, Config
from shadowloop.records.ids import derive_id
from shadowloop.records.runs import Run
from shadowloop.records.samples import SampleKeys, selection
from shadowloop.rules.sampling import has_labels, is_sampled

CONTROL = "control"
NOT_LABELLED = "their labels do not match `only`"
NOT_SAMPLED = "they are outside the sample"


@dataclass(frozen=True, slots=True)
class Pairing:
    """A candidate, with the agent that it shadows.

    A control is named after the reference version. It takes what any of its `peers` takes.
    """

    agent: str
    name: str
    candidate: Candidate
    is_control: bool = False
    peers: Mapping[str, Candidate] = field(default_factory=dict)
    is_default: bool = False
    """Whether it is a default control, whose peers pay for its calls."""
    preferred_payer: str | None = None
    """The peer that pays for all the steps that it takes itself."""

    @property
    def choosers(self) -> Sequence[Candidate]:
        return list(self.peers.values()) or [self.candidate]

    @property
    def payers(self) -> Mapping[str, Candidate]:
        """The names of the budgets that it spends from, each with the table that sets it."""
        return self.peers if self.is_default else {self.name: self.candidate}

    @property
    def draws(self) -> int:
        if "draws" in self.candidate.model_fields_set:
            return self.candidate.draws
        return max(each.draws for each in self.choosers)

    @property
    def title(self) -> str:
        return f"the {self.candidate.mode}-mode control" if self.is_control else self.name

    def budget_setting(self, payer: str, config: Config) -> str:
        """Return the words that tell where this payer's budget is set."""
        table = ["control"] if self.has_own_control_budget else ["candidates", payer]
        return config.budget_setting(self.agent, *table)

    def budget_key(self, payer: str) -> tuple[str, ...]:
        """Return what names this payer's budget. A control keeps its own across deploys."""
        if self.has_own_control_budget:
            return CONTROL, self.agent, self.candidate.mode
        return "candidate", self.agent, payer

    @property
    def has_own_control_budget(self) -> bool:
        return self.is_control and not self.is_default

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
        return NOT_LABELLED
    if not is_sampled(run["conversation_key"], max(shares)):
        return NOT_SAMPLED
    return None


def payers_in_order(candidates: Mapping[str, Candidate], run: Run) -> list[str]:
    """Return those that take the run. A hash orders them, so that they share the cost evenly."""
    conversation = run.conversation_key
    takers = [
        name
        for name, each in candidates.items()
        if has_labels(run.labels, each) and is_sampled(conversation, each.sample)
    ]
    return sorted(takers or candidates, key=lambda name: derive_id(conversation, name))


def candidates_of(agent: str, config: Config) -> list[Pairing]:
    return [Pairing(agent, name, each) for name, each in config.agent(agent).candidates.items()]


def controls_of(agent: str, config: Config, reference: str | None) -> list[Pairing]:
    """Return the configured controls, and a default one for each endpoint that needs one."""
    table, name = config.agent(agent), reference or "unversioned"
    controls = {each.definition: each for each in table.control}
    peers: dict[str, dict[str, Candidate]] = defaultdict(dict)
    for peer, candidate in table.candidates.items():
        if control := table.control_for(peer):
            controls.setdefault(control.definition, control)
            peers[control.definition][peer] = candidate
    return [
        Pairing(
            agent,
            name,
            control,
            is_control=True,
            peers=peers[definition],
            is_default=control not in table.control,
        )
        for definition, control in controls.items()
    ]


def pairings_of(agent: str, config: Config, reference: str | None) -> list[Pairing]:
    return [*candidates_of(agent, config), *controls_of(agent, config, reference)]
