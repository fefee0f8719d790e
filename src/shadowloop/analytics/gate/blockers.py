"""What stops a promotion however good the rates look. None of it stops a rejection."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shadowloop.analytics.gate.assessment import Assessment
from shadowloop.analytics.gate.betting import Tally, is_above
from shadowloop.analytics.gate.wording import RISKS, by_rule, name_of, review_link
from shadowloop.records.rule_names import SIDE_EFFECT_RULES
from shadowloop.records.words import counted, duration
from shadowloop.rules.decisions import Aspect

_EVIDENCE = {"writes": "a write", "calls": "a tool call", "replies": "a reply"}
# Noise goes both ways. A control that leans one way by more than this is not the reference. The
# margin is wide where the recorded choice decides which steps come next.
_MAX_ONE_SIDED_CONTROL = {
    "added_refusals": 0.05,
    "added_cut_replies": 0.05,
    "missed_writes": 0.4,
    "extra_writes": 0.4,
}


class Blocker(NamedTuple):
    reason: str
    next_step: str


def blockers(assessment: Assessment) -> Iterator[Blocker]:
    """Yield them, the most serious first."""
    yield from _side_effects(assessment)
    yield from _new_write_tools(assessment)
    yield from outdated_traffic(assessment)
    yield from _unfinished_trials(assessment)
    yield from _lack_of_evidence(assessment)
    yield from _gaps(assessment)
    yield from _poor_control(assessment)


def blocked_side_effects(assessment: Assessment) -> str | None:
    rows, candidate = assessment.evidence.conversations, assessment.evidence.target.candidate
    if not (runs := int(rows["blocked_runs"].sum())):
        return None
    rules = by_rule(rows.counts_of("findings"), among=SIDE_EFFECT_RULES)
    return f"{candidate} was stopped from a side effect in {counted(runs, 'run')} ({rules})."


def _side_effects(assessment: Assessment) -> Iterator[Blocker]:
    allowed = assessment.limits.max_blocked_runs
    is_over = (
        allowed is not None and assessment.evidence.conversations["blocked_runs"].sum() > allowed
    )
    if is_over and (reason := blocked_side_effects(assessment)):
        yield Blocker(reason, "Read the `findings` view. Then mend it, or raise max_blocked_runs.")


def _new_write_tools(assessment: Assessment) -> Iterator[Blocker]:
    target, is_human = assessment.evidence.target, assessment.evidence.is_human_reference
    never = "no operator uses" if is_human else f"{target.reference} never uses"
    for tool, conversations in assessment.new_write_tools.items():
        where = counted(int(conversations.sum()), "conversation")
        yield Blocker(
            f"{target.candidate} called {name_of(tool)}, a write that {never}, in {where}.",
            "Review those conversations. If the tool is meant to be used, list it in "
            f"new_write_tools under [agents.{target.agent}.gate].",
        )


def outdated_traffic(assessment: Assessment) -> Iterator[Blocker]:
    evidence, stale_after_s = assessment.evidence, assessment.limits.stale_after_s
    target, live = evidence.target, evidence.live_versions
    if live and target.reference not in live:
        yield Blocker(
            f"{target.reference} is no longer live: the traffic goes to {live[0]}.",
            f'Remove reference = "{target.reference}" from the configuration, so that shadowing '
            "follows deploys.",
        )
    rows = evidence.conversations
    answered_s = rows["last_shadow_s"][rows.flags("is_live") & rows.flags("judged_steps")]
    quiet_s = assessment.now_s - answered_s.max() if len(answered_s) else 0
    if stale_after_s is not None and quiet_s > stale_after_s:
        yield Blocker(
            f"The shadow has gone quiet: it last answered {duration(quiet_s)} ago, and "
            f"stale_after_s is {stale_after_s:g}.",
            "Check that `shadowloop serve` is running, and that live runs reach it.",
        )


def _unfinished_trials(assessment: Assessment) -> Iterator[Blocker]:
    evidence, limit = assessment.evidence, assessment.limits.max_added_failures
    own, reference = evidence.unfinished, evidence.reference_unfinished
    if limit is not None and own.share - reference.share > limit:
        yield Blocker(
            f"{evidence.target.candidate} has not finished {own.unfinished:,} of "
            f"{counted(own.trials, 'trial')}, so those could not be compared.",
            "Wait for them, or find out why they hang or crash: see /runs?status=incomplete.",
        )


def _lack_of_evidence(assessment: Assessment) -> Iterator[Blocker]:
    counts, limits = assessment.counts, assessment.limits
    if not counts.settled:
        yield Blocker(
            "No conversation has settled yet.",
            f"Wait. A conversation counts once it has been idle for "
            f"{duration(limits.settle_after_s)} (settle_after_s) and has all its shadows.",
        )
    elif not counts.compared:
        yield Blocker(
            f"None of {counted(counts.settled, 'settled conversation')} could be compared.",
            _how_to_mirror_more(assessment),
        )
    elif not counts.evidence and not assessment.measures.outcomes_decide:
        wanted = _EVIDENCE[limits.evidence] if limits.evidence else "a tool call or a reply"
        yield Blocker(
            f"None of {counted(counts.compared, 'conversation')} has {wanted} to compare.",
            "Remove the `evidence` setting, so that whatever the agent does counts."
            if limits.evidence
            else "Run `shadowloop doctor`, which says what is not being recorded.",
        )
    elif not any(
        test.status != "no_data" and test.measure.promote_below for test in assessment.tests
    ):
        yield Blocker(
            "Every limit that could promote is switched off or has no data.",
            "Switch promote_below back on.",
        )


def _how_to_mirror_more(assessment: Assessment) -> str:
    if not assessment.evidence.budget_notes:
        return "`shadowloop report` says why steps were not mirrored."
    target = assessment.evidence.target
    return (
        "Raise the budget or wait for the next day (UTC), and run `shadowloop shadow "
        f"--agent {target.agent} --candidate {target.candidate}`."
    )


def _gaps(assessment: Assessment) -> Iterator[Blocker]:
    counts, least = assessment.counts, assessment.limits.min_coverage
    if least is None:
        return
    if counts.coverage is not None and counts.coverage < least:
        yield Blocker(
            f"Coverage is {counts.coverage:.1%}, and min_coverage is {least:.1%}.",
            _how_to_mirror_more(assessment),
        )
    if counts.overdue > (1 - least) * counts.settled:
        yield Blocker(
            f"{counts.overdue:,} of {counted(counts.settled, 'conversation')} were still active or "
            "lacked answers after longest_wait_s, so their late writes may be unseen.",
            "Run `shadowloop shadow` to fill the gaps, or raise longest_wait_s.",
        )


def _poor_control(assessment: Assessment) -> Iterator[Blocker]:
    if assessment.measures.outcomes_decide:
        return
    failed, limits = assessment.counts.failed_controls, assessment.limits
    # A missing control only makes the test stricter. One that nobody asked for should not hold it.
    is_wanted = assessment.evidence.control != "default"
    if is_wanted and failed and limits.max_failed_controls and failed > limits.max_failed_controls:
        yield Blocker(
            f"The control failed or is missing in {failed:.1%} of the conversations, and "
            f"max_failed_controls is {limits.max_failed_controls:.1%}.",
            "Run the control on the same cases as the candidate.",
        )
    for limit, most in _MAX_ONE_SIDED_CONTROL.items():
        rows, aspect = assessment.settled, Aspect(limit)
        net = rows.scores(aspect).control_differs - rows.scores(aspect.opposite).control_differs
        tally = Tally.of(net, (rows.is_compared & rows.has_control).astype(np.float64), -1.0)
        if is_above(tally, most, limits.alpha):
            yield Blocker(
                f"The control does not behave as the reference did: it shows {RISKS[limit]} in "
                f"{tally.rate:.0%} of the conversations, and would excuse the same in a candidate.",
                "Check that the control's endpoint really serves the reference's model.",
            )
            return
    for test in assessment.tests:
        floor = 0.0 if test.is_met_by_reviews else assessment.measures.noise_floor(test.measure)
        if limits.max_noise_floor is not None and floor > limits.max_noise_floor:
            yield Blocker(
                f"The noise floor of {RISKS[test.name]} is {floor:.1%}, too high to tell "
                "candidates apart.",
                f"Blind reviews at {review_link(assessment.evidence.target)} can say who is right."
                " If an argument differs every time, list it in ignore_arguments.",
            )
            return
