"""Load the chosen cases' runs, and make cases of them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shadowloop.assembly.decisions import operator_calls
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Agent
from shadowloop.records.suites import Case, CaseCall
from shadowloop.replay.suite.conversations import (
    Conversation,
    WholeRuns,
    case_calls,
    read_conversation,
)
from shadowloop.replay.suite.criteria import with_criteria
from shadowloop.replay.suite.discovery import Personal, discover
from shadowloop.replay.suite.traffic import Prospect, Trial
from shadowloop.rules.comparison import comparable
from shadowloop.rules.operator_actions import defined_arguments, match_columns
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.request import Unaskable

_AT_ONCE = 25  # cases whose prompts are in memory


@dataclass(frozen=True)
class Built:
    """A case that is not yet anonymised, and the personal values of all its trials."""

    prospect: Prospect
    case: Case
    personal: Personal


def build_cases(
    derived: Derived, agent: Agent, prospects: Sequence[Prospect], named: frozenset[str]
) -> Iterator[Built | Unaskable]:
    for start in range(0, len(prospects), _AT_ONCE):
        batch = prospects[start : start + _AT_ONCE]
        traces = {trace for each in batch for trial in each.trials for trace in trial.trace_ids}
        loaded = load_whole_runs(derived, traces)
        yield from (_build(prospect, loaded, agent, named) for prospect in batch)


def _build(
    prospect: Prospect, loaded: WholeRuns, agent: Agent, named: frozenset[str]
) -> Built | Unaskable:
    trials = [trial for trial in prospect.trials if loaded.keys() >= set(trial.run_ids)]
    read = [read_conversation(trial, loaded, agent) for trial in trials]
    usable = [each for each in read if isinstance(each, Conversation)]
    recorded = next((each for each in usable if each.trial.is_wanted), None)
    if recorded is None:
        reasons = (each for each in read if isinstance(each, Unaskable))
        return next(reasons, Unaskable("its runs are no longer in the store"))

    human = next((t for t in trials if t.source == "human" and not t.failed), None)
    by_people = None
    if human and human is not recorded.trial:
        by_people = _operators_calls(human, recorded.case, loaded, agent)
    others = [each.case for each in usable if each is not recorded]
    reads = tuple(_other_reads(recorded.case, others, agent))
    case = recorded.case.model_copy(update={"other_reads": reads})
    case = with_criteria(replace(recorded, case=case), by_people)
    return Built(prospect, case, discover([case, *others], named))


def _operators_calls(trial: Trial, case: Case, loaded: WholeRuns, agent: Agent) -> list[CaseCall]:
    calls: list[CaseCall] = []
    for run, *_ in (loaded[run_id] for run_id in trial.run_ids):
        own = run.calls
        if run.unmatched_decisions:
            seen = [comparable(call.tool, call.arguments_text, agent) for call in case.calls]
            tools = defined_arguments(json.dumps(case.tools))
            defined = [(tool, name) for tool, names in tools.items() for name in names]
            own = operator_calls(match_columns(run.unmatched_decisions, seen, defined).actions)
        calls += case_calls(own, run, agent)
    return calls


def _other_reads(case: Case, others: Sequence[Case], agent: Agent) -> Iterator[CaseCall]:
    """Only from before a trial's first write, after which its world is not this case's."""
    known = {comparable(call.tool, call.arguments_text, agent) for call in case.calls}
    for other in others:
        for call in other.calls:
            if call.effect == "write" and not call.failed:
                break
            form = comparable(call.tool, call.arguments_text, agent)
            if call.effect == "read" and call.result is not None and form not in known:
                known.add(form)
                yield call
