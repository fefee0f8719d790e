"""Pairs within a case: trials beside the reference's, and shadows beside an operator's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shadowloop.assembly.pairs import Pair, Timing, first_parting, has_same_path, operators_side
from shadowloop.assembly.run_summaries import RunSummary, Write
from shadowloop.assembly.trials import Trial
from shadowloop.records.config import Agent
from shadowloop.rules.comparison import compare, is_same_call

_TIMINGS: dict[int, Timing] = {1: "premature", -1: "deferred"}  # by the reference's turn less ours


def compare_case(
    trials: Sequence[Trial], runs: Sequence[RunSummary], reference_version: str | None, agent: Agent
) -> list[Pair]:
    complete = [trial for trial in trials if trial.is_complete]
    reference = next((each for each in complete if each.first.version == reference_version), None)
    human = next((each for each in complete if each.first.by_human), None)
    pairs = [
        _pair(reference, each, agent) for each in complete if reference and each is not reference
    ]
    if human and not reference and not agent.reference:
        # A deploy must not take away what is known of the versions before it.
        models = [each for each in complete if not each.first.by_human]
        pairs += [_pair(each, human, agent) for each in models[:1]]

    shadows: dict[str, list[RunSummary]] = defaultdict(list)
    for run in runs:
        if run.shadow:
            shadows[run.shadow.run_id].append(run)
    for trial in trials:
        own = [shadow for run in trial.runs for shadow in shadows[run.run_id]]
        pairs += _with_timing(own, trial, agent)
        if human and trial is not human:
            pairs += [_pair(human, each, agent) for each in _shadow_trials(own, trial)]
    return pairs


def _pair(reference: Trial, candidate: Trial, agent: Agent) -> Pair:
    theirs, ours = reference.writes, candidate.writes
    difference = compare(theirs, ours, agent)
    summary = candidate.first.shadow
    if not all(run.answered for run in (candidate.runs if summary else candidate.runs[-1:])):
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
        definition=summary.definition if summary else None,
        mirrored_run_id=summary.run_id if summary else None,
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


def _with_timing(shadows: Iterable[RunSummary], mirrored: Trial, agent: Agent) -> Iterator[Pair]:
    recorded = [write for run in mirrored.runs for write in run.writes]
    for summary in (shadow.shadow for shadow in shadows):
        if summary and summary.pair:
            timings = (
                _timing(ours, theirs, agent) for ours in summary.extra for theirs in recorded
            )
            yield replace(summary.pair, timing=next(filter(None, timings), None))


def _timing(ours: Write, theirs: Write, agent: Agent) -> Timing | None:
    if ours.turn is None or theirs.turn is None:
        return None
    timing = _TIMINGS.get(theirs.turn - ours.turn)
    return timing if timing and is_same_call(theirs.call, ours.call, agent) else None


def _shadow_trials(shadows: Iterable[RunSummary], mirrored: Trial) -> Iterator[Trial]:
    """Each candidate's shadows of one trial, once it has been given all of it."""
    by_candidate = defaultdict(list)
    for shadow in shadows:
        is_control = shadow.version == mirrored.first.version
        if shadow.shadow and shadow.shadow.is_whole and not is_control:
            by_candidate[shadow.version, shadow.shadow.definition].append(shadow)
    mirrorable = sum(bool(run.steps) for run in mirrored.runs)
    return (Trial(runs) for runs in by_candidate.values() if len(runs) == mirrorable)
