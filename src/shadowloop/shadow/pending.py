"""Which steps still want a shadow. It is all derived from the store, so a crash loses no work."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import orjson

from shadowloop.analytics.queries import Row, rows, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.shadows import standing_outcomes
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import DEFAULTS, Config
from shadowloop.records.ids import derive_id
from shadowloop.records.runs import Run, Step
from shadowloop.rules.arguments import matches
from shadowloop.shadow.kept_history import load_whole_runs


@dataclass(frozen=True, slots=True)
class Pairing:
    """A candidate, with the agent that it shadows."""

    agent: str
    name: str
    candidate: Candidate

    def digest(self, config: Config) -> str:
        """Changes with the candidate's definition, and with which runs it is to be given."""
        candidate = self.candidate
        table = self.agent if self.agent in config.agents else DEFAULTS
        selection = orjson.dumps([candidate.sample, candidate.only], option=orjson.OPT_SORT_KEYS)
        return derive_id(table, self.name, candidate.definition, selection)


def served_since_us(derived: Derived, pairing: Pairing) -> int | None:
    """When `serve` began to run with this candidate as it is now, and has at each start since."""
    digest = pairing.digest(derived.config)
    newest_first = with_views(derived, lambda connection: rows(connection, "starts"))
    unbroken = itertools.takewhile(lambda start: digest in start["candidates"], newest_first)
    return min((start["started_us"] for start in unbroken), default=None)


def is_sampled(conversation: str, share: float) -> bool:
    """By conversation alone: its turns stay together, and a smaller sample lies within a larger."""
    return int(derive_id("sample", conversation)[:13], 16) / 16**13 < share


def has_labels(labels: Mapping[str, str], only: Mapping[str, Collection[str]]) -> bool:
    return all(labels.get(name) in values for name, values in only.items())


def why_left_out(run: Row, candidate: Candidate) -> str | None:
    if not has_labels(orjson.loads(run["labels"]), candidate.only):
        return "their labels do not match `only`"
    if not is_sampled(run["conversation_id"] or run["run_id"], candidate.sample):
        return "they are outside the sample"
    return None


def is_chosen(run: Run, step: Step, candidate: Candidate) -> bool:
    wanted = ((step.node or run.agent, candidate.only_nodes), (step.model, candidate.only_models))
    return all(not globs or (name is not None and matches(name, globs)) for name, globs in wanted)


def load_steps(
    derived: Derived, pairing: Pairing, runs: Sequence[Row], unsettled: Collection[str]
) -> list[tuple[Run, Step]]:
    """These runs' steps, with their prompts, that have no outcome or only an `unsettled` one."""
    recorded = load_whole_runs(derived, {row["trace_id"] for row in runs})
    definition = pairing.candidate.definition
    steps = []
    for run, trace in filter(None, (recorded.get(row["run_id"]) for row in runs)):
        outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
        standing = standing_outcomes(run, outcomes)
        for step in run.steps:
            known = standing.get((pairing.name, definition, step.step_id))
            if known is None or known.result in unsettled:
                steps.append((run, step))
    return steps
