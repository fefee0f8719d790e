"""pass^k: the chance that k trials of a case all pass."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import comb
from typing import NamedTuple

from shadowloop.analytics.scores.estimates import Ratio, estimate_counted, share
from shadowloop.analytics.scores.scoreboard import Point


class Tried(NamedTuple):
    passed: int
    trials: int

    def chance(self, k: int) -> float:
        """Unbiased: the share of its sets of k trials with no failure. It needs k trials."""
        return comb(self.passed, k) / comb(self.trials, k)


def tally(results: Iterable[tuple[str, bool]]) -> dict[str, Tried]:
    counts = Counter(results)
    return {
        case: Tried(counts[case, True], counts[case, True] + counts[case, False])
        for case, _ in counts
    }


def pass_k(cases: Mapping[str, Tried], k: int) -> Ratio:
    chances = ((case, each.chance(k)) for case, each in cases.items() if each.trials >= k)
    return share(chances, f"no case has {k} finished clean trials")


def pass_k_curve(cases: Mapping[str, Tried], most: int) -> tuple[Point, ...]:
    return counted_curve(Counter(cases.values()), most)


def counted_curve(alike: Mapping[Tried, int], most: int) -> tuple[Point, ...]:
    """`alike` says how many cases came to each tally."""

    def point(k: int) -> Point:
        chances: Counter[float] = Counter()
        for each, cases in alike.items():
            if each.trials >= k:
                chances[each.chance(k)] += cases
        return Point(x=k, label=f"pass^{k}", **vars(estimate_counted(chances)))

    deepest = min(max((each.trials for each in alike), default=0), most)
    return tuple(map(point, range(1, deepest + 1)))
