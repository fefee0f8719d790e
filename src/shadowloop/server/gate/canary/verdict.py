"""The verdict on a canary, in words that lead with the harm."""

import math
from collections.abc import Iterator

import numpy as np

from shadowloop.records.errors import counted
from shadowloop.server.analytics.links import link
from shadowloop.server.gate import wording
from shadowloop.server.gate.canary.comparison import (
    EVERY_RUN,
    TOOL_ERRORS,
    CanaryTest,
    Comparison,
)
from shadowloop.server.gate.measures import SUCCESS
from shadowloop.server.gate.results import (
    ConversationCounts,
    GateResult,
    GateTarget,
    SuccessRates,
    Verdict,
)

# For each limit: what a version did, and the columns that can name the cause.
_CAUSES = {"error": "with {}", "failed_tool": "after an error of {}"}
_HARMS = {
    EVERY_RUN: ("failed", _CAUSES),
    SUCCESS: ("was labelled a failure", _CAUSES),
    "added_failures": ("ended in an error", _CAUSES),
    "added_trips": ("tripped a breaker", {"trip": "{}"}),
    "added_assertion_failures": ("broke an assertion", {"assertion": "{}"}),
    "added_refusals": ("refused or gave an empty reply", {}),
    TOOL_ERRORS: ("had a tool call fail", {"failed_tool": "{}"}),
    "more_handoffs": ("handed off", {"handoff": "by {}"}),
    "fewer_handoffs": ("did not hand off", {}),
}
_RISKS = {**wording.RISKS, TOOL_ERRORS: "more failed tool calls"}
_NO_DATA = {
    SUCCESS: "Success, because no run has a label.",
    "cost": "Cost, which is not known for both versions.",
    "latency": "Latency, which is not known for both versions.",
}
_MAX_FAILING_TO_PROMOTE = 0.9


def judge_canary(comparison: Comparison, target: GateTarget, version: str) -> GateResult:
    """Return the verdict on the live traffic of `version`, which the candidate ships as."""
    traffic, is_canary, tests = comparison.traffic, comparison.is_canary, comparison.tests
    name = version if version == target.candidate else f"{version} ({target.candidate})"
    reference = "the unversioned agent" if target.reference == "unversioned" else target.reference
    assert reference is not None
    total, settled = int(is_canary.sum()), int((is_canary & comparison.settled).sum())
    compared = int((is_canary & (comparison.matching.groups >= 0)).sum())
    is_side_by_side = 2 * comparison.matching.side_by_side > compared
    against = (
        f"{reference} over the same hours" if is_side_by_side else f"{reference}'s latest traffic"
    )
    runs = link("/runs", agent=target.agent, version=version, source="live")
    undecided = [test for test in tests if test.result.status == "undecided"]
    failing = float((traffic["failures"] > 0)[is_canary].mean())

    def findings(chosen: list[CanaryTest]) -> list[str]:
        return [_finding(test, comparison, name, reference) for test in chosen]

    verdict: Verdict = "hold"
    more = None
    if broken := comparison.broken:
        verdict = "reject"
        # The limits on errors and on success say more exactly how every run failed.
        is_said = any(test.result.name in (SUCCESS, "added_failures") for test in broken)
        reasons = findings([t for t in broken if t.result.name != EVERY_RUN or not is_said])
        reasons.append(f"That is live traffic, compared with {against}.")
        step = f"Roll back to {reference}, and see {runs}. Ship the fix under a new version name."
    elif undecided:
        risks = ", ".join(_RISKS[test.result.name] for test in undecided)
        reasons = [
            *(
                f"{text} That may be chance."
                for text in findings([t for t in undecided if t.is_over])
            ),
            f"{name} has had {counted(total, 'live conversation')}, of which {settled:,} have "
            f"settled. Against {against}, that does not yet rule out {risks}.",
        ]
        growths = [test.growth for test in undecided if test.growth]
        step = "Leave the canary running."
        if settled < total:
            step += (
                " A conversation counts towards a promotion once it has been idle for "
                f"{comparison.limits.settle_after_s:g} s (settle_after_s)."
            )
        if len(growths) == len(undecided) and (needed := settled * max(growths)) > total:
            more = math.ceil(needed - total)
            step += f" It needs about {counted(more, 'more conversation')}."
    elif failing > _MAX_FAILING_TO_PROMOTE:
        reasons = [f"{name} failed in {failing:.0%} of its conversations, much as {reference} did."]
        step = f"Look for a cause that both versions share: see {runs}."
    else:
        verdict, step = "promote", None
        reasons = [
            f"{name} met every limit in {counted(settled, 'live conversation')}, compared with "
            f"{against}."
        ]
    return GateResult(
        verdict=verdict,
        reasons=reasons,
        subject=target,
        version=version,
        not_checked=list(_not_checked(comparison, reference)),
        next_step=step,
        more_conversations=more,
        more_runs=more and math.ceil(more * traffic["runs"][is_canary].mean()),
        conversations=ConversationCounts(
            settled=settled, waiting=total - settled, compared=compared, evidence=compared
        ),
        success=_success_rates(comparison),
        limits=[test.result for test in tests],
    )


def _finding(test: CanaryTest, comparison: Comparison, name: str, reference: str) -> str:
    """Return what the canary did and how often, beside the reference."""
    limit, traffic = test.result.name, comparison.traffic
    if (ratio := test.result.total_ratio) is not None:
        return wording.ratio_finding(limit, ratio, name, reference)
    is_known = ~np.isnan(test.values)
    own, other = comparison.is_canary & is_known, ~comparison.is_canary & is_known
    sizes = traffic["runs"] if traffic.is_interleaved else np.ones(len(is_known))

    def count(rows: np.ndarray) -> str:
        return f"{(test.values * sizes)[rows].sum():,.0f} of {sizes[rows].sum():,.0f}"

    action, causes = _HARMS[limit]
    named = " ".join(
        phrase.format(wording.name_of(cause))
        for column, phrase in causes.items()
        if (cause := traffic.commonest(column, own & (test.values > 0)))
    )
    unit = "runs" if traffic.is_interleaved else "conversations"
    harm = f"{name} {action} in {count(own)} live {unit}{named and f', most often {named}'}"
    if limit == SUCCESS and np.isnan(traffic["success"][~comparison.is_canary]).all():
        return f"{harm}; {reference} has no labels."
    if limit == SUCCESS and comparison.lacks_comparable_labels:
        return f"{harm}."
    return f"{harm}; {reference} {'was' if limit == SUCCESS else 'did'} in {count(other)}."


def _not_checked(comparison: Comparison, reference: str) -> Iterator[str]:
    for test in comparison.tests:
        if test.result.status == "no_data":
            yield _NO_DATA[test.result.name]
    if comparison.lacks_comparable_labels:
        yield f"Any loss of success but a very large one, because {reference} labelled no success."


def _success_rates(comparison: Comparison) -> SuccessRates | None:
    success, is_canary = comparison.traffic["success"], comparison.is_canary
    own, other = (success[side & ~np.isnan(success)] for side in (is_canary, ~is_canary))
    if not (len(own) and other.any()) or comparison.has_only_complaints:
        return None
    return SuccessRates(
        conversations=len(own), candidate=float(own.mean()), reference=float(other.mean())
    )
