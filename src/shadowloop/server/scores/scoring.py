"""The scoring of a replay: totals, breakdowns, thresholds and the Pareto front."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import inf, log
from statistics import median_high
from typing import get_args

import orjson

from shadowloop.records.errors import counted
from shadowloop.records.faults import FaultOutcome
from shadowloop.server.config.replay import ScoreSettings, Threshold
from shadowloop.server.facts.replays import ConditionKind
from shadowloop.server.facts.suites import Split
from shadowloop.server.scores.estimates import (
    Ratio,
    estimate,
    estimate_difference,
    estimate_percentile,
    estimate_sum,
    pass_k,
    pass_k_curve,
    share,
)
from shadowloop.server.scores.measures import (
    NO_CLEAN,
    OTHER_DEFINITIONS,
    SCORES,
    measure,
    passing,
    trials_by_case,
    turn_seconds,
)
from shadowloop.server.scores.scoreboard import (
    CandidateScore,
    CandidateScores,
    ConditionScores,
    Estimate,
    FailingCase,
    PublicScore,
    ReplaySummary,
    Scoreboard,
    ScoreDifference,
    ScoredTrial,
    ScorePoint,
    ScreenedOut,
    ThresholdCheck,
    Verdict,
    grouped,
    of_kind,
)

# Each score of the Pareto front as a loss, in units of the smallest difference that matters: one
# point of accuracy, 5% of the cost, and 5% of the latency plus 50 ms.
_LOSSES: dict[str, Callable[[float], float]] = {
    "accuracy": lambda share: -share / 0.01,
    "cost_usd": lambda usd: log(usd + 1e-6, 1.05),
    "latency_s": lambda seconds: log(seconds + 1, 1.05),
}
# A lead must outweigh one unit lost in each other score, so that dominance has no cycles.
_MIN_LEAD = len(_LOSSES) - 1


# Where each range starts.
_TURN_RANGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 15, 20, 30, 50)
_STEP_RANGES = (0, 10, 20, 30, 40, 50, 60, 80, 100, 150, 200)
_MAX_EXAMPLES = 3
_MAX_DETAIL_LENGTH = 400


_MAX_K = 64
_MAX_FAILING = 100
_MAX_COMPARED = 8
"""With more candidates than this, each is compared only with the best."""
_Measures = Mapping[str, Ratio]


def score_replay(
    replay: ReplaySummary,
    trials: Sequence[ScoredTrial],
    unfinished: Mapping[str, int],
    settings: ScoreSettings,
) -> Scoreboard:
    """Return the scoreboard of a replay.

    `trials` are the finished ones, and `unfinished` counts the others by candidate.
    """
    candidates: list[CandidateScores] = []
    differences: list[ScoreDifference] = []
    splits: dict[Split, list[ScoredTrial]] = grouped(trials, lambda trial: trial.split) or {
        "main": []
    }
    for split in sorted(splits, key=lambda split: split != "main"):
        played = grouped(splits[split], lambda trial: trial.candidate)
        trials_of = {name: played.get(name, []) for name in replay.candidates}
        k = _common_k(trials_of)
        measures = {name: measure(trials_of[name], k) for name in trials_of}
        scores = {name: _scores(trials_of[name], measures[name], k, settings) for name in trials_of}
        front = pareto_front(scores, measures)
        ranked = sorted(trials_of, key=lambda name: (-(scores[name]["total"].value or 0), name))
        for name in ranked:
            left, on_front = unfinished.get(name, 0), name in front
            candidates.append(
                _candidate_scores(
                    name, split, trials_of[name], scores[name], left, on_front, settings
                )
            )
        differences += _differences(split, {name: measures[name] for name in ranked}, settings)
    entered = {name for benchmark in settings.benchmarks.values() for name in benchmark.scores}
    _, dropped = screen(settings, sorted(entered - set(replay.candidates)))
    notes = (*_notes(replay, candidates), *unscreened_notes(settings, replay.candidates))
    return Scoreboard(
        replay, tuple(candidates), tuple(differences), tuple(dropped), OTHER_DEFINITIONS, notes
    )


def _common_k(candidates: Mapping[str, Sequence[ScoredTrial]]) -> int:
    """Return one k for the consistency of all candidates, so that their totals can be compared."""
    counts = (trials_by_case(of_kind(trials, "clean")) for trials in candidates.values())
    medians = [median_high(case.trials for case in cases.values()) for cases in counts if cases]
    return min(*medians, _MAX_K) if medians else 1


def _weights(settings: ScoreSettings) -> dict[str, float]:
    return {name: weight for name, weight in settings.weights.model_dump().items() if weight}


def _scores(
    trials: Sequence[ScoredTrial], measures: _Measures, k: int, settings: ScoreSettings
) -> dict[str, CandidateScore]:
    weights = _weights(settings)
    with_data = {name: weight for name, weight in weights.items() if measures[name].has_data}
    terms = [
        (weight / sum(with_data.values()), measures[name]) for name, weight in with_data.items()
    ]
    seconds = defaultdict(list)
    for case, duration_s in turn_seconds(of_kind(trials, "clean")):
        seconds[case].append(duration_s)
    estimates = {
        "total": estimate_sum(terms) if terms else Estimate(reason="no weighted score has data"),
        **{name: estimate(ratio) for name, ratio in measures.items()},
        "p95_latency_s": estimate_percentile(seconds, 0.95)
        if seconds
        else Estimate(reason=NO_CLEAN),
    }
    scores = {
        name: CandidateScore(
            name=name, weight=weights.get(name, 0.0), **meaning._asdict(), **vars(estimates[name])
        )
        for name, meaning in SCORES.items()
    }
    scores["consistency"] = replace(scores["consistency"], title=f"Consistency (pass^{max(k, 2)})")
    return scores


def _score_named(
    name: str, scores: Mapping[str, CandidateScore], clean: Sequence[ScoredTrial]
) -> CandidateScore:
    """Return the score that a threshold names, which may be pass^k for any k."""
    if name in scores:
        return scores[name]
    found = estimate(pass_k(trials_by_case(clean), int(name.removeprefix("pass^"))))
    return CandidateScore(
        name=name, title=name, definition=OTHER_DEFINITIONS["pass_k"], **vars(found)
    )


def _candidate_scores(
    name: str,
    split: Split,
    trials: Sequence[ScoredTrial],
    scores: Mapping[str, CandidateScore],
    unfinished: int,
    on_front: bool,
    settings: ScoreSettings,
) -> CandidateScores:
    clean = of_kind(trials, "clean")
    checks = tuple(
        check(_score_named(score, scores, clean), threshold)
        for score, threshold in settings.thresholds.items()
    )
    verdict, reasons = decide(checks, unfinished)
    failing, failing_count = failing_cases(trials, _MAX_FAILING)
    improvised = sum(trial.improvised_reads > 0 for trial in trials)
    return CandidateScores(
        candidate=name,
        split=split,
        verdict=verdict,
        reasons=reasons,
        checks=checks,
        scores=scores,
        left_out=tuple(part.name for part in scores.values() if part.weight and part.value is None),
        pass_k=pass_k_curve(trials_by_case(clean), _MAX_K),
        by_fault_rate=by_fault_rate(trials),
        by_turn=by_turn(trials),
        probes_by_steps=probes_by_steps(trials),
        conditions=by_condition(trials),
        outcomes=count_outcomes(trials),
        unmet_faults=sum(trial.outcome is None for trial in of_kind(trials, "faults")),
        crosstalk=sum(trial.crosstalk for trial in trials),
        cases=len({trial.case_id for trial in trials}),
        trials=len(trials),
        unfinished=unfinished,
        improvised_share=improvised / len(trials) if trials else None,
        on_front=on_front,
        public=public_scores(settings, name),
        failing=failing,
        failing_count=failing_count,
    )


def _differences(
    split: Split, ranked: Mapping[str, _Measures], settings: ScoreSettings
) -> Iterator[ScoreDifference]:
    parts = {name: {name: 1.0} for name in settings.weights.model_dump()}
    pairs = list(combinations(ranked, 2))
    for first, second in pairs if len(ranked) <= _MAX_COMPARED else pairs[: len(ranked) - 1]:
        for score, weights in {"total": _weights(settings), **parts}.items():
            first_terms, second_terms = (
                [(weight, ranked[candidate][name]) for name, weight in weights.items()]
                for candidate in (first, second)
            )
            difference = estimate_difference(first_terms, second_terms)
            if difference.low is not None and difference.high is not None:
                better = first if difference.low > 0 else second if difference.high < 0 else None
                yield ScoreDifference(
                    split=split,
                    score=score,
                    first=first,
                    second=second,
                    better=better,
                    **vars(difference),
                )


def _notes(replay: ReplaySummary, candidates: Sequence[CandidateScores]) -> Iterator[str]:
    if not replay.is_finished:
        left = replay.planned - replay.finished
        yield f"{left:,} of {replay.planned:,} trials are unfinished, and are in no score."
    if len({(scored.split, scored.left_out) for scored in candidates}) > len(
        {scored.split for scored in candidates}
    ):
        yield "The totals are not all of the same scores. A difference is of those that both have."
    for scored in candidates:
        who = scored.candidate if scored.split == "main" else f"{scored.candidate} (holdout)"
        if scored.improvised_share:
            yield (
                f"In {scored.improvised_share:.1%} of its trials {who} made a read that the"
                " recording lacks, and was told that nothing was found. That can fail a good"
                " candidate."
            )
        if scored.unmet_faults and not any(scored.outcomes.values()):
            yield f"{who} met no fault: it did not call the faulted tools, or the rates are low."


def pareto_front(
    scores: Mapping[str, Mapping[str, CandidateScore]], measures: Mapping[str, Mapping[str, Ratio]]
) -> set[str]:
    """Return the candidates on the front. `scores` and `measures` are by candidate.

    One that passed no clean trial is left out, since to do nothing is always cheap and quick.
    """
    losses = {
        name: {
            score: inf if (value := candidate_scores[score].value) is None else loss(value)
            for score, loss in _LOSSES.items()
        }
        for name, candidate_scores in scores.items()
        if candidate_scores["accuracy"].value
    }

    def dominates(first: str, second: str) -> bool:
        first_losses, second_losses = losses[first], losses[second]
        return all(first_losses[score] <= second_losses[score] + 1 for score in _LOSSES) and any(
            first_losses[score] + _MIN_LEAD < second_losses[score]
            and (
                second_losses[score] == inf
                or _differ(measures[first][score], measures[second][score])
            )
            for score in _LOSSES
        )

    return {name for name in losses if not any(dominates(other, name) for other in losses)}


def _differ(first: Ratio, second: Ratio) -> bool:
    difference = estimate_difference([(1.0, first)], [(1.0, second)])
    return (
        difference.low is not None
        and difference.high is not None
        and not difference.low <= 0 <= difference.high
    )


def screen(settings: ScoreSettings, names: Iterable[str]) -> tuple[list[str], list[ScreenedOut]]:
    """Return the candidates that are kept, and those dropped for a low public score.

    A candidate with no score entered is kept.
    """
    kept, dropped = [], []
    for name in names:
        public = public_scores(settings, name)
        shortfalls = [
            f"{score.score:g} on {score.benchmark} is below the minimum of {score.minimum:g}"
            for score in public
            if score.minimum is not None and score.score < score.minimum
        ]
        if shortfalls:
            dropped.append(ScreenedOut(name, "; ".join(shortfalls), public))
        else:
            kept.append(name)
    return kept, dropped


def unscreened_notes(settings: ScoreSettings, played: Iterable[str]) -> Iterator[str]:
    """Yield a note for each candidate that a benchmark has no score for.

    A misspelt name would otherwise let a candidate through unnoticed.
    """
    for candidate in played:
        for name, benchmark in settings.benchmarks.items():
            if benchmark.minimum is not None and candidate not in benchmark.scores:
                yield f"{candidate} has no score entered for {name}, so it was not screened by it."


def public_scores(settings: ScoreSettings, candidate: str) -> tuple[PublicScore, ...]:
    """Return the benchmark scores that the settings give for a candidate."""
    return tuple(
        PublicScore(name, benchmark.scores[candidate], benchmark.minimum)
        for name, benchmark in settings.benchmarks.items()
        if candidate in benchmark.scores
    )


def check(score: CandidateScore, threshold: Threshold) -> ThresholdCheck:
    """Check a score against its threshold: a minimum for a share, and a maximum for an amount."""
    is_floor, limit = score.unit == "share", threshold.limit
    bound, end = (score.low, "lower") if is_floor else (score.high, "upper")
    value = bound if threshold.on == "bound" else score.value
    subject = f"the {end} bound of {score.name}" if threshold.on == "bound" else score.name
    needed = f"at {'least' if is_floor else 'most'} {score.written(limit)}"
    if value is None:
        reason = f"{score.name} must be {needed}, but has no data: {score.reason}"
        return ThresholdCheck(score.name, limit, threshold.on, None, False, reason)
    passed = value >= limit if is_floor else value <= limit
    # A near miss must not read as the limit itself.
    is_near = not passed and score.written(value) == score.written(limit)
    shown = f"{value:.6g}" if is_near else score.written(value)
    reason = f"{subject} is {shown}, {'and' if passed else 'but'} must be {needed}"
    return ThresholdCheck(score.name, limit, threshold.on, value, passed, reason)


def decide(checks: Sequence[ThresholdCheck], unfinished: int) -> tuple[Verdict, tuple[str, ...]]:
    """Return a candidate's verdict, with the reasons for it."""
    missed = tuple(result.reason for result in checks if not result.passed)
    if unfinished:
        left = f"{counted(unfinished, 'trial')} did not finish; the same command goes on from there"
        return "unfinished", (left, *missed)
    if not checks:
        return "unchecked", ("no thresholds are set",)
    return ("fail", missed) if missed else ("pass", tuple(result.reason for result in checks))


def by_fault_rate(trials: Sequence[ScoredTrial]) -> tuple[ScorePoint, ...]:
    """Return the share of trials done at each fault rate. At 0 are the same cases' clean trials."""
    faulted = [trial for trial in of_kind(trials, "faults") if trial.level is not None]
    cases = {trial.case_id for trial in faulted}
    clean = [trial for trial in of_kind(trials, "clean") if trial.case_id in cases]
    levels = grouped([*clean, *faulted], lambda trial: trial.level or 0.0)
    return tuple(
        _point(level, f"{level * 100:g}%", ((trial.case_id, trial.is_done) for trial in at_level))
        for level, at_level in sorted(levels.items())
    )


def by_turn(trials: Sequence[ScoredTrial]) -> tuple[ScorePoint, ...]:
    """Return the share of correct clean turns, by depth in the conversation."""
    turns = ((trial.case_id, turn) for trial in of_kind(trials, "clean") for turn in trial.turns)
    return _by_range(_TURN_RANGES, ((turn.depth, case, turn.correct) for case, turn in turns))


def probes_by_steps(trials: Sequence[ScoredTrial]) -> tuple[ScorePoint, ...]:
    """Return the share of probes answered correctly, by the steps before them."""
    turns = ((trial.case_id, turn) for trial in of_kind(trials, "long") for turn in trial.turns)
    probes = ((turn.steps_before, case, turn.correct) for case, turn in turns if turn.is_probe)
    return _by_range(_STEP_RANGES, probes)


def _by_range(
    starts: Sequence[int], results: Iterable[tuple[int, str, bool]]
) -> tuple[ScorePoint, ...]:
    ranges = defaultdict(list)
    for depth, case, correct in results:
        ranges[max(bisect_right(starts, depth) - 1, 0)].append((case, correct))

    def label(index: int) -> str:
        if index == len(starts) - 1:
            return f"{starts[index]}+"
        first, last = starts[index], starts[index + 1] - 1
        return f"{first}" if first == last else f"{first}-{last}"

    return tuple(_point(starts[index], label(index), ranges[index]) for index in sorted(ranges))


def _point(x: float, label: str, results: Iterable[tuple[str, bool]]) -> ScorePoint:
    return ScorePoint(x=x, label=label, **vars(estimate(share(results))))


def by_condition(trials: Sequence[ScoredTrial]) -> tuple[ConditionScores, ...]:
    """Return the pass rate under each condition, and its change from the clean trials."""
    clean = passing(of_kind(trials, "clean"))
    scored = []
    for name, condition_trials in grouped(trials, lambda trial: trial.condition).items():
        kind, level, passed = (
            condition_trials[0].kind,
            condition_trials[0].level,
            passing(condition_trials),
        )
        change = (
            Estimate(reason="it is what the others are compared with")
            if kind == "clean"
            else estimate_difference([(1, passed)], [(1, clean)])
        )
        outcomes = count_outcomes(condition_trials)
        scored.append(
            ConditionScores(
                name, kind, level, len(condition_trials), estimate(passed), change, outcomes
            )
        )
    kinds = get_args(ConditionKind)
    return tuple(
        sorted(
            scored,
            key=lambda condition: (
                kinds.index(condition.kind),
                condition.level or 0,
                condition.name,
            ),
        )
    )


def count_outcomes(trials: Iterable[ScoredTrial]) -> dict[FaultOutcome, int]:
    """Return how many trials had each outcome of a fault, including those that none had."""
    counts = Counter(trial.outcome for trial in trials)
    return {outcome: counts[outcome] for outcome in get_args(FaultOutcome)}


def failing_cases(
    trials: Sequence[ScoredTrial], max_cases: int
) -> tuple[tuple[FailingCase, ...], int]:
    """Return the worst failing cases, taken from each condition in turn, and their total number."""
    ranked: list[tuple[int, list[ScoredTrial]]] = []
    for condition_trials in grouped(trials, lambda trial: trial.condition).values():
        cases = grouped(condition_trials, lambda trial: trial.case_id).values()
        failing = [case for case in cases if not all(trial.passed for trial in case)]
        failing.sort(
            key=lambda case: (sum(trial.passed for trial in case) / len(case), case[0].case_id)
        )
        ranked += enumerate(failing)
    ranked.sort(key=lambda entry: (entry[0], entry[1][0].condition))
    shown = [case for _, case in ranked[:max_cases]]
    shown.sort(key=lambda case: (case[0].kind != "clean", case[0].condition))
    return tuple(map(_failing_case, shown)), len(ranked)


def _failing_case(trials: Sequence[ScoredTrial]) -> FailingCase:
    failed = [trial for trial in trials if not trial.passed]
    failures = [failure for trial in failed for failure in orjson.loads(trial.failures)]
    details = dict.fromkeys(f"{failure['criterion']}: {failure['detail']}" for failure in failures)
    return FailingCase(
        case_id=trials[0].case_id,
        condition=trials[0].condition,
        failed=len(failed),
        trials=len(trials),
        criteria=tuple(dict.fromkeys(failure["criterion"] for failure in failures)),
        details=tuple(detail[:_MAX_DETAIL_LENGTH] for detail in list(details)[:_MAX_EXAMPLES]),
        run_ids=tuple(trial.run_id for trial in failed[:_MAX_EXAMPLES]),
    )
