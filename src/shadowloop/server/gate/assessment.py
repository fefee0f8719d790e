"""The tests and counts that a verdict rests on, and the blockers of a promotion."""

from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from shadowloop.records.errors import counted, duration
from shadowloop.records.runs import SIDE_EFFECT_RULES
from shadowloop.rules.comparison.arguments import matches
from shadowloop.server.comparison.decisions import PROSE, REPLIES, UNJUDGED, Aspect
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.evidence import Flags, GateEvidence, Indices
from shadowloop.server.gate.limits import LimitTest, limit_tests
from shadowloop.server.gate.measures import WRITES, Measures
from shadowloop.server.gate.results import ConversationCounts, ReviewCounts, SuccessRates
from shadowloop.server.gate.reviews import Reviews
from shadowloop.server.gate.wording import RISKS, by_rule, name_of, review_link
from shadowloop.server.stats.betting import BettingTest, is_above

_EXCUSING_VERDICTS = ("candidate", "both_fine")


_EVIDENCE_NAMES = {"writes": "a write", "calls": "a tool call", "replies": "a reply"}
# Noise goes both ways, so a control that leans one way by more than this is not the reference. The
# margin is wide where the recorded choice decides which steps come next.
_MAX_ONE_SIDED_CONTROL = {
    "added_refusals": 0.05,
    "added_cut_replies": 0.05,
    "missed_writes": 0.4,
    "extra_writes": 0.4,
}


class Blocker(NamedTuple):
    """A reason other than a limit not to promote, such as low coverage, and its remedy."""

    reason: str
    next_step: str


class Assessment:
    """Everything that the verdict rests on at one moment, each part computed when first needed."""

    def __init__(self, evidence: GateEvidence, limits: GateLimits, now_s: float) -> None:
        self.evidence = evidence
        self.limits = limits
        self.now_s = now_s
        self.settled = evidence.conversations.first(evidence.count_settled(limits, now_s))
        self.measures = Measures(evidence, self.settled, limits)
        self.reviews = Reviews(self.settled, limits)

    @cached_property
    def tests(self) -> list[LimitTest]:
        """The test of each limit that is switched on."""
        return limit_tests(self.measures, self.settled, self.reviews, self.limits.alpha)

    @cached_property
    def blockers(self) -> list[Blocker]:
        """What prevents a promotion whatever the limits say, the most serious first."""
        return list(_find_blockers(self))

    @cached_property
    def overdue(self) -> int:
        """How many conversations count as settled only because the wait for them ran out."""
        return int(self.evidence.is_open(self.limits, self.now_s)[: len(self.settled)].sum())

    @cached_property
    def new_write_tools(self) -> dict[str, Flags]:
        """Each write tool that only the candidate uses, with the conversations in which it does.

        A review excuses a conversation, and so does succeeding where the reference failed. This
        needs no statistics, so conversations that have not settled count too.
        """
        rows = self.evidence.conversations
        is_excused = rows.has_text("review", *_EXCUSING_VERDICTS)
        new_tools = {}
        for aspect in rows.aspects:
            tool = aspect.tool
            is_known = tool in self.evidence.reference_write_tools
            if aspect != Aspect("extra_writes", tool) or not tool or is_known:
                continue
            scores = rows.scores(aspect)
            # A reviewer sees only the first draw.
            unexcused = (scores.candidate_low > 0) & ~(is_excused & (scores.differs == 1))
            unexcused &= rows.success_loss != -1
            is_allowed = scores.control_low.any() or matches(tool, self.limits.new_write_tools)
            if unexcused.any() and not is_allowed:
                new_tools[tool] = unexcused
        return new_tools

    @cached_property
    def counts(self) -> ConversationCounts:
        rows, evidence = self.settled, self.evidence
        compared = rows.is_compared
        is_unknown = [
            np.isnan(rows.scores(Aspect(name)).differs) & compared
            for name in (REPLIES, PROSE, UNJUDGED)
        ]
        lacks_control = compared & ~rows.has_control
        return ConversationCounts(
            settled=len(rows),
            waiting=len(evidence.conversations) - len(rows) + len(evidence.unshadowed_began_s),
            overdue=self.overdue,
            compared=int(compared.sum()),
            evidence=int(np.ceil(self._count_evidence() - 1e-6)),
            forgiven=int(self.is_forgiven.sum()),
            unjudged_replies=int((is_unknown[0] | is_unknown[1]).sum()),
            unjudged_share=_share((np.any(is_unknown, axis=0) | ~compared).sum(), len(rows)),
            coverage=self._coverage(),
            failed_controls=(
                _share(lacks_control.sum(), compared.sum()) if evidence.has_control else None
            ),
        )

    @property
    def is_forgiven(self) -> Flags:
        """The conversations that differ, and in which the candidate succeeded more often."""
        rows = self.settled
        return self.measures.has_outcomes & (rows.success_loss < 0) & rows.flags("can_be_reviewed")

    @cached_property
    def review_counts(self) -> ReviewCounts:
        rows, reviews = self.settled, self.reviews
        reviewed = self._is_reviewable & reviews.is_reviewed
        # Where the judge left no difference, it found the two sides to be the same.
        differs = np.any([rows.scores(Aspect(test.name)).differs != 0 for test in self.tests], 0)
        judge_loss = np.where(differs, reviews.judged_loss, 0)
        judged = reviewed & ~np.isnan(judge_loss)
        control_reviewable = rows.flags("control_can_be_reviewed") & rows.has_control
        control_excused = control_reviewable & rows.has_text("control_review", *_EXCUSING_VERDICTS)
        control_not_excused = control_reviewable & rows.has_text(
            "control_review", "reference", "both_wrong"
        )
        return ReviewCounts(
            reviewable=int(self._is_reviewable.sum()),
            reviewed=int(reviewed.sum()),
            excused=int((reviewed & rows.has_text("review", *_EXCUSING_VERDICTS)).sum()),
            control_reviewable=int(control_reviewable.sum()),
            control_reviewed=int((control_excused | control_not_excused).sum()),
            control_excused=int(control_excused.sum()),
            blind=int((reviewed & rows.flags("is_blind")).sum()),
            judged=int(judged.sum()),
            judge_agreed=int((judged & (judge_loss == reviews.at_best)).sum()),
        )

    @property
    def success(self) -> SuccessRates | None:
        """Each side's success rate, or None if no conversation has both outcomes."""
        rows = self.settled
        known = rows.is_compared & ~np.isnan(rows.success_loss)
        if not known.any():
            return None
        return SuccessRates(
            conversations=int(known.sum()),
            candidate=float(rows["success"][known].mean()),
            reference=float(rows["reference_success"][known].mean()),
        )

    @cached_property
    def review_queue(self) -> tuple[Indices, Indices]:
        """The rows that wait for a review, most useful first, and the rank of every row's group.

        Within a group the order is random, so that the reviews form a random sample.
        """
        rows = self.evidence.conversations
        groups = [
            np.pad(group, (0, len(rows) - len(group))) for group in self._groups_by_usefulness()
        ]
        ranks = np.argmax([*groups, np.ones(len(rows), np.bool_)], axis=0)
        has_outcomes = ~np.isnan(rows.success_loss) & (self.limits.max_success_loss is not None)
        is_waiting = rows.flags("can_be_reviewed") & (~has_outcomes | groups[0])
        is_waiting &= ~rows.has_text("review", *_EXCUSING_VERDICTS, "reference", "both_wrong")
        waiting = np.flatnonzero(is_waiting)
        return waiting[np.lexsort((rows["shuffled"][waiting], ranks[waiting]))], ranks

    def _groups_by_usefulness(self) -> Iterator[Flags]:
        """Yield the groups of the review queue in order, each as a mask of the rows.

        A few reviews settle a suspicious write, so those come first. Then come the limits that are
        broken or undecided.
        """
        nothing = np.zeros(len(self.settled), np.bool_)

        def first_of_subgroups(*, writes: bool) -> Flags:
            selected = nothing.copy()
            for test in self.tests:
                qualities = (subgroup.quality for subgroup in test.subgroups)
                for quality in filter(None, qualities) if (test.name in WRITES) == writes else ():
                    selected[quality.first_to_review] = True
            return selected

        def reviewable_in(tests: Iterable[LimitTest]) -> Flags:
            reviewable = (test.quality.is_reviewable for test in tests if test.quality)
            return reduce(np.logical_or, reviewable, nothing)

        nothing_of_all_rows = np.zeros(len(self.evidence.conversations), np.bool_)
        yield reduce(np.logical_or, self.new_write_tools.values(), nothing_of_all_rows)
        yield first_of_subgroups(writes=True)
        yield reviewable_in(test for test in self.tests if test.status == "broken")
        yield reviewable_in(test for test in self.tests if not test.is_met_overall)
        yield first_of_subgroups(writes=False)
        yield reviewable_in(test for test in self.tests if test.status != "met")
        yield ~nothing

    @property
    def _is_reviewable(self) -> Flags:
        rows = self.settled
        return rows.is_compared & rows.flags("can_be_reviewed") & ~self.measures.has_outcomes

    def _count_evidence(self) -> float:
        rows = self.settled
        kinds = {
            "writes": rows["wrote"],
            "calls": rows.flags("called"),
            "replies": rows.flags("replies"),
        }
        counts = {kind: float(has_kind[rows.is_compared].sum()) for kind, has_kind in kinds.items()}
        chosen = self.limits.evidence
        return counts[chosen] if chosen else next(filter(None, counts.values()), 0.0)

    def _coverage(self) -> float | None:
        """Return the coverage of all steps or that of writes, whichever is lower.

        Few steps write, so nearly all steps can be judged while those that matter are missing.
        """
        rows = self.settled
        step_coverage = _share(rows["judged_steps"].sum(), rows["due_steps"].sum())
        hidden = rows.flags("hides_a_write")
        hidden_share = _share(hidden.sum(), (hidden | rows.flags("wrote")).sum()) or 0.0
        return None if step_coverage is None else min(step_coverage, 1 - hidden_share)


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _find_blockers(assessment: Assessment) -> Iterator[Blocker]:
    yield from _side_effects(assessment)
    yield from _new_write_tools(assessment)
    yield from outdated_traffic(assessment)
    yield from _unfinished_trials(assessment)
    yield from _missing_verdicts(assessment)
    yield from _lack_of_evidence(assessment)
    yield from _low_coverage(assessment)
    yield from _unreliable_control(assessment)


def blocked_side_effects(assessment: Assessment) -> str | None:
    """Return a sentence on the side effects that the sandbox blocked, if there were any."""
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
    """Yield a blocker if the reference is no longer live, or the shadow has stopped."""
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
    candidate, reference = evidence.unfinished, evidence.reference_unfinished
    if limit is not None and candidate.share - reference.share > limit:
        yield Blocker(
            f"{evidence.target.candidate} has not finished {candidate.unfinished:,} of "
            f"{counted(candidate.trials, 'trial')}, so those could not be compared.",
            "Wait for them, or find out why they hang or crash: see /runs?status=incomplete.",
        )


def _missing_verdicts(assessment: Assessment) -> Iterator[Blocker]:
    """Yield a blocker if judged assertions have no verdicts yet, or too often got none."""
    evidence, limits = assessment.evidence, assessment.limits
    rules, rows = evidence.judged_rules, assessment.settled
    if not rules or not rules.sample or limits.max_added_assertion_failures is None:
        return
    judged = int((rows.is_compared & rows.flags("has_verdicts")).sum())
    failed = int(rows.flags("has_failed_verdict").sum())
    awaited = int(evidence.awaits_verdicts.sum())
    # With `only`, there may be no traffic that the rules are meant for.
    is_due = not rules.only and not np.isnan(rows["has_verdicts"]).all()
    command = f"shadowloop judge --agent {evidence.target.agent}"
    if failed > (1 - (limits.min_coverage or 0)) * (judged + failed) or (failed and not judged):
        yield Blocker(
            f"The judge of assertions gave no trusted verdict in {failed:,} of "
            f"{counted(judged + failed, 'conversation')}.",
            f"Run `{command} --retry-failed`, which also says why.",
        )
    elif not judged and (awaited or is_due):
        yield Blocker(
            "The judged assertions have no verdict on both sides of any settled conversation yet.",
            f"Wait for `shadowloop serve`, or run `{command}`. If that judges nothing, raise the "
            "`sample` or the budget of the judged assertions.",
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
        wanted = _EVIDENCE_NAMES[limits.evidence] if limits.evidence else "a tool call or a reply"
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


def _low_coverage(assessment: Assessment) -> Iterator[Blocker]:
    counts, min_coverage = assessment.counts, assessment.limits.min_coverage
    if min_coverage is None:
        return
    if counts.coverage is not None and counts.coverage < min_coverage:
        yield Blocker(
            f"Coverage is {counts.coverage:.1%}, and min_coverage is {min_coverage:.1%}.",
            _how_to_mirror_more(assessment),
        )
    if counts.overdue > (1 - min_coverage) * counts.settled:
        yield Blocker(
            f"{counts.overdue:,} of {counted(counts.settled, 'conversation')} were still active or "
            "lacked answers after longest_wait_s, so their late writes may be unseen.",
            "Run `shadowloop shadow` to fill the gaps, or raise longest_wait_s.",
        )


def _unreliable_control(assessment: Assessment) -> Iterator[Blocker]:
    if assessment.measures.outcomes_decide:
        return
    failed, limits = assessment.counts.failed_controls, assessment.limits
    # A missing control only makes the test stricter, so one that nobody asked for does not block.
    is_wanted = assessment.evidence.control != "default"
    if is_wanted and failed and limits.max_failed_controls and failed > limits.max_failed_controls:
        yield Blocker(
            f"The control failed or is missing in {failed:.1%} of the conversations, and "
            f"max_failed_controls is {limits.max_failed_controls:.1%}.",
            "Run the control on the same cases as the candidate.",
        )
    for limit, max_imbalance in _MAX_ONE_SIDED_CONTROL.items():
        rows, aspect = assessment.settled, Aspect(limit)
        net = rows.scores(aspect).control_differs - rows.scores(aspect.opposite).control_differs
        imbalance = BettingTest.of(
            net, (rows.is_compared & rows.has_control).astype(np.float64), -1.0
        )
        if is_above(imbalance, max_imbalance, limits.alpha):
            yield Blocker(
                f"The control does not behave as the reference did: it shows {RISKS[limit]} in "
                f"{imbalance.rate:.0%} of the conversations, and would excuse the same in a "
                "candidate.",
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
