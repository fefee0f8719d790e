"""Run-mode comparison: each trial of a case against the reference version's lowest trial."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import orjson

from shadowloop.records.config import Agent
from shadowloop.records.ids import derive_id
from shadowloop.records.runs import Run
from shadowloop.rules.comparison import Call, Difference, comparable, compare


@dataclass(frozen=True, slots=True)
class Deeds:
    """What one run did, kept in the index so that comparing a case reloads no facts."""

    run_id: str
    agent: str
    version: str | None
    case: str
    trial: int | None
    conversation: str | None
    time_ns: int
    complete: bool
    answered: bool
    starts_afresh: bool
    turns: int | None
    writes: tuple[Call, ...]
    handed_off: bool
    path: tuple[str, ...]

    @classmethod
    def of(cls, run: Run, agent: Agent) -> "Deeds":
        """`run` has been judged, so each of its calls has an effect."""
        done = [call for call in run.calls if not call.failed and call.executed is not False]
        turns = [step.turn for step in run.steps if step.turn is not None]
        acted = bool(run.steps or run.calls) or run.source == "human"
        return cls(
            run_id=run.run_id,
            agent=run.agent,
            version=run.version,
            case=run.case_id,
            trial=run.trial,
            # However often a sub-agent is called within one run, that is one attempt.
            conversation=run.conversation_id or (run.trace_id if run.parent_run_id else None),
            time_ns=run.started_ns or run.received_ns,
            complete=run.complete,
            answered=acted and run.status not in ("error", "tripped"),
            starts_afresh=bool(turns) and turns[0] <= 1,
            turns=max(turns, default=None),
            writes=tuple(
                comparable(call.tool, call.arguments, agent)
                for call in done
                if call.effect == "write"
            ),
            handed_off=any(call.effect == "handoff" for call in done),
            path=tuple(call.tool for call in run.calls),
        )

    def encode(self) -> str:
        return orjson.dumps(self, default=list).decode()

    @classmethod
    def decode(cls, data: str) -> "Deeds":
        raw = orjson.loads(data)
        writes = tuple(Call(*call) for call in raw["writes"])
        return cls(**{**raw, "writes": writes, "path": tuple(raw["path"])})


@dataclass(frozen=True, slots=True)
class Trial:
    """One version's attempt at a case. It goes by the id of its first run."""

    runs: Sequence[Deeds]

    @property
    def first(self) -> Deeds:
        return self.runs[0]

    @property
    def writes(self) -> list[Call]:
        return [call for run in self.runs for call in run.writes]

    @property
    def path(self) -> list[str]:
        return [tool for run in self.runs for tool in run.path]

    @property
    def handed_off(self) -> bool:
        return any(run.handed_off for run in self.runs)

    @property
    def turns(self) -> int | None:
        return max((run.turns for run in self.runs if run.turns is not None), default=None)

    @property
    def rank(self) -> tuple[float, int, str]:
        number = min((run.trial for run in self.runs if run.trial is not None), default=math.inf)
        return number, self.first.time_ns, self.first.run_id


def case_key(agent: str, case: str) -> str:
    return derive_id(agent, case)


def compare_trials(
    case_runs: Iterable[Deeds], reference_version: str | None
) -> Iterator[tuple[Trial, Trial, Difference]]:
    """Yields the reference trial, another trial, and how the other's writes differ."""
    trials = [trial for trial in _trials(case_runs) if all(run.complete for run in trial.runs)]
    trials.sort(key=lambda trial: trial.rank)
    reference = next((trial for trial in trials if trial.first.version == reference_version), None)
    for trial in trials:
        if reference is not None and trial is not reference:
            writes = trial.writes if trial.runs[-1].answered else None
            yield reference, trial, compare(reference.writes, writes)


def _trials(case_runs: Iterable[Deeds]) -> list[Trial]:
    """A new version that takes over in mid-conversation continues the trial, and starts none."""
    trials: dict[str, list[list[Deeds]]] = defaultdict(list)
    for run in sorted(case_runs, key=lambda run: (run.time_ns, run.run_id)):
        so_far = trials[run.conversation or run.run_id]
        open_to_it = [
            runs for runs in so_far if run.trial is None or runs[0].trial in (None, run.trial)
        ]
        same_version = [runs for runs in open_to_it if runs[0].version == run.version]
        if same_version:
            same_version[-1].append(run)
        elif open_to_it and not run.starts_afresh:
            open_to_it[-1].append(run)
        else:
            so_far.append([run])
    return [Trial(runs) for conversation in trials.values() for runs in conversation]
