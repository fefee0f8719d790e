"""What was observed to a ruling: a pure function of it, the limits and the time."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from shadowloop.analytics.gate import wording
from shadowloop.analytics.gate.conversations import Conversations, count_settled, is_open
from shadowloop.analytics.gate.measures import Measure, measures
from shadowloop.analytics.gate.obstacles import obstacles, silence
from shadowloop.analytics.gate.rulings import Counts, Observed, Reviews, Ruling, Success, Verdict
from shadowloop.analytics.gate.standings import Standing, Status, growth_to_verdict, standing_of
from shadowloop.records.gate_limits import GateLimits


def decide(observed: Observed, limits: GateLimits, now_s: float) -> Ruling:
    settled = observed.conversations.first(count_settled(observed.conversations, limits, now_s))
    measured = measures(settled, limits, observed.has_control)
    standings = [standing_of(each, limits.alpha, len(measured)) for each in measured]
    counts = _counts(observed, settled, limits, now_s)
    in_the_way = obstacles(observed, counts, measured, limits, now_s)
    verdict = _verdict([each.status for each in standings], is_obstructed=bool(in_the_way))

    reasons = [*_deciding(verdict, standings), *in_the_way]
    more_conversations = more_runs = None
    if verdict == "hold":
        reasons = [*in_the_way, *_deciding(verdict, standings)]
        if not in_the_way:
            more_conversations, more_runs = _still_needed(settled, measured, standings, limits)
            reasons.append(wording.outlook(more_conversations, more_runs))
    reasons += [
        warning
        for warning in wording.warnings(observed, counts)
        if not any(warning in each for each in in_the_way)
    ]
    reviews = _reviews(settled)
    reasons += wording.reviews(reviews, standings)
    success = _success(settled)
    return Ruling(
        verdict=verdict,
        reasons=[*reasons, *wording.context(observed, counts, success, standings, limits)],
        subject=observed.subject,
        more_conversations=more_conversations,
        more_runs=more_runs,
        has_control=observed.has_control,
        conversations=counts,
        reviews=reviews,
        success=success,
        limits=standings,
    )


class Decider:
    """Decides on one observation as time passes, and anew only when the time makes a difference."""

    def __init__(self, found: Observed | Ruling, limits: GateLimits, read_s: float) -> None:
        self.found = found
        self._limits = limits
        self._read_s = read_s
        self._last: tuple[object, Ruling] | None = None
        self._lock = threading.Lock()

    def holds_at(self, now_s: float) -> bool:
        return isinstance(self.found, Ruling) or self._read_s <= now_s < self.found.expires_s

    def ruling(self, now_s: float) -> Ruling:
        observed, limits = self.found, self._limits
        if isinstance(observed, Ruling):
            return observed
        settled = count_settled(observed.conversations, limits, now_s)
        overdue = int(is_open(observed.conversations, limits, now_s)[:settled].sum())
        state = (settled, overdue, *silence(observed, limits, now_s))
        with self._lock:
            if self._last is None or self._last[0] != state:
                self._last = state, decide(observed, limits, now_s)
            return self._last[1]


def _verdict(statuses: Sequence[Status], *, is_obstructed: bool) -> Verdict:
    """An obstacle hides faults and makes none, so it does not stand in the way of a rejection."""
    if "broken" in statuses:
        return "reject"
    return "hold" if is_obstructed or "undecided" in statuses else "promote"


def _deciding(verdict: Verdict, standings: Sequence[Standing]) -> list[str]:
    status = {"promote": "met", "hold": "undecided", "reject": "broken"}[verdict]
    deciding = [each for each in standings if each.status == status]
    return [wording.against_limit(each) for each in sorted(deciding, key=_worry, reverse=True)]


def _worry(standing: Standing) -> float:
    """The estimate as a multiple of its limit."""
    return (standing.estimate or 0.0) / (standing.promote_below or standing.reject_above or 1.0)


def _counts(observed: Observed, settled: Conversations, limits: GateLimits, now_s: float) -> Counts:
    is_evidence = settled.acted > 0
    evidence = int(is_evidence.sum())
    failed_controls = settled.control_unknown[is_evidence].sum()
    return Counts(
        settled=len(settled),
        waiting=len(observed.conversations) - len(settled),
        overdue=int(is_open(settled, limits, now_s).sum()),
        compared=int(settled.is_compared.sum()),
        evidence=evidence,
        forgiven=int((settled.forgiven > 0).sum()),
        unjudged_replies=int((settled.unjudged > 0).sum()),
        unjudged_share=_share(len(settled) - evidence, len(settled)),
        coverage=_coverage(settled),
        failed_controls=_share(failed_controls, evidence) if observed.has_control else None,
    )


def _reviews(settled: Conversations) -> Reviews:
    return Reviews(
        reviewable=int(np.nansum(settled.reviewable)),
        reviewed=int(np.nansum(settled.reviewed)),
        excused=int(np.nansum(settled.excused)),
        control_reviewable=int(np.nansum(settled.control_reviewable)),
        control_reviewed=int(np.nansum(settled.control_reviewed)),
        control_excused=int(np.nansum(settled.control_excused)),
        blind=int(np.nansum(settled.reviewed_blind)),
    )


def _coverage(settled: Conversations) -> float | None:
    """Few steps write, so nearly all can be judged and the ones that matter still be missing."""
    of_steps = _share(settled.judged_steps.sum(), settled.due_steps.sum())
    hidden = settled.hides_a_write
    hidden_share = _share(hidden.sum(), (hidden | (settled.acted > 0)).sum()) or 0.0
    return None if of_steps is None else min(of_steps, 1 - hidden_share)


def _success(settled: Conversations) -> Success | None:
    known = ~np.isnan(settled.success + settled.reference_success)
    if not known.any():
        return None
    return Success(
        conversations=int(known.sum()),
        candidate=float(settled.success[known].mean()),
        reference=float(settled.reference_success[known].mean()),
    )


def _still_needed(
    settled: Conversations,
    measured: Sequence[Measure],
    standings: Sequence[Standing],
    limits: GateLimits,
) -> tuple[int | None, int | None]:
    if any(each.is_overruled and each.status == "undecided" for each in standings):
        return None, None  # it takes reviews, not runs
    undecided = [
        measure
        for measure, standing in zip(measured, standings, strict=True)
        if standing.status == "undecided"
    ]
    growth = growth_to_verdict(undecided, limits.alpha, len(measured))
    if growth is None:
        return None, None
    return _roughly((growth - 1) * len(settled)), _roughly((growth - 1) * settled.runs.sum())


def _roughly(number: float) -> int:
    """Up to the next number with two significant digits."""
    unit: int = 10 ** max(len(str(math.ceil(number))) - 2, 0)
    return math.ceil(number / unit) * unit


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
