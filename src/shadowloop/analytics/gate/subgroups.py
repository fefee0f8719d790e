"""Find the tools, arguments and segments in which a candidate does worse than its overall rate.

A rare tool cannot be shown to be within a limit in any useful time, and it hardly moves the overall
rate. So a subgroup is tested the other way round: it blocks a promotion while there is a sign that
it is bad.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shadowloop.analytics.gate.betting import Floats, Tally
from shadowloop.analytics.gate.conversations import Conversations
from shadowloop.analytics.gate.measures import Measure

_SUSPICION = 0.05  # The chance of luck under which a subgroup stands out.
NOISE_DEVIATIONS = 2.0
_MAX_SEGMENTS = 10  # For each limit. More would only repeat the finding.
_TILTS = np.array([0.125, 0.25, 0.5, 1, 2, 4, 8, 16])


def chance_of_luck(overall: Tally, totals: Floats, sizes: Floats) -> Floats:
    """Bound the chance that so many conversations, drawn from all, add up to so much (Chernoff)."""
    moments = np.exp(np.outer(_TILTS, overall.amounts)) @ overall.counts / overall.counts.sum()
    exponents = np.outer(sizes, np.log(moments)) - np.outer(totals, _TILTS)
    chances: Floats = np.exp(np.minimum(exponents.min(axis=1), 0))
    return chances


def stands_out(subgroup: Measure, overall: Tally, subgroups: int) -> bool:
    """Whether it is over the limit by more than luck, and the control's noise, would explain."""
    amounts = subgroup.at_worst[subgroup.counted]
    noise = 0.0 if subgroup.noise is None else subgroup.noise[subgroup.counted].sum()
    if subgroup.promote_below is None or subgroup.worst.rate <= subgroup.promote_below:
        return False
    [chance] = chance_of_luck(overall, amounts.sum(keepdims=True), np.array([len(amounts)], float))
    is_beyond_noise = amounts.sum() > NOISE_DEVIATIONS * np.sqrt(noise)
    return bool(chance * subgroups < _SUSPICION and is_beyond_noise)


def worst_segments(measure: Measure, rows: Conversations, amounts: Floats) -> Iterator[str]:
    """Yield the label values in which `amounts` are over the limit, and least likely by luck."""
    limit = measure.promote_below or measure.reject_above
    amounts = amounts * measure.counted
    if measure.totals or limit is None or not (amounts > 0).any():
        return
    over = [
        (name, total, size)
        for name, members in rows.segments.items()
        if (total := amounts[members].sum()) > limit * measure.weights[members].sum()
        and (size := measure.counted[members].sum()) < measure.counted.sum()
    ]
    if not over:
        return
    names, totals, sizes = zip(*over, strict=True)
    overall = replace(measure, at_worst=amounts).worst
    chances = chance_of_luck(overall, np.array(totals), np.array(sizes, float))
    yield from (name for _, name in sorted(zip(chances, names, strict=True))[:_MAX_SEGMENTS])


def within_segment(measure: Measure, rows: Conversations, name: str) -> Measure:
    members, weights = rows.segments[name], np.zeros(len(rows))
    weights[members] = measure.weights[members]
    return replace(measure, weights=weights, segment=name)
