"""The verdict, as a pure function of a candidate's evidence, the limits and the time."""

import threading

from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.assessment import Assessment, outdated_traffic
from shadowloop.server.gate.evidence import GateEvidence
from shadowloop.server.gate.explanation import Explanation
from shadowloop.server.gate.results import GateResult, Verdict


def verdict_of(assessment: Assessment) -> Verdict:
    """Return "reject" if a limit is broken, "hold" if one is open or blocked, else "promote".

    A blocker can hide faults but cannot create them, so it never prevents a rejection.
    """
    statuses = [test.status for test in assessment.tests]
    if "broken" in statuses:
        return "reject"
    return "hold" if "undecided" in statuses or assessment.blockers else "promote"


def decide(assessment: Assessment) -> GateResult:
    """Return the verdict, with its explanation and figures."""
    verdict = verdict_of(assessment)
    explanation = Explanation(assessment, verdict)
    return GateResult(
        verdict=verdict,
        reasons=explanation.reasons(),
        not_checked=explanation.not_checked(),
        next_step=explanation.next_step(),
        subject=assessment.evidence.target,
        more_conversations=explanation.more_conversations,
        more_runs=explanation.more_runs,
        more_reviews=explanation.more_reviews,
        has_control=assessment.evidence.has_control,
        conversations=assessment.counts,
        reviews=assessment.review_counts,
        success=assessment.success,
        limits=[test.result() for test in assessment.tests],
    )


class GateSnapshot:
    """The evidence as it was read from the store at one moment.

    Conversations settle as time passes, even when the store does not change. `at` decides again
    only when that has changed something.
    """

    def __init__(
        self, evidence_or_hold: GateEvidence | GateResult, limits: GateLimits, read_s: float
    ) -> None:
        self._evidence_or_hold = evidence_or_hold
        self._limits = limits
        self._read_s = read_s
        self._last: tuple[object, Assessment, GateResult] | None = None
        self._lock = threading.Lock()

    def is_valid_at(self, now_s: float) -> bool:
        """Return whether the snapshot can be used at this time, if the store has not changed."""
        return (
            isinstance(self._evidence_or_hold, GateResult)
            or self._read_s <= now_s < self._evidence_or_hold.expires_s
        )

    def at(self, now_s: float) -> tuple[GateResult, Assessment | None]:
        """Return the result at this time, and its assessment if there was any evidence."""
        evidence = self._evidence_or_hold
        if isinstance(evidence, GateResult):
            return evidence, None
        with self._lock:
            assessment = Assessment(evidence, self._limits, now_s)
            state = (len(assessment.settled), assessment.overdue, *outdated_traffic(assessment))
            if self._last is None or self._last[0] != state:
                self._last = state, assessment, decide(assessment)
            return self._last[2], self._last[1]
