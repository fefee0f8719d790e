"""The gate's figures as sentences."""

from collections.abc import Iterator, Mapping, Sequence

from shadowloop.analytics.gate.rulings import Counts, Observed, Reviews, Success
from shadowloop.analytics.gate.standings import AsReviewed, Standing
from shadowloop.records.gate_limits import GateLimits
from shadowloop.records.words import counted

EVIDENCE = {"writes": "a write", "calls": "a tool call", "replies": "a judged reply"}
ADVICE = {
    "writes": 'for an agent that never writes, set evidence = "calls" or "replies"',
    "calls": 'for an agent with no tools, set evidence = "replies"',
    "replies": "replies are compared only where the agent has a judge",
}


def title(standing: Standing) -> str:
    return standing.name.replace("_", " ")


def figure(standing: Standing, value: float | None) -> str:
    if value is None:
        return "-"
    if standing.name in ("cost", "latency"):
        return f"{value:.2f}x"
    is_fine_limit = value in (standing.promote_below, standing.reject_above) and value < 0.01
    return f"{100 * value:g}%" if is_fine_limit else f"{value:z.1%}"


def against_limit(standing: Standing) -> str:
    def shown(value: float | None) -> str:
        return figure(standing, value)

    said = f"{title(standing)}: {shown(standing.estimate)}"
    if standing.noise_floor is not None:
        said += f" net of a noise floor of {standing.noise_floor:.1%}"
    if standing.total_ratio is not None:
        said += f" the reference's ({shown(standing.total_ratio)} in total)"
    said += f" in {counted(standing.conversations, 'conversation')}"
    bounds: Standing | AsReviewed = standing
    if standing.as_reviewed and standing.is_overruled:
        bounds = standing.as_reviewed
        said += f", but {reviewed_range(bounds)} as reviewed"
    if standing.status == "broken":
        low, limit = shown(bounds.low), shown(standing.reject_above)
        return f"{said}; shown to be at least {low}, above the limit of {limit}"
    if standing.promote_below is None:
        return f"{said}; not shown to be above {shown(standing.reject_above)}"
    if standing.status == "met":
        high, limit = shown(bounds.high), shown(standing.promote_below)
        return f"{said}; shown to be at most {high}, below the limit of {limit}"
    return f"{said}; not yet shown to be below the limit of {shown(standing.promote_below)}"


def reviewed_range(as_reviewed: AsReviewed) -> str:
    best, worst = f"{as_reviewed.at_best:z.1%}", f"{as_reviewed.at_worst:z.1%}"
    return best if best == worst else f"{best} to {worst}"


def reviews(counts: Reviews, standings: Sequence[Standing]) -> Iterator[str]:
    """How many there are, and what they changed."""
    done = counts.reviewed + counts.control_reviewed
    if not done:
        return
    said = (
        f"{counted(done, 'review')} ({counts.blind:,} blind): {counts.reviewed:,} of the "
        f"candidate's {counted(counts.reviewable, 'divergence')}, with {counts.excused:,} excused"
    )
    if counts.control_reviewable:
        said += (
            f", and {counts.control_reviewed:,} of the control's {counts.control_reviewable:,}, "
            f"with {counts.control_excused:,} excused"
        )
    yield said
    for each in standings:
        if each.as_reviewed:
            change = f"leaves it {each.status}"
            if each.is_overruled:
                change = f"changes it from {each.as_reviewed.status_before} to {each.status}"
            yield f"{title(each)} as reviewed: {reviewed_range(each.as_reviewed)}, which {change}"


def outlook(conversations: int | None, runs: int | None) -> str:
    if conversations is None or runs is None:
        return "at these rates more runs would not decide it: judge the differences in the report"
    more = counted(conversations, "more settled conversation")
    return f"at these rates a verdict needs about {more} ({counted(runs, 'run')})"


def blocked(observed: Observed) -> str:
    return (
        f"the candidate was stopped from a side effect in {counted(observed.blocked_runs, 'run')} "
        f"({_by_rule(observed.blocked)})"
    )


def coverage(share: float) -> str:
    return f"coverage is {share:.1%}: the rates say nothing of the steps that were not mirrored"


def not_compared(observed: Observed, counts: Counts) -> str:
    why = "the candidate's steps were skipped or are not in"
    if observed.subject.reference == "human":
        why = f"no operator's decision has their case, or {why}"
    return (
        f"{counts.settled - counts.compared:,} of {counted(counts.settled, 'settled conversation')}"
        f" could not be compared: {why}"
    )


def unjudged(counts: Counts) -> str:
    return (
        f"in {counts.unjudged_replies:,} of {counted(counts.evidence, 'conversation')} a reply has "
        "no verdict, so it counts as different for promotion and as the same for rejection"
    )


def warnings(observed: Observed, counts: Counts) -> Iterator[str]:
    """What is named even where there is too little of it to stand in the way."""
    if observed.blocked_runs:
        yield blocked(observed)
    if counts.compared < counts.settled:
        yield not_compared(observed, counts)
    if counts.coverage is not None and counts.coverage < 1:
        yield coverage(counts.coverage)
    if counts.unjudged_replies:
        yield unjudged(counts)


def duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")


def context(
    observed: Observed,
    counts: Counts,
    success: Success | None,
    standings: Sequence[Standing],
    limits: GateLimits,
) -> Iterator[str]:
    """What a reader should know whatever the verdict."""
    if observed.trips:
        yield f"the candidate tripped breaker rules: {_by_rule(observed.trips)}"
    if observed.assertions:
        yield f"the candidate broke assertions: {_by_rule(observed.assertions)}"
    if success:
        yield (
            f"the candidate succeeded in {success.candidate:.1%} and the reference in "
            f"{success.reference:.1%} of {counted(success.conversations, 'conversation')}"
        )
    if counts.forgiven:
        yield (
            f"differences in {counted(counts.forgiven, 'conversation')} are not held against the "
            "candidate, because only it succeeded"
        )
    if counts.waiting:
        yield (
            f"waiting for {counted(counts.waiting, 'conversation')}: each counts once it and all "
            f"before it are idle for {duration(limits.settle_after_s)} (the gate's "
            "settle_after_s) and have their shadows"
            + (", the control's too" if observed.has_control else "")
        )
    if not counts.compared:
        return
    if counts.evidence and counts.unjudged_share:
        yield (
            f"divergence leaves {counts.unjudged_share:.1%} of "
            f"{counted(counts.settled, 'conversation')} unjudged, for want of "
            f"{EVIDENCE[limits.evidence]} to compare"
        )
    if not observed.has_control:
        yield "there is no control, so the noise floor is taken as zero"
    if skipped := [title(each) for each in standings if each.status == "no_data"]:
        yield f"skipped for lack of data: {', '.join(skipped)}"


def _by_rule(runs: Mapping[str, int]) -> str:
    return ", ".join(f"{rule} in {counted(count, 'run')}" for rule, count in runs.items())
