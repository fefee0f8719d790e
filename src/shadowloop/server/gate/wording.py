"""Sentences and figures that describe the gate's measures to users."""

from collections.abc import Collection, Mapping

import numpy as np

from shadowloop.records.errors import counted
from shadowloop.server.analytics.links import link
from shadowloop.server.comparison.decisions import (
    LARGER,
    MASKED,
    PROSE,
    REPLIES,
    SMALLER,
    UNJUDGED,
    Aspect,
)
from shadowloop.server.gate.measures import JUDGED, LATENCY_GRACE_S, SUCCESS, Measure
from shadowloop.server.gate.results import AsReviewed, GateTarget, LimitResult

_MAX_NAME_LENGTH = 60
_ONE_SIDED_DETAILS = ("refusal", "cut", "empty", "language", "format")
# What the candidate did, for each limit.
_ACTIONS = {
    "missed_writes": "left out or changed a write",
    "extra_writes": "added or changed a write",
    "missed_reads": "left out or changed a lookup",
    "extra_reads": "added or changed a lookup",
    "stopped_early": "replied where {reference} called a tool",
    "kept_going": "called a tool where {reference} replied",
    REPLIES: "said something different",
    PROSE: "wrote a different text in a tool call",
    "added_refusals": "refused to help",
    "added_cut_replies": "had a reply cut off",
    "more_handoffs": "added a handoff",
    "fewer_handoffs": "left out a handoff",
    "added_failures": "gave no answer",
    "added_trips": "tripped a breaker",
    "added_assertion_failures": "broke an assertion",
    JUDGED: "broke a judged rule (model-labelled)",
}
_REPLY_ACTIONS = {
    LARGER: "quoted a larger number",
    SMALLER: "quoted a smaller number",
    "number": "quoted a different number",
    "date": "gave a different date",
    "id": "named a different id",
    "field": "gave a different value in its JSON reply",
    "negation": "said the opposite",
    "language": "replied in another language",
    "format": "replied in another format",
    "refusal": _ACTIONS["added_refusals"],
    "cut": _ACTIONS["added_cut_replies"],
    "empty": "gave no reply",
}


RISKS = {
    SUCCESS: "a loss of success",
    "missed_writes": "missed writes",
    "extra_writes": "extra writes",
    "missed_reads": "missed lookups",
    "extra_reads": "extra lookups",
    "stopped_early": "stopping early",
    "kept_going": "going on too long",
    REPLIES: "different replies",
    PROSE: "different texts in tool calls",
    UNJUDGED: "steps that cannot be judged",
    "added_refusals": "more refusals",
    "added_cut_replies": "more cut-off replies",
    "more_handoffs": "more handoffs",
    "fewer_handoffs": "fewer handoffs",
    "added_failures": "more errors",
    "added_trips": "more runaway loops",
    "added_assertion_failures": "more broken assertions",
    JUDGED: "more broken judged rules",
    "cost": "a higher cost",
    "latency": "slower answers",
}
"""What each limit guards against."""


def title(limit: LimitResult) -> str:
    """Return a limit's name in words."""
    return limit.name.replace("_", " ")


def figure(limit: LimitResult, value: float | None) -> str:
    """Return one of a limit's figures as text: a ratio for cost and latency, else a percentage."""
    if value is None:
        return "-"
    if limit.name in ("cost", "latency"):
        return f"{value:.2f}x"
    is_fine_limit = value in (limit.promote_below, limit.reject_above) and value < 0.01
    return f"{100 * value:g}%" if is_fine_limit else f"{value:z.1%}"


def reviewed_range(as_reviewed: AsReviewed) -> str:
    """Return the estimate from reviews, as a range if its best and worst cases differ."""
    best, worst = f"{as_reviewed.at_best:z.1%}", f"{as_reviewed.at_worst:z.1%}"
    return best if best == worst else f"{best} to {worst}"


def name_of(name: str) -> str:
    """Return a tool's, an argument's or a label's name, cut to a length that reads well."""
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}…"


def by_rule(runs: Mapping[str, int], among: Collection[str] | None = None) -> str:
    """Return a list such as "repeat in 3 runs, cycle in 1 run", the commonest rule first."""
    chosen = sorted((rule for rule in runs if among is None or rule in among), key=runs.__getitem__)
    return ", ".join(f"{rule} in {counted(runs[rule], 'run')}" for rule in reversed(chosen))


def review_link(target: GateTarget) -> str:
    """Return the address of the candidate's review queue."""
    reference = target.reference if target.reference == "human" else None
    return link("/review", agent=target.agent, candidate=target.candidate, reference=reference)


def reference_name(target: GateTarget) -> str:
    """Return what to call the reference in a sentence."""
    names = {"human": "the operators", "unversioned": "the live agent", None: "the reference"}
    return names.get(target.reference) or str(target.reference)


def finding(measure: Measure, target: GateTarget) -> str:
    """Return what the candidate did and how often, beside the control or the reference."""
    if measure.totals:
        ratio = measure.totals[0] / measure.totals[1]
        return ratio_finding(measure.aspect.limit, ratio, target.candidate, reference_name(target))
    where = f"Where {name_of(measure.segment)}, " if measure.segment else ""
    if measure.aspect.limit == SUCCESS:
        return where + _success_finding(measure, target)
    values = measure.candidate[measure.counted]
    differing, unknown = round(float(np.nansum(values))), int(np.isnan(values).sum())
    total = counted(max(round(measure.worst.size), differing, unknown), "conversation")
    if unknown > differing:
        return where + _unknown_finding(measure.aspect, target, f"in {unknown:,} of {total}")
    sentence = (
        f"{where}{target.candidate} {_action(measure.aspect, target)} in {differing:,} of {total}"
    )
    if measure.baseline is None:
        return f"{sentence}."
    baseline_count = round(float(measure.baseline[measure.counted].sum()))
    reference = reference_name(target)
    is_one_sided = (
        measure.aspect.limit == "added_refusals" or measure.aspect.detail in _ONE_SIDED_DETAILS
    )
    if measure.noise is None or is_one_sided:
        return f"{sentence}; {reference} did in {baseline_count:,}."
    differs = "differ from each other" if target.reference == "human" else "differs from itself"
    return f"{sentence}; {reference} {differs} in {baseline_count:,}."


def _action(aspect: Aspect, target: GateTarget) -> str:
    limit, tool, argument, detail = aspect
    tool, argument = name_of(tool), name_of(argument)
    if limit == JUDGED and detail:
        return f"broke the judged rule {detail} (model-labelled)"
    if argument:
        return f"called {tool} with a {detail or 'different'} {argument}"
    if tool and limit != PROSE:
        return f"{'left out' if limit.startswith('missed') else 'added'} or changed a {tool} call"
    sentence = _REPLY_ACTIONS.get(detail, _ACTIONS[limit]) if limit == REPLIES else _ACTIONS[limit]
    return sentence.format(reference=reference_name(target))


def _unknown_finding(aspect: Aspect, target: GateTarget, where: str) -> str:
    limit, tool, argument, _ = aspect
    candidate = target.candidate
    text = f"value for {name_of(f'{tool}.{argument}')}" if argument else "text in a tool call"
    if limit in (REPLIES, PROSE):
        return (
            f"{candidate}'s {'reply' if limit == REPLIES else text} is not the one recorded "
            f"{where}, and no judge has said whether the two mean the same."
        )
    if argument:
        return f"{candidate}'s {text} is masked {where}, so it cannot be compared."
    if aspect.detail == MASKED:
        return f"{candidate}'s reply holds a masked value {where}, so it cannot be compared."
    if tool and limit == UNJUDGED:
        return f"{candidate} called {name_of(tool)} with arguments that are not on record {where}."
    what = "a step" if limit == UNJUDGED else "a write"
    return f"{candidate} could not be judged on {what} {where}."


def _success_finding(measure: Measure, target: GateTarget) -> str:
    assert measure.baseline is not None
    values, reference = (
        1 - side[measure.counted] for side in (measure.candidate, measure.baseline)
    )
    known = ~np.isnan(values)
    return (
        f"{target.candidate} succeeded in {values[known].sum():,.0f} of "
        f"{counted(int(known.sum()), 'case')}; {reference_name(target)} succeeded in "
        f"{reference[known].sum():,.0f}."
    )


def ratio_finding(name: str, ratio: float, candidate: str, reference: str) -> str:
    """Return how the candidate's cost or latency compares with the reference's."""
    if name == "cost":
        return f"{candidate} cost {ratio:.2f} times as much as {reference}."
    return (
        f"{candidate} took {ratio:.2f} times as long as {reference}, even with "
        f"{LATENCY_GRACE_S:g} s excused in each step."
    )
