"""Trials to a scoreboard."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from statistics import median_high

from shadowloop.analytics.scores import breakdowns
from shadowloop.analytics.scores.definitions import OTHERS, SCORES
from shadowloop.analytics.scores.estimates import (
    Ratio,
    estimate,
    estimate_difference,
    estimate_percentile,
    estimate_sum,
)
from shadowloop.analytics.scores.measures import NO_CLEAN, measure, tried, turn_seconds
from shadowloop.analytics.scores.pareto import pareto_front
from shadowloop.analytics.scores.pass_k import pass_k, pass_k_curve
from shadowloop.analytics.scores.scoreboard import (
    CandidateScores,
    Difference,
    Estimate,
    ReplaySummary,
    Score,
    Scoreboard,
)
from shadowloop.analytics.scores.screening import public_scores, screen, unscreened_notes
from shadowloop.analytics.scores.trials import Trial, grouped, of_kind
from shadowloop.analytics.scores.verdicts import check, decide
from shadowloop.records.score_settings import ScoreSettings
from shadowloop.records.suites import Split

_MOST_K = 64
_MOST_FAILING = 100
_MOST_COMPARED = 8  # beyond so many candidates, each is compared with the best alone
_Measures = Mapping[str, Ratio]


def score_replay(
    replay: ReplaySummary,
    trials: Sequence[Trial],
    unfinished: Mapping[str, int],
    settings: ScoreSettings,
) -> Scoreboard:
    """`trials` are the finished ones, and `unfinished` counts the others by candidate."""
    candidates: list[CandidateScores] = []
    differences: list[Difference] = []
    splits: dict[Split, list[Trial]] = grouped(trials, lambda trial: trial.split) or {"main": []}
    for split in sorted(splits, key=lambda split: split != "main"):
        played = grouped(splits[split], lambda trial: trial.candidate)
        own = {name: played.get(name, []) for name in replay.candidates}
        k = _common_k(own)
        measures = {name: measure(own[name], k) for name in own}
        scores = {name: _scores(own[name], measures[name], k, settings) for name in own}
        front = pareto_front(scores, measures)
        ranked = sorted(own, key=lambda name: (-(scores[name]["total"].value or 0), name))
        for name in ranked:
            left, on_front = unfinished.get(name, 0), name in front
            candidates.append(
                _candidate(name, split, own[name], scores[name], left, on_front, settings)
            )
        differences += _differences(split, {name: measures[name] for name in ranked}, settings)
    entered = {name for each in settings.benchmarks.values() for name in each.scores}
    _, dropped = screen(settings, sorted(entered - set(replay.candidates)))
    notes = (*_notes(replay, candidates), *unscreened_notes(settings, replay.candidates))
    return Scoreboard(replay, tuple(candidates), tuple(differences), tuple(dropped), OTHERS, notes)


def _common_k(candidates: Mapping[str, Sequence[Trial]]) -> int:
    """One k for all, so that their totals can be compared."""
    tallies = (tried(of_kind(trials, "clean")) for trials in candidates.values())
    usual = [median_high(case.trials for case in cases.values()) for cases in tallies if cases]
    return min(*usual, _MOST_K) if usual else 1


def _weights(settings: ScoreSettings) -> dict[str, float]:
    return {name: weight for name, weight in settings.weights.model_dump().items() if weight}


def _scores(
    trials: Sequence[Trial], measures: _Measures, k: int, settings: ScoreSettings
) -> dict[str, Score]:
    weights = _weights(settings)
    counted = {name: weight for name, weight in weights.items() if measures[name].has_data}
    terms = [(weight / sum(counted.values()), measures[name]) for name, weight in counted.items()]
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
        name: Score(
            name=name, weight=weights.get(name, 0.0), **meaning._asdict(), **vars(estimates[name])
        )
        for name, meaning in SCORES.items()
    }
    scores["consistency"] = replace(scores["consistency"], title=f"Consistency (pass^{max(k, 2)})")
    return scores


def _named(name: str, scores: Mapping[str, Score], clean: Sequence[Trial]) -> Score:
    if name in scores:
        return scores[name]
    found = estimate(pass_k(tried(clean), int(name.removeprefix("pass^"))))
    return Score(name=name, title=name, definition=OTHERS["pass_k"], **vars(found))


def _candidate(
    name: str,
    split: Split,
    trials: Sequence[Trial],
    scores: Mapping[str, Score],
    unfinished: int,
    on_front: bool,
    settings: ScoreSettings,
) -> CandidateScores:
    clean = of_kind(trials, "clean")
    checks = tuple(
        check(_named(score, scores, clean), threshold)
        for score, threshold in settings.thresholds.items()
    )
    verdict, reasons = decide(checks, unfinished)
    failing, failing_count = breakdowns.failing_cases(trials, _MOST_FAILING)
    improvised = sum(trial.improvised_reads > 0 for trial in trials)
    return CandidateScores(
        candidate=name,
        split=split,
        verdict=verdict,
        reasons=reasons,
        checks=checks,
        scores=scores,
        left_out=tuple(each.name for each in scores.values() if each.weight and each.value is None),
        pass_k=pass_k_curve(tried(clean), _MOST_K),
        by_fault_rate=breakdowns.by_fault_rate(trials),
        by_turn=breakdowns.by_turn(trials),
        probes_by_steps=breakdowns.probes_by_steps(trials),
        conditions=breakdowns.by_condition(trials),
        outcomes=breakdowns.count_outcomes(trials),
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
) -> Iterator[Difference]:
    parts = {name: {name: 1.0} for name in settings.weights.model_dump()}
    pairs = list(combinations(ranked, 2))
    for first, second in pairs if len(ranked) <= _MOST_COMPARED else pairs[: len(ranked) - 1]:
        for score, weights in {"total": _weights(settings), **parts}.items():
            ours, theirs = (
                [(weight, ranked[each][name]) for name, weight in weights.items()]
                for each in (first, second)
            )
            found = estimate_difference(ours, theirs)
            if found.low is not None and found.high is not None:
                better = first if found.low > 0 else second if found.high < 0 else None
                yield Difference(
                    split=split,
                    score=score,
                    first=first,
                    second=second,
                    better=better,
                    **vars(found),
                )


def _notes(replay: ReplaySummary, candidates: Sequence[CandidateScores]) -> Iterator[str]:
    if not replay.is_finished:
        left = replay.planned - replay.finished
        yield f"{left:,} of {replay.planned:,} trials are unfinished, and are in no score."
    if len({(each.split, each.left_out) for each in candidates}) > len(
        {each.split for each in candidates}
    ):
        yield "The totals are not all of the same scores. A difference is of those that both have."
    for each in candidates:
        who = each.candidate if each.split == "main" else f"{each.candidate} (holdout)"
        if each.improvised_share:
            yield (
                f"In {each.improvised_share:.1%} of its trials {who} made a read that the recording"
                " lacks, and was told that nothing was found. That can fail a good candidate."
            )
        if each.unmet_faults and not any(each.outcomes.values()):
            yield f"{who} met no fault: it did not call the faulted tools, or the rates are low."
