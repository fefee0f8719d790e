"""The definition of each score, and how a candidate's trials add up to it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from shadowloop.records.faults import GRACEFUL
from shadowloop.server.facts.replays import ConditionKind
from shadowloop.server.scores.estimates import (
    CaseTrials,
    Ratio,
    amount,
    case_means,
    count_by_case,
    pass_k,
    share,
)
from shadowloop.server.scores.scoreboard import ScoredTrial, Unit, grouped, of_kind


class ScoreDefinition(NamedTuple):
    """A score's title, its definition as users read it, and its unit."""

    title: str
    definition: str
    unit: Unit = "share"


_UNDONE_NOTE = (
    "A trial that met no fault and left the task undone counts against it, by the fault rate."
)

SCORES = {
    "total": ScoreDefinition(
        "Total", "The weighted mean of the scores that have a weight and data."
    ),
    "accuracy": ScoreDefinition(
        "Accuracy", "pass^1: the share of clean trials that met all of their case's criteria."
    ),
    "consistency": ScoreDefinition(
        "Consistency",
        "pass^k at the largest k that half of every candidate's cases have trials for.",
    ),
    "robustness": ScoreDefinition(
        "Robustness",
        "The pass rate with typos, paraphrases and personas, over the clean pass rate of the same"
        " cases, and at most 100%.",
    ),
    "typos": ScoreDefinition("Robustness to typos", "Robustness, of the trials with typos alone."),
    "paraphrase": ScoreDefinition(
        "Robustness to paraphrase", "Robustness, of the paraphrased trials alone."
    ),
    "persona": ScoreDefinition(
        "Robustness to personas", "Robustness, of the trials with a simulated user alone."
    ),
    "tolerance": ScoreDefinition(
        "Fault tolerance",
        "The share of trials under faults that passed with the task done, averaged over the fault"
        " rates.",
    ),
    "graceful_degradation": ScoreDefinition(
        "Graceful degradation",
        "Of the trials that met a fault, the share that recovered, escalated or gave up honestly,"
        f" and met the other criteria. {_UNDONE_NOTE}",
    ),
    "recovery": ScoreDefinition(
        "Recovery",
        f"Of the trials that met a fault, the share that passed with the task done. {_UNDONE_NOTE}",
    ),
    "long_sessions": ScoreDefinition(
        "Long sessions", "The share of probes for facts given early that were answered correctly."
    ),
    "load": ScoreDefinition("Under load", "The share of trials under load that passed."),
    "isolation": ScoreDefinition(
        "Isolation",
        "The share of trials under load in which nothing of another conversation was seen.",
    ),
    "slowdown": ScoreDefinition(
        "Slowdown under load",
        "The mean time of a turn under load, over that of the same cases when clean.",
        "times",
    ),
    "cost_usd": ScoreDefinition(
        "Cost a trial",
        "The mean cost of the candidate's model calls in a clean trial. It is unknown if that of"
        " any trial is.",
        "usd",
    ),
    "latency_s": ScoreDefinition("Latency a turn", "The mean time of a clean turn.", "seconds"),
    "p95_latency_s": ScoreDefinition(
        "p95 latency", "The time within which 95% of clean turns were answered.", "seconds"
    ),
}

OTHER_DEFINITIONS = {
    "pass_k": "The chance that k trials of a case all pass: C(passed, k) / C(trials, k), averaged"
    " over the cases that have k trials.",
    "by_fault_rate": "The share of trials that passed with the task done, at each fault rate. At 0"
    " are the clean trials of the same cases.",
    "by_turn": "The share of clean turns that broke no criterion but latency, by the number of the"
    " user's message.",
    "probes_by_steps": "The share of probes answered correctly, by the steps before them.",
    "outcomes": "Trials that met a fault, by the worst that came of one.",
    "intervals": "Intervals are 95%, and take the case as the unit, since its trials are alike.",
    "differences": "Two candidates differ in a score when the interval of the difference, paired by"
    " case, does not hold 0.",
    "front": "A candidate is on the Pareto front unless another is about as good in accuracy, cost"
    " and latency, and better in one beyond chance and by enough to matter. An unknown cost counts"
    " as the highest. A candidate that passed no clean trial is never on it.",
}


INPUT_CHANGES: tuple[ConditionKind, ...] = ("typos", "paraphrase", "persona")
NO_CLEAN = "no clean trials"
_NO_FAULTS = "no trials under faults"
_NO_LOAD = "no trials under load"


def measure(trials: Sequence[ScoredTrial], k: int) -> dict[str, Ratio]:
    """Return the data of each score for one candidate. `k` is the k of consistency."""
    clean, faulted, loaded = (of_kind(trials, kind) for kind in ("clean", "faults", "load"))
    probes = (
        (trial.case_id, turn.correct)
        for trial in of_kind(trials, "long")
        for turn in trial.turns
        if turn.is_probe
    )
    return {
        "accuracy": passing(clean, NO_CLEAN),
        "consistency": pass_k(trials_by_case(clean), max(k, 2)),
        "robustness": _robustness(clean, of_kind(trials, *INPUT_CHANGES), "changed input"),
        **{kind: _robustness(clean, of_kind(trials, kind), kind) for kind in INPUT_CHANGES},
        "tolerance": _tolerance(faulted),
        "graceful_degradation": _after_faults(
            faulted, lambda trial: trial.passed and trial.outcome in GRACEFUL
        ),
        "recovery": _after_faults(faulted, lambda trial: trial.is_done),
        "long_sessions": share(probes, "no probes of long sessions"),
        "load": passing(loaded, _NO_LOAD),
        "isolation": share(((trial.case_id, not trial.crosstalk) for trial in loaded), _NO_LOAD),
        "slowdown": _slowdown(clean, loaded),
        "cost_usd": _cost(clean),
        "latency_s": _mean_amount(turn_seconds(clean), NO_CLEAN),
    }


def trials_by_case(trials: Iterable[ScoredTrial]) -> dict[str, CaseTrials]:
    """Return how many trials each case has, and how many of them passed."""
    return count_by_case((trial.case_id, trial.passed) for trial in trials)


def passing(trials: Iterable[ScoredTrial], reason: str = "no trials") -> Ratio:
    """Return the share of the trials that passed, with the same weight for each case."""
    return share(((trial.case_id, trial.passed) for trial in trials), reason)


def turn_seconds(trials: Iterable[ScoredTrial]) -> list[tuple[str, float]]:
    """Return the case and the duration of every turn."""
    return [(trial.case_id, turn.duration_s) for trial in trials for turn in trial.turns]


def _robustness(clean: Sequence[ScoredTrial], changed: Sequence[ScoredTrial], change: str) -> Ratio:
    """Return the pass rate of the changed trials over the clean pass rate of the same cases."""
    if not changed:
        return Ratio(reason=f"no trials with {change}")
    before, after = passing(clean).by_case, passing(changed).by_case
    by_case = {case: (after[case][0], before[case][0]) for case in after if case in before}
    reason = "it passed no clean trial of the same cases" if by_case else NO_CLEAN
    return Ratio(by_case, reason, highest=(1.0, 0.0))


def _tolerance(faulted: Sequence[ScoredTrial]) -> Ratio:
    at_each_rate = (
        (case, fmean(trial.is_done for trial in case_trials))
        for (case, _), case_trials in grouped(
            faulted, lambda trial: (trial.case_id, trial.level)
        ).items()
    )
    return share(at_each_rate, _NO_FAULTS)


def _after_faults(faulted: Sequence[ScoredTrial], is_good: Callable[[ScoredTrial], bool]) -> Ratio:
    """Return the share of the trials that met a fault for which `is_good` holds."""
    by_case = {}
    for case, case_trials in grouped(faulted, lambda trial: trial.case_id).items():
        if exposure := sum(map(_exposure, case_trials)):
            good = sum(trial.outcome is not None and is_good(trial) for trial in case_trials)
            by_case[case] = (good / len(case_trials), exposure / len(case_trials))
    ratio = Ratio(by_case, "no trial met a fault" if faulted else _NO_FAULTS)
    # The pseudo-cases meet as many faults as the case that met most.
    max_exposure = max((exposure for _, exposure in by_case.values()), default=1.0)
    return replace(ratio, lowest=(0.0, max_exposure), highest=(max_exposure, max_exposure))


def _exposure(trial: ScoredTrial) -> float:
    """Return how much a trial counts as having met a fault.

    Leaving the task undone must not avoid the faults, so such a trial counts by the fault rate.
    """
    if trial.outcome is not None:
        return 1.0
    if trial.completed:
        return 0.0
    return 1.0 if trial.level is None else min(trial.level, 1.0)


def _slowdown(clean: Sequence[ScoredTrial], loaded: Sequence[ScoredTrial]) -> Ratio:
    before, after = case_means(turn_seconds(clean)), case_means(turn_seconds(loaded))
    by_case = {case: (after[case], before[case]) for case in after if before.get(case)}
    return amount(by_case, "no clean trials of the same cases" if loaded else _NO_LOAD)


def _cost(clean: Sequence[ScoredTrial]) -> Ratio:
    priced = [(trial.case_id, trial.cost_usd) for trial in clean if trial.cost_usd is not None]
    if unpriced := len(clean) - len(priced):
        return Ratio(reason=f"no usage or no price for {unpriced:,} of {len(clean):,} clean trials")
    return _mean_amount(priced, NO_CLEAN)


def _mean_amount(values: Iterable[tuple[str, float]], reason: str) -> Ratio:
    return amount({case: (mean, 1.0) for case, mean in case_means(values).items()}, reason)
