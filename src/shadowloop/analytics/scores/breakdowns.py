"""A candidate's trials by fault rate, depth, condition and case."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import get_args

import orjson

from shadowloop.analytics.scores.estimates import estimate, estimate_difference, share
from shadowloop.analytics.scores.measures import passing
from shadowloop.analytics.scores.scoreboard import ConditionScores, Estimate, FailingCase, Point
from shadowloop.analytics.scores.trials import Trial, grouped, of_kind
from shadowloop.records.faults import FaultOutcome
from shadowloop.records.replays import ConditionKind

# Where each range starts.
_TURNS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 15, 20, 30, 50)
_STEPS = (0, 10, 20, 30, 40, 50, 60, 80, 100, 150, 200)
_MOST_EXAMPLES = 3
_MOST_DETAIL = 400  # characters


def by_fault_rate(trials: Sequence[Trial]) -> tuple[Point, ...]:
    faulted = [trial for trial in of_kind(trials, "faults") if trial.level is not None]
    cases = {trial.case_id for trial in faulted}
    clean = [trial for trial in of_kind(trials, "clean") if trial.case_id in cases]
    levels = grouped([*clean, *faulted], lambda trial: trial.level or 0.0)
    return tuple(
        _point(level, f"{level * 100:g}%", ((trial.case_id, trial.is_done) for trial in own))
        for level, own in sorted(levels.items())
    )


def by_turn(trials: Sequence[Trial]) -> tuple[Point, ...]:
    turns = ((trial.case_id, turn) for trial in of_kind(trials, "clean") for turn in trial.turns)
    return _by_range(_TURNS, ((turn.depth, case, turn.correct) for case, turn in turns))


def probes_by_steps(trials: Sequence[Trial]) -> tuple[Point, ...]:
    turns = ((trial.case_id, turn) for trial in of_kind(trials, "long") for turn in trial.turns)
    probes = ((turn.steps_before, case, turn.correct) for case, turn in turns if turn.is_probe)
    return _by_range(_STEPS, probes)


def _by_range(starts: Sequence[int], results: Iterable[tuple[int, str, bool]]) -> tuple[Point, ...]:
    ranges = defaultdict(list)
    for depth, case, correct in results:
        ranges[max(bisect_right(starts, depth) - 1, 0)].append((case, correct))

    def label(place: int) -> str:
        if place == len(starts) - 1:
            return f"{starts[place]}+"
        first, last = starts[place], starts[place + 1] - 1
        return f"{first}" if first == last else f"{first}-{last}"

    return tuple(_point(starts[place], label(place), ranges[place]) for place in sorted(ranges))


def _point(x: float, label: str, results: Iterable[tuple[str, bool]]) -> Point:
    return Point(x=x, label=label, **vars(estimate(share(results))))


def by_condition(trials: Sequence[Trial]) -> tuple[ConditionScores, ...]:
    clean = passing(of_kind(trials, "clean"))
    scored = []
    for name, own in grouped(trials, lambda trial: trial.condition).items():
        kind, level, passed = own[0].kind, own[0].level, passing(own)
        change = (
            Estimate(reason="it is what the others are compared with")
            if kind == "clean"
            else estimate_difference([(1, passed)], [(1, clean)])
        )
        outcomes = count_outcomes(own)
        scored.append(
            ConditionScores(name, kind, level, len(own), estimate(passed), change, outcomes)
        )
    kinds = get_args(ConditionKind)
    return tuple(sorted(scored, key=lambda c: (kinds.index(c.kind), c.level or 0, c.name)))


def count_outcomes(trials: Iterable[Trial]) -> dict[FaultOutcome, int]:
    counts = Counter(trial.outcome for trial in trials)
    return {outcome: counts[outcome] for outcome in get_args(FaultOutcome)}


def failing_cases(trials: Sequence[Trial], most: int) -> tuple[tuple[FailingCase, ...], int]:
    """The worst, with each condition taking its turn, and how many there are in all."""
    ranked: list[tuple[int, list[Trial]]] = []
    for own in grouped(trials, lambda trial: trial.condition).values():
        cases = grouped(own, lambda trial: trial.case_id).values()
        failing = [case for case in cases if not all(trial.passed for trial in case)]
        failing.sort(key=lambda case: (sum(t.passed for t in case) / len(case), case[0].case_id))
        ranked += enumerate(failing)
    ranked.sort(key=lambda each: (each[0], each[1][0].condition))
    shown = [case for _, case in ranked[:most]]
    shown.sort(key=lambda case: (case[0].kind != "clean", case[0].condition))
    return tuple(map(_failing_case, shown)), len(ranked)


def _failing_case(trials: Sequence[Trial]) -> FailingCase:
    failed = [trial for trial in trials if not trial.passed]
    failures = [failure for trial in failed for failure in orjson.loads(trial.failures)]
    details = dict.fromkeys(f"{each['criterion']}: {each['detail']}" for each in failures)
    return FailingCase(
        case_id=trials[0].case_id,
        condition=trials[0].condition,
        failed=len(failed),
        trials=len(trials),
        criteria=tuple(dict.fromkeys(each["criterion"] for each in failures)),
        details=tuple(detail[:_MOST_DETAIL] for detail in list(details)[:_MOST_EXAMPLES]),
        run_ids=tuple(trial.run_id for trial in failed[:_MOST_EXAMPLES]),
    )
