"""What each case adds to each score. `definitions.py` says the same in words."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from shadowloop.analytics.scores.estimates import Ratio, amount, case_means, share
from shadowloop.analytics.scores.pass_k import Tried, pass_k, tally
from shadowloop.analytics.scores.trials import Trial, grouped, of_kind
from shadowloop.records.faults import GRACEFUL
from shadowloop.records.replays import ConditionKind

INPUT_CHANGES: tuple[ConditionKind, ...] = ("typos", "paraphrase", "persona")
NO_CLEAN = "no clean trials"
_NO_FAULTS = "no trials under faults"
_NO_LOAD = "no trials under load"


def measure(trials: Sequence[Trial], k: int) -> dict[str, Ratio]:
    """`k` is that of consistency."""
    clean, faulted, loaded = (of_kind(trials, kind) for kind in ("clean", "faults", "load"))
    probes = (
        (trial.case_id, turn.correct)
        for trial in of_kind(trials, "long")
        for turn in trial.turns
        if turn.is_probe
    )
    return {
        "accuracy": passing(clean, NO_CLEAN),
        "consistency": pass_k(tried(clean), max(k, 2)),
        "robustness": _kept(clean, of_kind(trials, *INPUT_CHANGES), "changed input"),
        **{kind: _kept(clean, of_kind(trials, kind), kind) for kind in INPUT_CHANGES},
        "tolerance": _tolerance(faulted),
        "graceful_degradation": _after_faults(
            faulted, lambda t: t.passed and t.outcome in GRACEFUL
        ),
        "recovery": _after_faults(faulted, lambda trial: trial.is_done),
        "long_sessions": share(probes, "no probes of long sessions"),
        "load": passing(loaded, _NO_LOAD),
        "isolation": share(((trial.case_id, not trial.crosstalk) for trial in loaded), _NO_LOAD),
        "slowdown": _slowdown(clean, loaded),
        "cost_usd": _cost(clean),
        "latency_s": _mean_amount(turn_seconds(clean), NO_CLEAN),
    }


def tried(trials: Iterable[Trial]) -> dict[str, Tried]:
    return tally((trial.case_id, trial.passed) for trial in trials)


def passing(trials: Iterable[Trial], reason: str = "no trials") -> Ratio:
    return share(((trial.case_id, trial.passed) for trial in trials), reason)


def turn_seconds(trials: Iterable[Trial]) -> list[tuple[str, float]]:
    return [(trial.case_id, turn.duration_s) for trial in trials for turn in trial.turns]


def _kept(clean: Sequence[Trial], changed: Sequence[Trial], change: str) -> Ratio:
    if not changed:
        return Ratio(reason=f"no trials with {change}")
    before, after = passing(clean).by_case, passing(changed).by_case
    by_case = {case: (after[case][0], before[case][0]) for case in after if case in before}
    reason = "it passed no clean trial of the same cases" if by_case else NO_CLEAN
    return Ratio(by_case, reason, highest=(1.0, 0.0))


def _tolerance(faulted: Sequence[Trial]) -> Ratio:
    at_each_rate = (
        (case, fmean(trial.is_done for trial in own))
        for (case, _), own in grouped(faulted, lambda trial: (trial.case_id, trial.level)).items()
    )
    return share(at_each_rate, _NO_FAULTS)


def _after_faults(faulted: Sequence[Trial], is_good: Callable[[Trial], bool]) -> Ratio:
    by_case = {}
    for case, own in grouped(faulted, lambda trial: trial.case_id).items():
        if exposure := sum(map(_exposure, own)):
            good = sum(trial.outcome is not None and is_good(trial) for trial in own)
            by_case[case] = (good / len(own), exposure / len(own))
    ratio = Ratio(by_case, "no trial met a fault" if faulted else _NO_FAULTS)
    # The imagined cases meet as many faults as the case that met most.
    most = max((exposure for _, exposure in by_case.values()), default=1.0)
    return replace(ratio, lowest=(0.0, most), highest=(most, most))


def _exposure(trial: Trial) -> float:
    """To shirk the task is no way round a fault: it counts by the chance that a call meets one."""
    if trial.outcome is not None:
        return 1.0
    if trial.completed:
        return 0.0
    return 1.0 if trial.level is None else min(trial.level, 1.0)


def _slowdown(clean: Sequence[Trial], loaded: Sequence[Trial]) -> Ratio:
    before, after = case_means(turn_seconds(clean)), case_means(turn_seconds(loaded))
    by_case = {case: (after[case], before[case]) for case in after if before.get(case)}
    return amount(by_case, "no clean trials of the same cases" if loaded else _NO_LOAD)


def _cost(clean: Sequence[Trial]) -> Ratio:
    priced = [(trial.case_id, trial.cost_usd) for trial in clean if trial.cost_usd is not None]
    if unpriced := len(clean) - len(priced):
        return Ratio(reason=f"no usage or no price for {unpriced:,} of {len(clean):,} clean trials")
    return _mean_amount(priced, NO_CLEAN)


def _mean_amount(values: Iterable[tuple[str, float]], reason: str) -> Ratio:
    return amount({case: (mean, 1.0) for case, mean in case_means(values).items()}, reason)
