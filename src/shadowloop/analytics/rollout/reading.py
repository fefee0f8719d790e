"""What the rollout page shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shadowloop.analytics.gate.reading import assess
from shadowloop.analytics.gate.results import GateResult, GateTarget
from shadowloop.analytics.rollout.pairs import Pairs, Pattern, Selection, read_pairs
from shadowloop.analytics.rollout.queue import ReviewQueue
from shadowloop.analytics.rollout.trends import Trend, trends
from shadowloop.assembly.derived import Derived


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The verdict is on settled conversations. The rest also has those that are waited for."""

    ruling: GateResult
    to_review: int = 0
    trends: Sequence[Trend] = ()
    patterns: Sequence[Pattern] = ()
    pairs: Pairs = field(default_factory=Pairs)


def read_rollout(derived: Derived, target: GateTarget, selection: Selection, page: int) -> Rollout:
    result, assessment = assess(derived, target)
    if assessment is None:
        return Rollout(ruling=result)
    pairs = read_pairs(derived, assessment)
    return Rollout(
        ruling=result,
        to_review=len(ReviewQueue(assessment)),
        trends=trends(assessment),
        patterns=pairs.commonest_patterns(),
        pairs=pairs.select(selection, len(assessment.settled), page),
    )
