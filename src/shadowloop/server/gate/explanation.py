"""The sentences that say why a verdict was reached, what was not checked, and what to do next."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from shadowloop.records.errors import counted, duration, listed
from shadowloop.records.runs import TRIP_RULES
from shadowloop.server.analytics.links import link
from shadowloop.server.analytics.notes import left_out_note
from shadowloop.server.comparison.decisions import MASKED, PROSE, REPLIES, UNJUDGED
from shadowloop.server.facts.outcomes import NOT_SERVED
from shadowloop.server.gate import wording
from shadowloop.server.gate.assessment import Assessment, blocked_side_effects
from shadowloop.server.gate.limits import LimitTest
from shadowloop.server.gate.measures import JUDGED, SUCCESS, WRITES, Measure
from shadowloop.server.gate.results import Verdict
from shadowloop.server.gate.reviews import QualityEstimate

_MAX_FINDINGS = 4
_EXPLAINED_SHARE = 0.75
"""A narrower finding replaces a wider one if it explains this share of it."""
_MIN_TOOL_USES = 20
_MAX_FORECAST_CONVERSATIONS = 50_000
"""A rate that needs more conversations than this is, in practice, at its limit."""


class Explanation:
    """The explanation of one verdict, and a forecast of the evidence that would end a hold."""

    def __init__(self, assessment: Assessment, verdict: Verdict) -> None:
        self._assessment = assessment
        self._verdict = verdict
        self._blockers = assessment.blockers
        self._target = assessment.evidence.target
        self._reference = wording.reference_name(self._target)
        status = "broken" if verdict == "reject" else "undecided"
        self._deciding = deciding = [test for test in assessment.tests if test.status == status]
        of_concern = (test for test in deciding if verdict == "reject" or _is_of_concern(test))
        self._clearest = {test: _clearest_measure(test) for test in of_concern}
        self._of_concern = sorted(
            self._clearest, key=lambda test: _seriousness(self._clearest[test]), reverse=True
        )

    def reasons(self) -> list[str]:
        """Return the reasons for the verdict, the main one first."""
        blocking = [blocker.reason for blocker in self._blockers]
        findings = list(self._findings())[:_MAX_FINDINGS]
        if self._verdict == "promote":
            main = [self._why_promoted()]
        elif self._verdict == "reject":
            if self._is_for_difference_alone:
                findings[0] += " It is not shown to be worse until people review the differences."
            main = [*findings, *blocking]
        elif self._of_concern and self._of_concern[0].name in (SUCCESS, UNJUDGED):
            main = [findings[0], *blocking, *findings[1:]]
        else:
            main = [*blocking, *findings] or [self._too_early()]
        if self._verdict == "hold":
            main += self._assessment.evidence.budget_notes
        if left_out := self._assessment.settled.counts_of("left_out"):
            main = [*main, f"{left_out_note(self._target.candidate, left_out)}."]
        return [
            *main,
            *(
                context
                for context in self._context()
                if not any(context in reason for reason in main)
            ),
        ]

    def not_checked(self) -> list[str]:
        """Return a sentence on each thing that the evidence cannot show."""
        assessment, counts = self._assessment, self._assessment.counts
        if not counts.compared:
            return []
        sentences = [*self._missing_control(), *self._missing_judge(), *self._unchecked_judge()]
        sentences += self._coverage_gaps()
        no_data = [test.name for test in assessment.tests if test.status == "no_data"]
        topics = {
            "missed_writes": "writes",
            REPLIES: "replies",
            "cost": "cost",
            "latency": "latency",
        }
        if lacking := [topic for name, topic in topics.items() if name in no_data]:
            sentences.append(f"There is no data on {listed(lacking)}.")
        if "cost" not in no_data and assessment.limits.max_cost_ratio is not None:
            rows = assessment.settled
            is_unknown = np.isnan(rows["cost_usd"] + rows["reference_cost_usd"]) & rows.is_compared
            if unknown := int(is_unknown.sum()):
                sentences.append(f"The cost of {counted(unknown, 'conversation')} is unknown.")
        if self._target.basis == "step shadows":
            sentences.append("Step mode cannot show runaway loops. Run mode can.")
        return sentences

    def next_step(self) -> str:
        """Return what the user should do now."""
        target, reviews = self._target, self.more_reviews
        if self._verdict == "promote":
            return "Deploy it under a new version name. Shadowing then follows that version."
        queue = wording.review_link(target)
        waiting = len(self._assessment.review_queue[0])
        review = f"About {counted(reviews or 0, 'blind review')} at {queue} would tell who is right"
        review += "." if waiting >= (reviews or 0) else f"; the queue has {waiting:,} so far."
        if self._verdict == "reject":
            rollout = link("/rollout", agent=target.agent, candidate=target.candidate)
            then = review if reviews else "If you mend the candidate, its test starts again."
            return f"See the examples at {rollout}. {then}"
        options = [*self._remedies()]
        if self._blockers:
            return " ".join(options) or self._blockers[0].next_step
        has_remedy = bool(options)
        if conversations := self.more_conversations:
            more = counted(conversations, "more conversation")
            options.append(f"At these rates, about {more} would settle it.")
        elif not options:
            options.append("At these rates, more conversations alone would not settle it.")
        if reviews:
            options.append(review)
        elif not (conversations or has_remedy):
            options.append(
                f"Blind reviews at {queue} would, as more conversations come in."
                if any(test.quality for test in self._deciding)
                else "Mend the candidate, or change the limit."
            )
        return " ".join(options)

    @cached_property
    def more_conversations(self) -> int | None:
        return self._forecast(len(self._assessment.settled))

    @property
    def more_runs(self) -> int | None:
        return self._forecast(float(self._assessment.settled["runs"].sum()))

    @cached_property
    def more_reviews(self) -> int | None:
        """The most reviews that any undecided limit needs, since one review serves them all."""
        if self._verdict == "reject" and not self._is_for_difference_alone:
            return None
        is_stuck = self._verdict == "hold" and self._growth is None
        needed = [
            test.reviews_needed() for test in (self._deciding if is_stuck else self._of_concern)
        ]
        return max(filter(None, needed), default=None)

    def _forecast(self, so_far: float) -> int | None:
        return None if self._growth is None else _round_up((self._growth - 1) * so_far)

    @cached_property
    def _growth(self) -> float | None:
        """The factor by which the evidence must grow to meet all limits, or to break one."""
        if self._verdict != "hold" or self._blockers:
            return None
        to_meet = [test.growth_to_meet() for test in self._deciding]
        ends = [test.growth_to_break() for test in self._deciding]
        if None not in to_meet:
            ends.append(max(filter(None, to_meet), default=None))
        growth = min(filter(None, ends), default=math.inf)
        return (
            growth
            if (growth - 1) * len(self._assessment.settled) <= _MAX_FORECAST_CONVERSATIONS
            else None
        )

    @property
    def _is_for_difference_alone(self) -> bool:
        """Whether every broken limit is one that reviews could settle, and none has."""
        return all(test.quality and not test.is_shown_worse for test in self._deciding)

    def _findings(self) -> Iterator[str]:
        """Yield a sentence for each limit of concern, without repeats.

        A changed write, for example, counts in two limits.
        """
        claims = set()
        is_unjudged = any(test.name == UNJUDGED for test in self._of_concern)
        for test in self._of_concern:
            if is_unjudged and test.name in WRITES and not np.nansum(test.measure.candidate):
                continue  # Its writes are unknown only because their steps were not judged.
            finding = wording.finding(self._clearest[test], self._target)
            if test.name == "added_assertion_failures":
                [(rule, _)] = self._assessment.settled.counts_of("assertions").most_common(1)
                finding = finding.replace("an assertion", f"an assertion, most often {rule},", 1)
            quality = QualityEstimate.of(self._clearest[test], self._assessment.reviews)
            worse, reviewed = quality.worse_of_reviewed if quality else (0, 0)
            if worse:
                found = (
                    f"found {self._target.candidate} worse in {worse:,} of "
                    f"{counted(reviewed, 'review')}"
                )
                is_by_judge = test.contradicts_judge and not np.nansum(test.measure.candidate)
                finding = (
                    f"The judge saw no difference, but people {found}."
                    if is_by_judge
                    else f"{finding} People {found}."
                )
            elif test.judge_finds_worse and test.is_met_overall:
                finding += " The judge finds it worse where they differ (model-labelled)."
            elif self._verdict == "hold" and test.status_by_rate == "undecided":
                finding += _between_limits(test.measure)
            if (claim := finding.partition(";")[0]) not in claims:
                claims.add(claim)
                yield finding

    def _why_promoted(self) -> str:
        assessment, candidate = self._assessment, self._target.candidate
        if assessment.measures.outcomes_decide:
            return self._success()
        total = counted(assessment.counts.compared, "conversation")
        if any(test.status == "met" != test.status_by_rate for test in assessment.tests):
            reviews = counted(assessment.review_counts.reviewed, "review")
            return (
                f"{candidate} differs from {self._reference}, but {reviews} of {total} show it to "
                "be no worse."
            )
        return f"{candidate} decided as {self._reference} did, within every limit, in {total}."

    def _too_early(self) -> str:
        slowest = max(self._deciding, key=lambda test: test.growth_to_meet() or math.inf)
        total = counted(self._assessment.counts.compared, "conversation")
        so_far = "Nothing is over a limit so far, but"
        if self._assessment.measures.outcomes_decide:
            so_far = f"{self._success()} But"
        return f"{so_far} {total} cannot yet rule out {wording.RISKS[slowest.name]}."

    def _success(self) -> str:
        known = self._assessment.measures.where_outcomes_are_known()
        return wording.finding(replace(known, segment=""), self._target)

    def _remedies(self) -> Iterator[str]:
        """Yield what would end a hold that is due to things that are unknown."""
        evidence = self._assessment.evidence
        for test in self._of_concern:
            if not np.isnan(test.measure.candidate[test.measure.counted]).any():
                continue
            if test.name == SUCCESS:
                yield "Give the remaining cases an outcome on both sides, or review them."
            elif test.name == UNJUDGED and self._clearest[test].aspect.detail == MASKED:
                yield "Set SHADOWLOOP_MASK_KEY, so that masked values can be told apart."
            elif test.name == UNJUDGED and evidence.target.basis == "run shadows":
                yield (
                    "`shadowloop report` says why. For a read that was not recorded, list the "
                    "tool in live_reads."
                )
            elif test.name == UNJUDGED and evidence.target.basis == "trials":
                yield "Check that its trials run to their end, and that their content is captured."
            elif test.name == UNJUDGED:
                yield (
                    "`shadowloop report` says why. Use `only` to leave out what cannot be mirrored."
                )

    def _context(self) -> Iterator[str]:
        """Yield what a reader should know whatever the verdict."""
        assessment, candidate = self._assessment, self._target.candidate
        rows, reviews = assessment.evidence.conversations, assessment.review_counts
        if blocked := blocked_side_effects(assessment):
            yield blocked
        if assessment.measures.has_outcomes.any():
            yield self._success()
        behind = {
            test.name
            for test in assessment.tests
            if test.status != "met" and test.measure.worst.rate > 0
        }
        trips = wording.by_rule(rows.counts_of("findings"), among=TRIP_RULES)
        if trips and "added_trips" in behind:
            yield f"{candidate} tripped breaker rules: {trips}."
        if "added_assertion_failures" in behind:
            yield f"{candidate} broke assertions: {wording.by_rule(rows.counts_of('assertions'))}."
        if JUDGED in behind:
            broken = rows.counts_of("judged_rules").most_common()
            rules = ", ".join(f"{rule} in {counted(n, 'conversation')}" for rule, n in broken)
            yield f"{candidate} broke judged rules: {rules}."
        yield from self._judge_summary()
        if reviews.reviewed:
            yield (
                f"{reviews.reviewed:,} of {counted(reviews.reviewable, 'conversation')} with a "
                f"difference were reviewed ({reviews.blind:,} blind), and {candidate} was no worse "
                f"in {reviews.excused:,}."
            )
        if reviews.judged:
            yield (
                f"The judge agreed with {reviews.judge_agreed:,} of "
                f"{counted(reviews.judged, 'review')}."
            )
        qualities = [test.quality for test in self._deciding if test.quality]
        if skipped := max(
            (len(quality.sample) - quality.reviewed for quality in qualities), default=0
        ):
            yield (
                "Skipped in the review queue, and counted as worse: "
                f"{counted(skipped, 'conversation')}."
            )
        if waiting := assessment.counts.waiting:
            yield (
                f"Waiting for {counted(waiting, 'conversation')}: each counts once it and all "
                "before it have their answers and have been idle for "
                f"{duration(assessment.limits.settle_after_s)}."
            )

    def _judge_summary(self) -> Iterator[str]:
        losses = self._assessment.reviews.judged_loss
        worse, better, equal = (int((losses == value).sum()) for value in (1, -1, 0))
        if worse + better + equal:
            yield (
                f"Where they differ, the judge finds {self._target.candidate} better in "
                f"{counted(better, 'conversation')}, worse in {worse:,} and equal in {equal:,} "
                "(model-labelled)."
            )

    def _missing_control(self) -> Iterator[str]:
        assessment, evidence = self._assessment, self._assessment.evidence
        if (
            evidence.has_control
            or evidence.is_human_reference
            or assessment.measures.outcomes_decide
        ):
            return
        table = f"under [agents.{self._target.agent}]"
        if self._target.basis == "trials":
            how = f"Record a second trial of {self._reference} for each case."
        elif evidence.control == "off":
            how = f"Remove control = false {table}."
        elif self._target.basis == "run shadows":
            how = f'Add control = "module:function", the reference\'s entry, {table}.'
        else:
            how = (
                f'Add control = {{ base_url = "...", api_key_env = "..." }} {table}, '
                'control = true to ask OpenAI, or control = { api = "..." } for another provider.'
            )
            if assessment.settled.starts_with("control_problem", NOT_SERVED).any():
                how = f"The candidate's endpoint does not serve the reference's model. {how}"
        yield (
            f"There is no control, so it is not known how often {self._reference} differs from "
            f"itself. {how}"
        )

    def _missing_judge(self) -> Iterator[str]:
        assessment, agent = self._assessment, self._target.agent
        unjudged = assessment.counts.unjudged_replies
        if not unjudged or not any(test.name in (REPLIES, PROSE) for test in assessment.tests):
            return
        how = (
            f'Add judge = {{ model = "...", base_url = "...", api_key_env = "..." }} under '
            f"[agents.{agent}]."
        )
        if assessment.evidence.judge == "off":
            how = f"Remove judge = false under [agents.{agent}]."
        elif self._target.basis == "trials" and assessment.evidence.judge == "configured":
            how = f"Run `shadowloop judge --agent {agent} --retry-failed`."
        elif assessment.evidence.judge == "configured":
            how = "`shadowloop shadow --retry-failed` asks the judge again."
        yield (
            f"No judge has compared the reworded texts in {counted(unjudged, 'conversation')}. "
            f"{how}"
        )

    def _unchecked_judge(self) -> Iterator[str]:
        assessment = self._assessment
        if self._verdict != "promote" or assessment.review_counts.reviewed:
            return
        text_tests = [test for test in assessment.tests if test.name in (REPLIES, PROSE)]
        passed = [
            test.quality.is_reviewable & (test.measure.candidate == 0)
            for test in text_tests
            if test.quality
        ]
        if count := int(np.any(passed, axis=0).sum()):
            yield (
                "The judge found reworded texts to mean the same in "
                f"{counted(count, 'conversation')} "
                "(model-labelled), and no person has reviewed any."
            )

    def _coverage_gaps(self) -> Iterator[str]:
        assessment, counts = self._assessment, self._assessment.counts
        if counts.coverage is not None and counts.coverage < 1:
            yield f"Coverage is {counts.coverage:.1%}: some steps were not mirrored."
        if left_out := counts.settled - counts.compared:
            yield f"Left out for lack of answers: {counted(left_out, 'conversation')}."
        if asides := int(assessment.settled.flags("has_other_aside").sum()):
            yield (
                f"In {counted(asides, 'conversation')} it said something of its own beside a tool "
                "call, which is not compared."
            )
        used = assessment.settled.counts_of("tools")
        tools = sorted(assessment.evidence.reference_write_tools)
        seldom = [
            f"{wording.name_of(tool)} ({used[tool]})"
            for tool in tools
            if used[tool] < _MIN_TOOL_USES
        ]
        if seldom and self._verdict == "promote":
            yield f"These writes came up in few conversations: {listed(seldom)}."


def _between_limits(measure: Measure) -> str:
    lower, upper = measure.promote_below, measure.reject_above
    if lower and upper and lower < measure.best.rate <= upper:
        return (
            f" That is over the {lower:.0%} that promotes, and under the {upper:.0%} that rejects."
        )
    return ""


def _is_of_concern(test: LimitTest) -> bool:
    """Return whether a limit is undecided for another reason than too few conversations."""
    measure, limit = test.measure, test.measure.promote_below
    if test.is_in_doubt:
        return True
    if limit is None or test.is_met_by_reviews:
        return False
    if measure.totals and measure.totals[0] > limit * sum(measure.totals):
        return True
    return any(part_test.rate > limit for part_test in (measure.worst, *test.part_tests))


def _seriousness(measure: Measure) -> tuple[bool, bool, bool, float, int]:
    """Return a sort key that ranks firm findings first, and then refusals, outcomes and writes."""
    candidate, name = measure.candidate[measure.counted], measure.aspect.limit
    is_firm = bool(np.nansum(candidate) >= np.isnan(candidate).sum()) or name == UNJUDGED
    rate = 0.0 if measure.totals else round(measure.worst.rate, 1)
    details = len([*filter(None, measure.aspect)])
    return (
        is_firm,
        name in (SUCCESS, "added_refusals"),
        name in (*WRITES, "more_handoffs"),
        rate,
        details,
    )


def _clearest_measure(test: LimitTest) -> Measure:
    """Return the narrowest measure that explains most of what stands against the limit."""
    shown = [subgroup.measure for subgroup in test.subgroups if subgroup.is_shown]
    suspects = shown or [subgroup.measure for subgroup in test.subgroups]
    is_widespread = test.measure.worst.rate > (test.measure.reject_above or math.inf)
    is_overall = not suspects or (is_widespread and not test.is_met_overall)

    def measures() -> Iterator[Measure]:
        yield from chain([test.measure], test.parts()) if is_overall else suspects
        # Within a segment too, name the tool and the argument.
        segments = [suspect for suspect in suspects if suspect.segment and not is_overall]
        for part in test.parts() if segments else ():
            for suspect in segments:
                yield replace(part, weights=suspect.weights, segment=suspect.segment)

    def excess(measure: Measure) -> float:
        return float(measure.at_worst[measure.counted].sum())

    def narrowness(measure: Measure) -> tuple[bool, bool, int, float]:
        details = len([*filter(None, measure.aspect)])
        return (
            excess(measure) >= min_excess,
            bool(measure.segment),
            details,
            round(excess(measure), 3),
        )

    min_excess = _EXPLAINED_SHARE * max(map(excess, measures()))
    return max(measures(), key=narrowness)


def _round_up(number: float) -> int:
    """Round up to two significant digits."""
    unit: int = 10 ** max(len(str(math.ceil(number))) - 2, 0)
    return max(math.ceil(number / unit) * unit, 1)
