"""The test of each limit: by the rate of differences first, and then by who was right.

`alpha` is the chance of a wrong verdict. A promotion needs every limit to be met, so each limit is
tested at the full `alpha`. Where reviews can also meet a limit, the rate and the reviews share it.
Any one test can reject, so all the rejection tests share one `alpha`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from shadowloop.server.gate.evidence import GateConversations
from shadowloop.server.gate.measures import (
    SUCCESS,
    WRITES,
    Measure,
    Measures,
    is_suspicious,
    within_segment,
    worst_segments,
)
from shadowloop.server.gate.results import AsReviewed, LimitResult, Status
from shadowloop.server.gate.reviews import QualityEstimate, Reviews
from shadowloop.server.stats import betting
from shadowloop.server.stats.betting import BettingTest

_PROMOTION_BY_REVIEWS = 0.4
# The shares of `alpha` for rejection. Writes, or else outcomes, are the main test.
_REJECTION_BY_MAIN, _REJECTION_BY_OTHERS = 0.55, 0.15
_REJECTION_BY_SUBGROUPS, _REJECTION_BY_REVIEWS = 0.15, 0.15
_MAX_RATIO = 1000.0


@dataclass(frozen=True)
class AlphaBudget:
    """The chance of error that each test of one limit is allowed."""

    promotion: float
    rejection: float
    promotion_by_reviews: float
    rejection_by_reviews: float
    rejection_by_subgroups: float


@dataclass(frozen=True)
class Subgroup:
    """A tool, an argument or a segment in which the candidate is suspected or shown to be bad."""

    measure: Measure
    is_shown: bool
    """Whether the evidence is strong enough to reject, and not only to hold."""
    quality: QualityEstimate | None


def limit_tests(
    measures: Measures, rows: GateConversations, reviews: Reviews, alpha: float
) -> list["LimitTest"]:
    """Return a test for each limit that is switched on, with its share of `alpha`."""
    all_measures = list(measures.for_limits())
    main = [SUCCESS] if measures.outcomes_decide else WRITES
    # Sharing by the limits that are switched on, whatever their data, keeps the shares fixed.
    others = max(sum(measure.aspect.limit not in main for measure in all_measures), 1)
    reviewable = max(sum(measure.is_reviewable is not None for measure in all_measures), 1)

    def alphas(measure: Measure) -> AlphaBudget:
        by_reviews = 0.0 if measure.is_reviewable is None else _PROMOTION_BY_REVIEWS
        is_main = measure.aspect.limit in main
        rejection = _REJECTION_BY_MAIN / len(main) if is_main else _REJECTION_BY_OTHERS / others
        return AlphaBudget(
            promotion=alpha * (1 - by_reviews),
            rejection=alpha * rejection,
            promotion_by_reviews=alpha * by_reviews,
            rejection_by_reviews=alpha * _REJECTION_BY_REVIEWS / reviewable,
            rejection_by_subgroups=alpha * _REJECTION_BY_SUBGROUPS / len(all_measures),
        )

    return [
        LimitTest(measure, measures, rows, reviews, alphas(measure)) for measure in all_measures
    ]


class LimitTest:
    """The test of one limit. `status` is its answer."""

    def __init__(
        self,
        measure: Measure,
        measures: Measures,
        rows: GateConversations,
        reviews: Reviews,
        alphas: AlphaBudget,
    ) -> None:
        self.measure = measure
        self.quality = QualityEstimate.of(measure, reviews)
        self._measures, self._rows, self._reviews, self._alphas = measures, rows, reviews, alphas

    @property
    def name(self) -> str:
        return self.measure.aspect.limit

    def parts(self) -> Iterator[Measure]:
        """Yield the narrower measures (by tool, argument or step) in which the candidate is behind.

        There can be hundreds, each as large as the limit's own measure, so they are not kept.
        """
        parts = self._measures.within(self.measure) if self.measure.worst.size else ()
        return (part for part in parts if ((part.at_worst > 0) & part.counted).any())

    @cached_property
    def part_tests(self) -> list[BettingTest]:
        return [part.worst for part in self.parts()]

    @cached_property
    def status(self) -> Status:
        """Whether the limit is met, broken or undecided, going by rates, reviews and subgroups."""
        if not self.measure.worst.size:
            return "no_data"
        if self.is_shown_worse or any(subgroup.is_shown for subgroup in self.subgroups):
            return "broken"
        if self.is_met_overall:
            return "undecided" if self.is_in_doubt else "met"
        is_broken = self._is_broken(self.measure, self._alphas.rejection)
        return "broken" if is_broken and not self._may_be_no_worse(self.quality) else "undecided"

    @cached_property
    def is_met_overall(self) -> bool:
        """Whether it is met, by its rate or by reviews, leaving subgroups aside."""
        return self.is_met_by_reviews or self._is_met()

    @cached_property
    def status_by_rate(self) -> Status:
        """The status that the overall rate gives, before reviews and subgroups."""
        if self._is_broken(self.measure, self._alphas.rejection):
            return "broken"
        return "met" if self._is_met() else "undecided"

    @cached_property
    def is_shown_worse(self) -> bool:
        """Whether the reviews show that the candidate is worse by more than the limit."""
        quality, measure = self.quality, self.measure
        if quality is None or not len(quality.sample) or measure.reject_above is None:
            return False
        limit = measure.promote_below or measure.reject_above
        return quality.lower_bound(self._alphas.rejection_by_reviews) > limit

    @property
    def is_in_doubt(self) -> bool:
        """Whether something speaks against the candidate, however low its rate."""
        return bool(self.subgroups) or self.contradicts_judge or self.judge_finds_worse

    @cached_property
    def judge_finds_worse(self) -> bool:
        """Whether the judge finds the candidate clearly worse, and no reviews say otherwise.

        A noisy control can hide that: both then differ often, and only the candidate badly.
        """
        quality, limit = self.quality, self.measure.promote_below
        if quality is None or limit is None or quality.judge_test is None:
            return False
        if quality.missing_reviews <= 0 and not quality.is_worse_in_sample(min_worse=1):
            return False
        is_shown = betting.is_above(quality.judge_test, limit, self._alphas.promotion)
        return is_shown and not self.is_met_by_reviews

    @cached_property
    def contradicts_judge(self) -> bool:
        """Whether reviewers find too much that is worse among what the judge called the same."""
        if self.quality is None or self.measure.promote_below is None:
            return False
        called_same = self.quality.is_reviewable & (self.measure.candidate == 0)
        losses = self._reviews.at_best[called_same & self._reviews.is_reviewed]
        share = self.measure.mean(called_same.astype(np.float64))
        return bool(len(losses) and share * losses.mean() > self.measure.promote_below)

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        """The subgroups that prevent a promotion, or that reject."""
        applying = list(self._measures.applicable_subsets(self.measure))
        parts = self.parts() if self.part_tests else ()
        narrower = (
            self._measures.where_tool_is_used(part) if part.aspect.tool else part for part in parts
        )
        tests = len(self.part_tests) + len(applying)
        tested = [self._subgroup(measure, tests) for measure in chain(narrower, applying)]
        segments = {*worst_segments(self.measure, self._rows, self.measure.at_worst)}
        if (
            self.quality
            and (is_reviewed := self.quality.is_reviewable & self._reviews.is_reviewed).any()
        ):
            reviewed = replace(self.measure, weights=is_reviewed.astype(np.float64))
            segments.update(worst_segments(reviewed, self._rows, self._reviews.at_best))
        # A segment is tested only if it looks bad, so every label value takes its share of alpha.
        for name in sorted(segments):
            segment = within_segment(self.measure, self._rows, name)
            tested.append(self._subgroup(segment, len(self._rows.segments)))
        return [subgroup for subgroup in tested if subgroup]

    def growth_to_meet(self) -> float | None:
        """Return the factor by which the evidence must grow to meet the limit, at these rates."""
        return None if self.is_in_doubt else betting.growth_until(self._is_met)

    def growth_to_break(self) -> float | None:
        """Return the factor by which the evidence must grow to break the limit, at these rates."""
        alpha = self._alphas.rejection_by_subgroups / (2 * max(len(self.part_tests), 1))
        tests = [(self.measure, self.quality, self._alphas.rejection)]
        tests += [(subgroup.measure, subgroup.quality, alpha) for subgroup in self.subgroups]
        growths = (
            betting.growth_until(partial(self._is_broken, measure, test_alpha))
            for measure, quality, test_alpha in tests
            if not self._may_be_no_worse(quality)
        )
        return min(filter(None, growths), default=None)

    def reviews_needed(self) -> int | None:
        """Return about how many more reviews would settle it. None if they would not."""
        limit = self.measure.promote_below
        if self.quality is None or limit is None or self.is_shown_worse:
            return None
        if self.subgroups and self.is_met_overall:
            qualities = [subgroup.quality for subgroup in self.subgroups if subgroup.quality]
            return max([0, *(quality.missing_reviews for quality in qualities)]) or None
        alphas = self._alphas.promotion_by_reviews, self._alphas.rejection_by_reviews
        return self.quality.reviews_needed(limit, *alphas)

    def result(self) -> LimitResult:
        """Return the status and figures as users see them."""
        measure, alphas = self.measure, self._alphas

        def displayed(share: float | None) -> float | None:
            return share if measure.totals is None or share is None else _share_to_ratio(share)

        result = LimitResult(
            name=self.name,
            status=self.status,
            conversations=int(np.ceil(measure.worst.size - 1e-6)),
            promote_below=displayed(measure.promote_below),
            reject_above=displayed(measure.reject_above),
        )
        if self.status == "no_data":
            return result
        high = betting.upper_bound(measure.worst, alphas.promotion)
        low = max(betting.lower_bound(measure.best, alphas.rejection), -1.0)
        return replace(
            result,
            estimate=displayed(measure.worst.rate),
            low=displayed(low),
            high=None if measure.totals and high == 1 else displayed(high),
            noise_floor=None if measure.noise is None else measure.mean(measure.noise),
            total_ratio=measure.totals[0] / measure.totals[1] if measure.totals else None,
            as_reviewed=self._as_reviewed(),
        )

    def _as_reviewed(self) -> AsReviewed | None:
        quality = self.quality
        if quality is None or not len(quality.sample):
            return None
        return AsReviewed(
            status_before=self.status_by_rate,
            at_best=quality.estimate(self._reviews.at_best),
            at_worst=quality.estimate(self._reviews.at_worst),
            low=quality.lower_bound(self._alphas.rejection_by_reviews),
            high=quality.upper_bound(self._alphas.promotion_by_reviews),
            reviews=quality.reviewed,
        )

    def _is_met(self, growth: float = 1.0) -> bool:
        """Return whether the rate is significantly under the limit.

        Each tool and argument must be under it too, or a noisy one would hide the rest.
        """
        measure, limit = self.measure, self.measure.promote_below
        if limit is None:
            return True
        # A few runaways can multiply the bill while the typical conversation is as cheap as before.
        if measure.totals and measure.totals[0] > limit * sum(measure.totals):
            return False
        alpha = self._alphas.promotion
        return betting.is_below(measure.worst, limit, alpha, growth) and all(
            betting.is_below(part_test, limit, alpha, growth) for part_test in self.part_tests
        )

    @cached_property
    def is_met_by_reviews(self) -> bool:
        """Whether reviews show that the candidate is no worse, however often it differs."""
        quality, limit = self.quality, self.measure.promote_below
        if quality is None or limit is None or not len(quality.sample):
            return False
        return quality.upper_bound(self._alphas.promotion_by_reviews) < limit

    @staticmethod
    def _is_broken(measure: Measure, alpha: float, growth: float = 1.0) -> bool:
        """Return whether the rate is significantly over `promote_below`, and over `reject_above`.

        For `reject_above`, the estimate is enough.
        """
        if measure.reject_above is None or measure.best.rate <= measure.reject_above:
            return False
        limit = measure.promote_below or measure.reject_above
        return betting.is_above(measure.best, limit, alpha, growth)

    def _may_be_no_worse(self, quality: QualityEstimate | None) -> bool:
        """Return whether outcomes, reviews or the judge argue against rejecting for a difference.

        An uncorrected judge can thus delay a rejection, but can cause no verdict.
        """
        limit = self.measure.reject_above
        if quality is None or limit is None:
            return False
        if quality.missing_reviews <= 0:
            return quality.estimate(self._reviews.at_worst) <= limit
        has_opinions = not np.isnan(self._reviews.judged_loss[quality.is_reviewable]).all()
        return self._measures.outcomes_excuse or (has_opinions and quality.judge_estimate <= limit)

    def _subgroup(self, measure: Measure, tests: int) -> Subgroup | None:
        """Return the subgroup if it is suspicious.

        `tests` is how many subgroups share its alpha.
        """
        is_broken = self._is_broken(measure, self._alphas.rejection_by_subgroups / (2 * tests))
        is_narrow = bool(measure.aspect.tool or measure.segment) and not measure.aspect.detail
        is_suspect = is_broken or (is_narrow and is_suspicious(measure, self.measure.worst, tests))
        quality = QualityEstimate.of(measure, self._reviews)
        if quality and quality.missing_reviews <= 0:
            # Reviews take the place of differences. One bad review alone raises no suspicion.
            is_suspect = quality.is_worse_in_sample(min_worse=1 if is_suspect else 2) and (
                is_narrow or is_broken
            )
        else:
            worse, reviewed = quality.worse_of_reviewed if quality else (0, 0)
            is_suspect |= is_narrow and 2 * worse > reviewed
            # Where the rest was found to be fine, it gets its own reviews first.
            is_broken &= not self.is_met_by_reviews
        is_shown = is_broken and not self._may_be_no_worse(quality)
        return Subgroup(measure, is_shown, quality) if is_suspect else None


def _share_to_ratio(share: float) -> float:
    return round(share / max(1 - share, 1 / (1 + _MAX_RATIO)), 6)
