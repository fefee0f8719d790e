"""An estimate of who is right where the sides differ, from reviews and the judge's labels.

The judge labels every difference, but may be biased. People review only a random sample.
Prediction-powered inference corrects the judge's mean by its error on that sample
(https://arxiv.org/abs/2301.09633). The reviews are also tested alone, so a judge that prefers the
wrong side only costs some more reviews.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.facts.reviews import ReviewVerdict
from shadowloop.server.gate.evidence import Flags, GateConversations, Indices
from shadowloop.server.gate.measures import NOISE_STANDARD_DEVIATIONS, Measure, review_losses
from shadowloop.server.stats import betting
from shadowloop.server.stats.betting import BettingTest, Floats

_MIN_REVIEWS = 5
_MAX_SHARE_SKIPPED = 0.1
_ALPHA_FOR_REVIEWABLE_SHARE = 0.1
"""The part of a bound's alpha that is spent on how many conversations differ."""


class Reviews:
    """People's reviews and the judge's labels, for each settled conversation."""

    def __init__(self, settled: GateConversations, limits: GateLimits) -> None:
        self.is_reviewed: Flags = settled.has_text("review", *get_args(ReviewVerdict))
        self.at_worst, self.at_best = review_losses(settled)
        self.judged_loss = settled["judged_loss"]
        self.shuffled = settled["shuffled"]
        self._reviewed_s = settled["reviewed_s"]
        self._answered_s: Floats = np.fmax(settled["active_s"], settled["last_shadow_s"])
        idle_s = settled["active_s"] + limits.settle_after_s * settled["can_continue"]
        self._settled_s: Floats = np.fmax(idle_s, self._answered_s)

    def in_random_order(self, is_reviewable: Flags) -> Indices:
        """Return these rows in the fixed random order in which the review queue offers them."""
        rows = np.flatnonzero(is_reviewable)
        return rows[np.argsort(self.shuffled[rows])]

    def sample(self, is_reviewable: Flags) -> Indices:
        """Return the random sample among these rows, which is the start of their random order.

        It runs as far as the reviews have come. A conversation that was skipped on the way is in
        the sample, and counts against the candidate. Nothing is therefore gained by choosing what
        to review.
        """
        if not (is_reviewable & self.is_reviewed).any():
            return np.zeros(0, np.int64)
        rows = self.in_random_order(is_reviewable)
        reviewed = np.flatnonzero(self.is_reviewed[rows])
        rows = rows[: reviewed[-1] + 1]
        next_review = rows[reviewed[np.searchsorted(reviewed, np.arange(len(rows)))]]
        # One that joined the queue after the next review was not passed over. The queue offers
        # conversations that have not settled only when it has no others.
        reviewed_s = self._reviewed_s[next_review]
        was_early = reviewed_s < self._settled_s[next_review]
        offered_s = np.where(was_early, self._answered_s[rows], self._settled_s[rows])
        rows = rows[self.is_reviewed[rows] | (offered_s < reviewed_s)]
        skipped = np.cumsum(~self.is_reviewed[rows])
        is_dense = skipped <= _MAX_SHARE_SKIPPED * np.arange(1, len(rows) + 1)
        ends = np.flatnonzero(is_dense & self.is_reviewed[rows])
        return rows[: ends[-1] + 1 if len(ends) else 0]


@dataclass(frozen=True)
class QualityEstimate:
    """An estimate of how much more often the candidate is worse than better, in one measure.

    Conversations that do not differ in the measure count as ties.
    """

    measure: Measure
    reviews: Reviews
    is_reviewable: Flags

    @classmethod
    def of(cls, measure: Measure, reviews: Reviews) -> "QualityEstimate | None":
        """Return the estimate, or None if the measure has nothing that a review could settle."""
        if (
            measure.is_reviewable is None
            or not (is_reviewable := measure.is_reviewable & measure.counted).any()
        ):
            return None
        return cls(measure, reviews, is_reviewable)

    @cached_property
    def sample(self) -> Indices:
        return self.reviews.sample(self.is_reviewable)

    @property
    def reviewed(self) -> int:
        return int(self.reviews.is_reviewed[self.sample].sum())

    @property
    def missing_reviews(self) -> int:
        """How many more reviews it takes before they are used in place of the differences."""
        return min(_MIN_REVIEWS, int(self.is_reviewable.sum())) - self.reviewed

    @property
    def first_to_review(self) -> Indices:
        return self.reviews.in_random_order(self.is_reviewable)[:_MIN_REVIEWS]

    @property
    def worse_of_reviewed(self) -> tuple[int, int]:
        """How many were found worse, of all that were reviewed, in the sample or not."""
        losses = self.reviews.at_best[self.is_reviewable & self.reviews.is_reviewed]
        return int((losses == 1).sum()), len(losses)

    def is_worse_in_sample(self, *, min_worse: int) -> bool:
        """Return whether the sample is over the limit, by `min_worse` reviews and more than noise.

        An equal candidate is as often better as worse, so the better ones show the noise.
        """
        losses, limit = self.reviews.at_worst, self.measure.promote_below
        variance = 2 * (losses[self.reviews.is_reviewed] < 0).mean() * len(self.sample)
        net = losses[self.sample].sum()
        is_over = limit is not None and self.estimate(losses) > limit
        return bool(
            is_over and net >= min_worse and net > NOISE_STANDARD_DEVIATIONS * np.sqrt(variance)
        )

    def estimate(self, losses: Floats) -> float:
        """Return the rate of `losses` among all conversations, scaled up from the sample."""
        return float(self._reviewable_share.rate * losses[self.sample].mean())

    @property
    def judge_estimate(self) -> float:
        """The judge's uncorrected estimate.

        A difference that it has not labelled counts as worse.
        """
        judged = self.reviews.judged_loss
        losses = np.where(np.isnan(judged), self.measure.candidate != 0, judged)
        return self._betting_test(losses * self.is_reviewable).rate

    @cached_property
    def judge_test(self) -> BettingTest | None:
        """The judge's labels on the measure's scale, or None where it has found only ties."""
        if self._predicted is None:
            return None
        return self._betting_test(self._predicted)

    def upper_bound(self, alpha: float, growth: float = 1.0) -> float:
        """Return an upper confidence bound on the net rate at which the candidate is worse."""
        return self._bound(self.reviews.at_worst, 1.0, alpha, growth)

    def lower_bound(self, alpha: float, growth: float = 1.0) -> float:
        """Return a lower confidence bound on the net rate at which the candidate is worse."""
        return -self._bound(-self.reviews.at_best, -1.0, alpha, growth)

    def reviews_needed(self, limit: float, alpha: float, reject_alpha: float) -> int | None:
        """Return about how many more reviews would settle the limit, at the rates seen so far.

        Before there are any, they are taken to agree with the judge, or else to find ties.
        """
        if not len(self.sample):
            opinions = np.nan_to_num(self.reviews.judged_loss[self.is_reviewable])
            expected, share = _unweighted(opinions), self._reviewable_share
            high = betting.upper_bound(share, alpha * _ALPHA_FOR_REVIEWABLE_SHARE)
            low = betting.lower_bound(share, reject_alpha * _ALPHA_FOR_REVIEWABLE_SHARE)
            to_pass, to_fail = map(self._alpha_per_bound, (alpha, reject_alpha))

            def is_enough(reviews: float) -> bool:
                times = reviews / len(opinions)
                return betting.is_below(expected, limit / high, to_pass, times) or (
                    low > limit and betting.is_above(expected, limit / low, to_fail, times)
                )

            needed = betting.growth_until(is_enough)
            return None if needed is None else int(np.ceil(needed))
        growth = betting.growth_until(
            lambda times: (
                self.upper_bound(alpha, times) < limit
                or self.lower_bound(reject_alpha, times) > limit
            )
        )
        return None if growth is None else max(int(np.ceil((growth - 1) * len(self.sample))), 1)

    def _betting_test(self, amounts: Floats, lowest: float = -1.0) -> BettingTest:
        """Return a test of `amounts` on the conversations that count by their first draws alone.

        Reviewers see only first draws.
        """
        measure = self.measure
        counts = self.is_reviewable | (measure.weights == 1)
        if measure.baseline is not None:
            counts |= measure.counted & (measure.baseline == 1)
        return BettingTest.of(amounts, counts.astype(np.float64), lowest)

    @cached_property
    def _reviewable_share(self) -> BettingTest:
        return self._betting_test(self.is_reviewable.astype(np.float64), lowest=0.0)

    @cached_property
    def _predicted(self) -> Floats | None:
        predicted = np.nan_to_num(self.reviews.judged_loss) * self.is_reviewable
        # A judge that finds only ties adds nothing to the reviews.
        return predicted if predicted.any() else None

    def _alpha_per_bound(self, alpha: float) -> float:
        return alpha * (1 - _ALPHA_FOR_REVIEWABLE_SHARE) / (1 if self._predicted is None else 3)

    def _bound(self, losses: Floats, sign: float, alpha: float, growth: float) -> float:
        """Return an upper bound on the rate of `losses`.

        `sign` turns the judge's labels to match.
        """
        bound_alpha, share_alpha = self._alpha_per_bound(alpha), alpha * _ALPHA_FOR_REVIEWABLE_SHARE
        high_share = betting.upper_bound(self._reviewable_share, share_alpha)

        def scaled(values: Floats, widest: float) -> float:
            test = _unweighted(values[self.sample] / widest)
            mean = widest * betting.upper_bound(test, bound_alpha, growth)
            return mean * (high_share if mean > 0 else self._low_share(share_alpha))

        if self._predicted is None:
            return scaled(losses, 1.0)
        predicted = sign * self._predicted
        judge_labels = self._betting_test(predicted)
        corrected = betting.upper_bound(judge_labels, bound_alpha) + scaled(losses - predicted, 2.0)
        return min(scaled(losses, 1.0), corrected)

    def _low_share(self, alpha: float) -> float:
        return betting.lower_bound(self._reviewable_share, alpha)


def _unweighted(amounts: Floats) -> BettingTest:
    return BettingTest.of(amounts, np.ones_like(amounts), -1.0)
