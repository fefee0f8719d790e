"""The candidates that no other beats in accuracy, cost and latency together."""

from collections.abc import Callable, Mapping
from math import inf, log

from shadowloop.analytics.scores.estimates import Ratio, estimate_difference
from shadowloop.analytics.scores.scoreboard import Score

# Each as a loss, in margins: a point of accuracy, 5% of the cost, 5% of the latency plus 50 ms.
_LOSSES: dict[str, Callable[[float], float]] = {
    "accuracy": lambda share: -share / 0.01,
    "cost_usd": lambda usd: log(usd + 1e-6, 1.05),
    "latency_s": lambda seconds: log(seconds + 1, 1.05),
}
# A lead outweighs a margin lost in each of the others, so no candidates beat each other in a ring.
_LEAD = len(_LOSSES) - 1


def pareto_front(
    scores: Mapping[str, Mapping[str, Score]], measures: Mapping[str, Mapping[str, Ratio]]
) -> set[str]:
    """Return the candidates on the front. `scores` and `measures` are by candidate.

    One that passed no clean trial is left out, since to do nothing is always cheap and quick.
    """
    losses = {
        name: {
            score: inf if (value := own[score].value) is None else loss(value)
            for score, loss in _LOSSES.items()
        }
        for name, own in scores.items()
        if own["accuracy"].value
    }

    def beats(first: str, second: str) -> bool:
        ours, theirs = losses[first], losses[second]
        return all(ours[score] <= theirs[score] + 1 for score in _LOSSES) and any(
            ours[score] + _LEAD < theirs[score]
            and (theirs[score] == inf or _differ(measures[first][score], measures[second][score]))
            for score in _LOSSES
        )

    return {name for name in losses if not any(beats(other, name) for other in losses)}


def _differ(first: Ratio, second: Ratio) -> bool:
    found = estimate_difference([(1.0, first)], [(1.0, second)])
    return found.low is not None and found.high is not None and not found.low <= 0 <= found.high
