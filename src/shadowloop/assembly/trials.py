"""Run-mode comparison within a case: trials with the reference's, and shadows with operators'."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from shadowloop.assembly.deeds import Deeds, Write
from shadowloop.assembly.pairs import (
    Move,
    Pair,
    Timing,
    first_parting,
    has_same_path,
    operators_side,
)
from shadowloop.records.config import Agent
from shadowloop.records.ids import derive_id
from shadowloop.rules.comparison import Call, compare, is_same_call

_TIMINGS: dict[int, Timing] = {1: "premature", -1: "deferred"}  # by the reference's turn less ours


@dataclass(frozen=True, slots=True)
class Trial:
    """One version's attempt at a case. It goes by the id of its first run."""

    runs: Sequence[Deeds]

    @property
    def first(self) -> Deeds:
        return self.runs[0]

    @property
    def writes(self) -> list[Call]:
        """A shadow starts each turn afresh, so a write that it makes in two of them is one."""
        by_turn: dict[object, Counter[Call]] = defaultdict(Counter)
        for run in self.runs:
            for turn, call in run.writes:
                by_turn[(run.run_id, turn) if run.mirroring else None][call] += 1
        most: Counter[Call] = Counter()
        for calls in by_turn.values():
            most |= calls
        return list(most.elements())

    @property
    def path(self) -> list[Move]:
        """Steps are counted through the trial."""
        moves, earlier_steps = [], 0
        for run in self.runs:
            moves += [move._replace(step=move.step + earlier_steps) for move in run.path]
            earlier_steps += run.steps
        return moves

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


def compare_case(runs: Sequence[Deeds], reference_version: str | None, agent: Agent) -> list[Pair]:
    trials = sorted(_trials(run for run in runs if not run.mirroring), key=lambda each: each.rank)
    complete = [trial for trial in trials if all(run.complete for run in trial.runs)]
    reference = next((each for each in complete if each.first.version == reference_version), None)
    human = next((each for each in complete if each.first.by_human), None)
    pairs = [
        _pair(reference, each, agent) for each in complete if reference and each is not reference
    ]

    shadows: dict[str, list[Deeds]] = defaultdict(list)
    for run in runs:
        if run.mirroring:
            shadows[run.mirroring.run_id].append(run)
    for trial in trials:
        own = [shadow for run in trial.runs for shadow in shadows[run.run_id]]
        pairs += _with_timing(own, trial, agent)
        if human and trial is not human:
            pairs += [_pair(human, each, agent) for each in _shadow_trials(own, trial)]
    return pairs


def _pair(reference: Trial, candidate: Trial, agent: Agent) -> Pair:
    theirs, ours = reference.writes, candidate.writes
    difference = compare(theirs, ours, agent)
    mirroring = candidate.first.mirroring
    if not all(run.answered for run in (candidate.runs if mirroring else candidate.runs[-1:])):
        difference = replace(difference, kind="failed")
    paths = reference.path, candidate.path
    has_steps = any(run.steps for run in reference.runs)  # an operator's list of actions has none
    return Pair(
        agent=reference.first.agent,
        reference=reference.first.version,
        candidate=candidate.first.version,
        mode="run",
        case_id=reference.first.case,
        reference_run_id=reference.first.run_id,
        candidate_run_id=candidate.first.run_id,
        definition=mirroring.definition if mirroring else None,
        mirrored_run_id=mirroring.run_id if mirroring else None,
        operators_side=operators_side(
            reference_is_human=reference.first.by_human, candidate_is_human=candidate.first.by_human
        ),
        one_is_a_list=any(
            side.first.by_human and not side.first.steps for side in (reference, candidate)
        ),
        turn=reference.turns,
        difference=difference,
        reference_writes=len(theirs),
        candidate_writes=len(ours),
        missed_writes=len(difference.missed),
        extra_writes=len(difference.extra),
        reference_handoff=reference.handed_off,
        candidate_handoff=candidate.handed_off,
        same_path=has_same_path(*paths),
        parts_at_step=first_parting(*paths) if has_steps and difference.kind != "same" else None,
    )


def _with_timing(shadows: Iterable[Deeds], mirrored: Trial, agent: Agent) -> Iterator[Pair]:
    recorded = [write for run in mirrored.runs for write in run.writes]
    for mirroring in (shadow.mirroring for shadow in shadows):
        if mirroring and mirroring.pair:
            timings = (
                _timing(ours, theirs, agent) for ours in mirroring.extra for theirs in recorded
            )
            yield replace(mirroring.pair, timing=next(filter(None, timings), None))


def _timing(ours: Write, theirs: Write, agent: Agent) -> Timing | None:
    if ours.turn is None or theirs.turn is None:
        return None
    timing = _TIMINGS.get(theirs.turn - ours.turn)
    return timing if timing and is_same_call(theirs.call, ours.call, agent) else None


def _shadow_trials(shadows: Iterable[Deeds], mirrored: Trial) -> Iterator[Trial]:
    """Each candidate's shadows of one trial, once it has been given all of it."""
    by_candidate = defaultdict(list)
    for shadow in shadows:
        is_control = shadow.version == mirrored.first.version
        if shadow.mirroring and shadow.mirroring.is_whole and not is_control:
            by_candidate[shadow.version, shadow.mirroring.definition].append(shadow)
    mirrorable = sum(bool(run.steps) for run in mirrored.runs)
    return (Trial(runs) for runs in by_candidate.values() if len(runs) == mirrorable)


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
