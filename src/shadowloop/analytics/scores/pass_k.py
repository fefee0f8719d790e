"""pass^k: the chance that k trials of a case all pass."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import comb
from typing import NamedTuple

from shadowloop.analytics.scores.estimates import Ratio, estimate, share
from shadowloop.analytics.scores.scoreboard import Point


class Tried(NamedTuple):
    passed: int
    trials: int


def tally(results: Iterable[tuple[str, bool]]) -> dict[str, Tried]:
    counts = Counter(results)
    return {
        case: Tried(counts[case, True], counts[case, True] + counts[case, False])
        for case, _ in counts
    }


def pass_k(cases: Mapping[str, Tried], k: int) -> Ratio:
    """Unbiased: the share of a case's sets of k trials with no failure. It needs k trials."""
    chances = (
        (case, comb(passed, k) / comb(trials, k))
        for case, (passed, trials) in cases.items()
        if trials >= k
    )
    return share(chances, f"no case has {k} finished clean trials")


def pass_k_curve(cases: Mapping[str, Tried], most: int) -> tuple[Point, ...]:
    deepest = min(max((each.trials for each in cases.values()), default=0), most)
    return tuple(
        Point(x=k, label=f"pass^{k}", **vars(estimate(pass_k(cases, k))))
        for k in range(1, deepest + 1)
    )
