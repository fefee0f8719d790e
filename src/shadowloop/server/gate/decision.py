"""The verdict: a pure function of a candidate's evidence, the limits and the time."""

import threading

from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.assessment import Assessment, blockers, outdated_traffic
from shadowloop.server.gate.evidence import GateEvidence
from shadowloop.server.gate.explanation import Explanation
from shadowloop.server.gate.results import GateResult, Verdict


def verdict_of(assessment: Assessment) -> Verdict:
    """A blocker hides faults and makes none, so it does not stand in the way of a rejection."""
    statuses = [test.status for test in assessment.tests]
    if "broken" in statuses:
        return "reject"
    return "hold" if "undecided" in statuses or any(blockers(assessment)) else "promote"


def decide(assessment: Assessment) -> GateResult:
    verdict = verdict_of(assessment)
    explanation = Explanation(assessment, verdict, list(blockers(assessment)))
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


class GateReading:
    """One reading of the store. As time passes, it decides anew only when that changes anything."""

    def __init__(self, found: GateEvidence | GateResult, limits: GateLimits, read_s: float) -> None:
        self._found = found
        self._limits = limits
        self._read_s = read_s
        self._last: tuple[object, Assessment, GateResult] | None = None
        self._lock = threading.Lock()

    def holds_at(self, now_s: float) -> bool:
        return isinstance(self._found, GateResult) or self._read_s <= now_s < self._found.expires_s

    def at(self, now_s: float) -> tuple[GateResult, Assessment | None]:
        """Return the result, and what it rests on if there was anything to assess."""
        evidence = self._found
        if isinstance(evidence, GateResult):
            return evidence, None
        with self._lock:
            assessment = Assessment(evidence, self._limits, now_s)
            settled = len(assessment.settled)
            overdue = int(evidence.is_open(self._limits, now_s)[:settled].sum())
            state = (settled, overdue, *outdated_traffic(assessment))
            if self._last is None or self._last[0] != state:
                self._last = state, assessment, decide(assessment)
            return self._last[2], self._last[1]
