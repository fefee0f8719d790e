"""Whether a candidate meets the thresholds."""

from collections.abc import Sequence

from shadowloop.analytics.scores.scoreboard import Check, Score, Verdict
from shadowloop.records.score_settings import Threshold
from shadowloop.records.words import counted


def check(score: Score, threshold: Threshold) -> Check:
    is_floor, limit = score.unit == "share", threshold.limit
    bound, end = (score.low, "lower") if is_floor else (score.high, "upper")
    value = bound if threshold.on == "bound" else score.value
    subject = f"the {end} bound of {score.name}" if threshold.on == "bound" else score.name
    needed = f"at {'least' if is_floor else 'most'} {score.written(limit)}"
    if value is None:
        reason = f"{score.name} must be {needed}, but has no data: {score.reason}"
        return Check(score.name, limit, threshold.on, None, False, reason)
    passed = value >= limit if is_floor else value <= limit
    # A near miss must not read as the limit itself.
    is_near = not passed and score.written(value) == score.written(limit)
    shown = f"{value:.6g}" if is_near else score.written(value)
    reason = f"{subject} is {shown}, {'and' if passed else 'but'} must be {needed}"
    return Check(score.name, limit, threshold.on, value, passed, reason)


def decide(checks: Sequence[Check], unfinished: int) -> tuple[Verdict, tuple[str, ...]]:
    missed = tuple(each.reason for each in checks if not each.passed)
    if unfinished:
        left = f"{counted(unfinished, 'trial')} did not finish; the same command goes on from there"
        return "unfinished", (left, *missed)
    if not checks:
        return "unchecked", ("no thresholds are set",)
    return ("fail", missed) if missed else ("pass", tuple(each.reason for each in checks))
