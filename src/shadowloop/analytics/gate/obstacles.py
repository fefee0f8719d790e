"""What stops a promotion however good the rates look."""

from collections.abc import Iterator, Sequence

from shadowloop.analytics.gate import wording
from shadowloop.analytics.gate.measures import Measure
from shadowloop.analytics.gate.rulings import Counts, Observed
from shadowloop.records.gate_limits import GateLimits
from shadowloop.records.words import counted


def obstacles(
    observed: Observed,
    counts: Counts,
    measures: Sequence[Measure],
    limits: GateLimits,
    now_s: float,
) -> list[str]:
    return [
        *_side_effects(observed, limits),
        *silence(observed, limits, now_s),
        *_lack_of_evidence(observed, counts, measures, limits),
        *_lack_of_verdicts(counts, limits),
        *_gaps(counts, limits),
        *_poor_control(counts, measures, limits),
    ]


def _side_effects(observed: Observed, limits: GateLimits) -> Iterator[str]:
    if limits.max_blocked_runs is not None and observed.blocked_runs > limits.max_blocked_runs:
        yield f"{wording.blocked(observed)}; see `findings`, then mend it or raise max_blocked_runs"


def silence(observed: Observed, limits: GateLimits, now_s: float) -> Iterator[str]:
    if limits.stale_after_s is not None and observed.last_shadow_s is not None:
        quiet_s = now_s - observed.last_shadow_s
        if quiet_s > limits.stale_after_s:
            yield (
                f"the shadow has gone quiet: it last answered {wording.duration(quiet_s)} ago, "
                f"and stale_after_s is {limits.stale_after_s:g}"
            )


def _lack_of_evidence(
    observed: Observed, counts: Counts, measures: Sequence[Measure], limits: GateLimits
) -> Iterator[str]:
    if not counts.settled:
        yield "no conversation has settled yet"
    elif not counts.compared:
        yield wording.not_compared(observed, counts)
    elif not counts.evidence and any(each.is_divergence for each in measures):
        yield (
            f"none of {counted(counts.compared, 'compared conversation')} has "
            f"{wording.EVIDENCE[limits.evidence]} to compare; {wording.ADVICE[limits.evidence]}"
        )
    elif not any(each.conversations and each.promote_below for each in measures):
        yield "every limit that could promote is switched off or has no data"


def _lack_of_verdicts(counts: Counts, limits: GateLimits) -> Iterator[str]:
    if limits.promote_below and counts.unjudged_replies > limits.promote_below * counts.evidence:
        yield (
            f"{wording.unjudged(counts)}; a verdict needs a shadow whose reply is not empty and "
            "the agent's judge, which `shadowloop shadow --retry-failed` asks again"
        )


def _gaps(counts: Counts, limits: GateLimits) -> Iterator[str]:
    if limits.min_coverage is None:
        return
    if counts.coverage is not None and counts.coverage < limits.min_coverage:
        yield (
            f"{wording.coverage(counts.coverage)}, and min_coverage is {limits.min_coverage:.1%}; "
            "`shadowloop report` says why steps were not mirrored"
        )
    if counts.overdue > (1 - limits.min_coverage) * counts.settled:
        yield (
            f"{counts.overdue:,} of {counted(counts.settled, 'conversation')} were still active "
            "or lacked shadows after longest_wait_s, so their late writes may be unseen"
        )


def _poor_control(counts: Counts, measures: Sequence[Measure], limits: GateLimits) -> Iterator[str]:
    failed, most = counts.failed_controls, limits.max_failed_controls
    if failed is not None and most is not None and failed > most:
        yield (
            f"the control failed or is missing in {failed:.1%} of the evidence, "
            f"and max_failed_controls is {most:.1%}; run it on the same cases as the candidate"
        )
    floor = max((each.noise_floor or 0.0 for each in measures), default=0.0)
    if limits.max_noise_floor is not None and floor > limits.max_noise_floor:
        yield (
            f"the noise floor is {floor:.1%}, too high to tell candidates apart; if an argument "
            "differs every time, list it in ignore_arguments"
        )
