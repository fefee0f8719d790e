"""What the rollout page shows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.analytics.gate.rulings import Observed, Ruling, Subject
from shadowloop.analytics.rollout.evidence import read_evidence
from shadowloop.analytics.rollout.pairs import (
    Pairs,
    Pattern,
    Selection,
    commonest_patterns,
    select_pairs,
)
from shadowloop.analytics.rollout.queue import waiting_tickets
from shadowloop.analytics.rollout.trends import Trend, trends
from shadowloop.assembly.derived import Derived


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """The ruling is on settled conversations. The rest also has those that are waited for."""

    ruling: Ruling
    to_review: int
    trends: Sequence[Trend]
    patterns: Sequence[Pattern]
    pairs: Pairs


def read_rollout(derived: Derived, subject: Subject, selection: Selection, page: int) -> Rollout:
    evidence = read_evidence(derived, subject)
    ruling = evidence.decider.ruling(time.time())
    observed, settled = evidence.decider.found, ruling.conversations.settled
    kind = derived.config.agent(subject.agent).gate.evidence
    return Rollout(
        ruling=ruling,
        to_review=len(waiting_tickets(evidence)),
        trends=(
            trends(observed, kind, evidence.began_s, settled)
            if isinstance(observed, Observed)
            else []
        ),
        patterns=commonest_patterns(evidence),
        pairs=select_pairs(evidence, selection, settled, page),
    )
