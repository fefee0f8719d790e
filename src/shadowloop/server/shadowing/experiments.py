"""Which candidates and controls shadow an agent, which runs each takes, and since when.

Each start of `serve`, and each edit that it applies, stores an `Activation` with the digests of its
candidates and judges. `serve` takes only the runs that end while a digest is active, and leaves
older ones to the commands.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import orjson
from filelock import Timeout

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Run
from shadowloop.server.analytics.queries import Row, rows, with_tables
from shadowloop.server.comparison.divergence import has_labels, is_sampled
from shadowloop.server.config.candidates import Candidate, SamplingSettings, selection
from shadowloop.server.config.root import Config, table_digest
from shadowloop.server.facts.outcomes import Activation, Occasion
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import hold_lock, standby_pause_s

CONTROL = "control"
NOT_LABELLED = "their labels do not match `only`"
NOT_SAMPLED = "they are outside the sample"

DISPATCH_LOCK = "shadows"

_MAX_UPGRADE_US = 3600 * 10**6  # For so long, replicas with an older configuration may lead.


@dataclass(frozen=True, slots=True)
class Experiment:
    """A candidate, with the agent that it shadows.

    A control is named after the reference version. It takes each run that one of its peers takes.
    """

    agent: str
    name: str
    candidate: Candidate
    is_control: bool = False
    peers: Mapping[str, Candidate] = field(default_factory=dict)
    """For a control, the candidates that it is the control of, by name."""
    is_default: bool = False
    """Whether it is a default control, whose peers pay for its calls."""
    preferred_payer: str | None = None
    """The peer that pays for all the steps that it takes itself."""

    @property
    def identity(self) -> tuple[str, str, str]:
        """What its outcomes are stored under."""
        return self.agent, self.name, self.candidate.definition

    @property
    def samplers(self) -> Sequence[Candidate]:
        """The settings that decide which runs it takes."""
        return list(self.peers.values()) or [self.candidate]

    @property
    def payers(self) -> Mapping[str, Candidate]:
        """The names of the budgets that it spends from, each with the table that sets it."""
        return self.peers if self.is_default else {self.name: self.candidate}

    @property
    def draws(self) -> int:
        """The most answers that are drawn for one step."""
        if "draws" in self.candidate.model_fields_set:
            return self.candidate.draws
        return max(sampler.draws for sampler in self.samplers)

    @property
    def title(self) -> str:
        """Its name in messages."""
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
        """Return an id that changes with the candidate's definition and with its sampling."""
        name = CONTROL if self.is_control else self.name
        chosen = selection(self.samplers)
        return table_digest(self.agent, config, name, self.candidate.definition, chosen)

    def why_left_out(self, run: Row) -> str | None:
        """Return why it does not take this run, or None if it does."""
        return why_left_out(run, self.samplers)


def why_left_out(run: Row, samplers: Sequence[SamplingSettings]) -> str | None:
    """Return why none of the samplers takes this run, or None if one does."""
    labels = orjson.loads(run["labels"])
    shares = [sampler.sample for sampler in samplers if has_labels(labels, sampler)]
    if not shares:
        return NOT_LABELLED
    if not is_sampled(run["conversation_key"], max(shares)):
        return NOT_SAMPLED
    return None


def payers_in_order(candidates: Mapping[str, Candidate], run: Run) -> list[str]:
    """Return the candidates that take the run, ordered by a hash so that they share the cost."""
    conversation = run.conversation_key
    sampled_by = [
        name
        for name, candidate in candidates.items()
        if has_labels(run.labels, candidate) and is_sampled(conversation, candidate.sample)
    ]
    return sorted(sampled_by or candidates, key=lambda name: derive_id(conversation, name))


def candidates_of(agent: str, config: Config) -> list[Experiment]:
    """Return an experiment for each of the agent's candidates."""
    return [
        Experiment(agent, name, candidate)
        for name, candidate in config.agent(agent).candidates.items()
    ]


def controls_of(agent: str, config: Config, reference: str | None) -> list[Experiment]:
    """Return the configured controls, and a default one for each endpoint that needs one."""
    table, name = config.agent(agent), reference or "unversioned"
    controls = {control.definition: control for control in table.control}
    peers: dict[str, dict[str, Candidate]] = defaultdict(dict)
    for peer, candidate in table.candidates.items():
        if control := table.control_for(peer):
            controls.setdefault(control.definition, control)
            peers[control.definition][peer] = candidate
    return [
        Experiment(
            agent,
            name,
            control,
            is_control=True,
            peers=peers[definition],
            is_default=control not in table.control,
        )
        for definition, control in controls.items()
    ]


def experiments_of(agent: str, config: Config, reference: str | None) -> list[Experiment]:
    """Return the agent's candidates, and then its controls."""
    return [*candidates_of(agent, config), *controls_of(agent, config, reference)]


def announce(config: Config, committer: Committer, occasion: Occasion) -> None:
    """Store which candidates and judges are active, and return when that is durable.

    It needs none of the candidates' keys.
    """
    digests = active_digests(config)
    if digests or occasion != "joined":
        started = Activation(started_ns=time.time_ns(), candidates=digests, occasion=occasion)
        committer.submit([started.as_fact()]).result()


def active_digests(config: Config) -> tuple[str, ...]:
    """Return the digests of all candidates, controls and judges in a configuration."""
    digests = []
    for agent in config.agents:
        table = config.agent(agent)
        digests += [experiment.digest(config) for experiment in experiments_of(agent, config, None)]
        if rules := table.assertions.judged:
            digests.append(table_digest(agent, config, *rules.identity))
        if table.judge_definition and table.reply_judges:
            digests.append(table_digest(agent, config, table.judge_definition))
    return tuple(digests)


def active_since_us(warehouse: Warehouse, digest: str) -> int | None:
    """Return since when `serve` has had this digest without a break, or None if it does not."""
    newest_first = with_tables(warehouse, ["starts"], lambda connection: rows(connection, "starts"))
    return unbroken_since_us(newest_first, digest, time.time_ns() // 1000)


def unbroken_since_us(newest_first: Iterable[Row], digest: str, now_us: int) -> int | None:
    """Return the time of the first start in the latest unbroken series that has this digest.

    A start without the digest breaks the series, unless it is a replica that only joined, or a
    leader for a short time during an upgrade.
    """
    since_us = None
    for start in newest_first:
        if digest in start["candidates"]:
            since_us = start["started_us"]
        elif start["occasion"] != "joined":
            absent_us = (since_us or now_us) - start["started_us"]
            if start["occasion"] == "alone" or absent_us > _MAX_UPGRADE_US:
                break
    return since_us


class ServeFilter:
    """Leaves to a running `serve` the runs that it will take, so that none is paid for twice."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse

    def unclaimed(self, digest: str, runs: list[Row]) -> list[Row]:
        """Return those of a candidate's or a judge's pending runs that a command may take."""
        since_us = active_since_us(self._warehouse, digest) if runs else None
        if since_us is None:
            return runs
        older = [run for run in runs if run["all_tried"] or (run["ended_us"] or 0) < since_us]
        return runs if len(older) == len(runs) or self._is_unattended else older

    @cached_property
    def _is_unattended(self) -> bool:
        """Whether no `serve` leads. It checks twice, since the leader may be changing."""
        store = self._warehouse.store
        try:
            for pause_s in (0, 3 * standby_pause_s(store)):
                time.sleep(pause_s)
                with hold_lock(store, DISPATCH_LOCK):
                    pass
        except Timeout:
            return False
        return True
