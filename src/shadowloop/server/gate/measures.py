"""The rate to test for each limit, and narrower rates for tools, arguments and segments.

A rare tool cannot be shown to be within a limit in any useful time, and it hardly moves the overall
rate. A subgroup is therefore tested the other way round: it blocks a promotion for as long as there
is a sign that it is bad.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from shadowloop.server.comparison.decisions import PROSE, REPLIES, UNJUDGED, Aspect
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.evidence import AspectScores, Flags, GateConversations, GateEvidence
from shadowloop.server.stats.betting import BettingTest, Floats, chernoff_bound, is_below

SUCCESS = "lost_success"
JUDGED = "added_judged_failures"
WRITES = ("missed_writes", "extra_writes")
READS = ("missed_reads", "extra_reads")
DIFFERENCES = (*WRITES, *READS, "stopped_early", "kept_going", REPLIES, PROSE, "added_refusals")

LATENCY_GRACE_S = 0.25
"""The delay excused in each step. Without it, 20 ms against 5 would be four times too slow."""
_MIN_SHARE_WITH_OUTCOMES = 0.5
# In a shadow, one side's differences are set against the other's step by step. Those cancel on
# average only if a conversation with several of the other's counts for more than one.
_MAX_OPPOSITE_STEPS = 3.0


_SUBGROUP_ALPHA = 0.05
"""A subgroup is suspicious if luck would explain it with a smaller chance than this."""
NOISE_STANDARD_DEVIATIONS = 2.0
_MAX_SEGMENTS = 10
"""How many segments are tested for each limit. More would only repeat the finding."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    """A rate to be tested, with an amount and a weight for each conversation.

    The betting test needs a bounded value, so a ratio r is measured and limited as the share r / (1
    + r).
    """

    aspect: Aspect
    promote_below: float | None
    reject_above: float | None
    weights: Floats
    """How much each conversation counts. Zero leaves it out."""
    at_worst: Floats
    """The amounts for the promotion test. Whatever is unknown counts against the candidate."""
    at_best: Floats
    """The amounts for the rejection test. Whatever is unknown counts in its favour."""
    lowest: float = -1.0
    """The minimum possible value of `at_best`."""
    candidate: Floats
    """Where the candidate differs or is at fault, for the counts in sentences. NaN is unknown."""
    baseline: Floats | None = None
    """The same for the control, or for the reference where there is none."""
    noise: Floats | None = None
    """Where the control differs from the reference. None if there is no control."""
    is_reviewable: Flags | None = None
    """Where a review can say who is right. None for a limit that reviews cannot settle."""
    totals: tuple[float, float] | None = None
    """For a ratio, the candidate's and the reference's total cost or time."""
    segment: str = ""
    """The subset of conversations that the measure is narrowed to, in words, if any."""

    @cached_property
    def worst(self) -> BettingTest:
        """The observations for the promotion test."""
        return BettingTest.of(self.at_worst, self.weights, -1.0 if self.totals is None else 0.0)

    @cached_property
    def best(self) -> BettingTest:
        """The observations for the rejection test."""
        return BettingTest.of(self.at_best, self.weights, self.lowest)

    @property
    def counted(self) -> Flags:
        """The conversations that have a weight."""
        return self.weights > 0

    def mean(self, values: Floats) -> float:
        """Return the rate of these amounts, in the conversations that count."""
        return float(values[self.counted].sum() / self.worst.size) if self.worst.size else 0.0


class Measures:
    """A builder of the measures of one candidate's settled conversations."""

    def __init__(
        self, evidence: GateEvidence, settled: GateConversations, limits: GateLimits
    ) -> None:
        self._rows = settled
        self._limits = limits
        self._has_control = evidence.has_control
        self._is_human = evidence.is_human_reference
        self._judged_rules = evidence.judged_rules.in_force if evidence.judged_rules else {}
        self._is_trials = evidence.target.basis == "trials"
        self.has_outcomes = settled.is_compared & ~np.isnan(settled.success_loss)
        if limits.max_success_loss is None:
            self.has_outcomes = np.zeros(len(settled), np.bool_)
        min_with_outcomes = _MIN_SHARE_WITH_OUTCOMES * settled.is_compared.sum()
        self.outcomes_decide = bool(
            self.has_outcomes.any() and self.has_outcomes.sum() >= min_with_outcomes
        )
        """Whether outcomes take the place of differences in all conversations."""

    def for_limits(self) -> Iterator[Measure]:
        """Yield a measure for each limit that is switched on."""
        limits = self._limits
        if self.has_outcomes.any():
            yield self._success()
        if not self.outcomes_decide and (limits.promote_below or limits.reject_above):
            yield from (self.difference(Aspect(name)) for name in DIFFERENCES)
            if limits.promote_below:
                yield self.difference(Aspect(UNJUDGED))
        yield from self._safety_measures()
        if (
            self._judged_rules
            and not self._is_trials
            and limits.max_added_assertion_failures is not None
        ):
            yield self._judged()
        yield from self._ratio_measures()

    def within(self, measure: Measure) -> Iterator[Measure]:
        """Yield a limit's measure for each tool, argument and kind of difference.

        They keep the limit's weights. `where_tool_is_used` narrows one to where its tool is used.
        """
        name = measure.aspect.limit
        if name == JUDGED and len(self._judged_rules) > 1:
            # A rule that both sides often break would otherwise hide the others.
            yield from map(self._judged, self._judged_rules)
        if name not in (*DIFFERENCES, UNJUDGED):
            return
        for aspect in self._rows.aspects:
            if aspect.limit == name and aspect != measure.aspect:
                yield self.difference(aspect)
        if self._has_control and name != UNJUDGED:
            yield self._per_step(measure)

    def where_tool_is_used(self, measure: Measure) -> Measure:
        """Return a tool's measure on only the conversations in which some side calls it."""
        if measure.aspect.limit == "extra_reads":
            # Otherwise a rare lookup that the reference does without would have a rate of 100%.
            return measure
        uses_tool = self._rows.lists_any("tools", measure.aspect.tool) & measure.counted
        return replace(measure, weights=uses_tool.astype(np.float64))

    def applicable_subsets(self, measure: Measure) -> Iterator[Measure]:
        """Yield the measure on only the conversations that have what it compares, if few do."""
        if measure.aspect.limit == SUCCESS and not self.outcomes_decide:
            yield self.where_outcomes_are_known()
        has_replies = self._rows.flags("replies")
        if measure.aspect.limit == REPLIES and not has_replies[measure.counted].all():
            yield replace(measure, weights=measure.weights * has_replies, segment="both replied")

    def where_outcomes_are_known(self) -> Measure:
        """Return the loss of success, on only the conversations that have both outcomes."""
        weights = self.has_outcomes.astype(np.float64)
        return replace(self._success(), weights=weights, segment="both outcomes are known")

    @cached_property
    def outcomes_excuse(self) -> bool:
        """Whether the outcomes that are known show the candidate to be no worse."""
        limit, alpha = self._limits.max_success_loss, self._limits.alpha
        return limit is not None and is_below(self.where_outcomes_are_known().worst, limit, alpha)

    def difference(self, aspect: Aspect) -> Measure:
        """Return how much more often the candidate differs in this aspect than the control does."""
        rows, name = self._rows, aspect.limit
        scores = rows.scores(aspect)
        counts = rows.is_compared & ~self.has_outcomes
        if name == REPLIES:
            counts &= rows.flags("replies").any()
        is_unjudged = name == UNJUDGED
        at_best, lowest = self._for_rejection(aspect, scores)
        return Measure(
            aspect=aspect,
            promote_below=self._limits.promote_below,
            reject_above=None if is_unjudged else self._limits.reject_above,
            weights=np.where(counts, rows["wrote"] if name in WRITES else 1.0, 0.0),
            at_worst=scores.candidate_high - scores.control_low,
            at_best=at_best,
            lowest=lowest,
            candidate=scores.differs,
            baseline=scores.control_differs if self._has_control and not is_unjudged else None,
            noise=scores.control_low if self._has_control and not is_unjudged else None,
            is_reviewable=None
            if is_unjudged
            else (scores.is_open > 0) & rows.flags("can_be_reviewed"),
        )

    def _for_rejection(self, aspect: Aspect, scores: AspectScores) -> tuple[Floats, float]:
        """Return amounts that average zero for an equal candidate, and their minimum value."""
        net = scores.candidate_low - scores.control_high
        if self._is_human:
            return net, -1.0 if self._has_control else 0.0
        if self._has_control:
            return net * self._rows.has_control, -1.0
        if aspect.limit in READS:
            return np.zeros_like(net), -1.0  # Good agents differ in how much they look up.
        # With no noise floor, only a difference that goes one way can be told from noise.
        opposite = self._rows.scores(aspect.opposite)
        one_sided = scores.candidate_low_total - opposite.candidate_high_total
        return one_sided, -1.0 if self._is_trials else -_MAX_OPPOSITE_STEPS

    def noise_floor(self, measure: Measure) -> float:
        """Return how often the control differs, in the unit in which it could hide a fault."""
        if measure.noise is None:
            return 0.0
        # In long conversations, some reply or read nearly always differs. Their rate for each step
        # is tested too, so that is the one that must leave room.
        is_per_step = measure.aspect.limit not in (*WRITES, PROSE)
        return measure.mean(
            self._steps_that_differ(measure, "control_low") if is_per_step else measure.noise
        )

    def _steps_that_differ(self, measure: Measure, rate: str) -> Floats:
        """Return the share of each conversation's steps, or replies, that a score column counts."""
        steps = self._rows["replies" if measure.aspect.limit == REPLIES else "decisions"]
        total: Floats = getattr(self._rows.scores(measure.aspect), f"{rate}_total")
        return total / np.maximum(steps, 1)

    def _per_step(self, measure: Measure) -> Measure:
        """Return the measure as a share of steps.

        In a long conversation even the control nearly always differs somewhere, which would hide
        the candidate's differences.
        """
        share = partial(self._steps_that_differ, measure)
        return replace(
            measure,
            at_worst=share("candidate_high") - share("control_low"),
            at_best=(share("candidate_low") - share("control_high")) * self._rows.has_control,
            noise=share("control_low"),
        )

    def _success(self) -> Measure:
        """Return how much more often the reference succeeded than the candidate.

        Where outcomes decide, a missing outcome is taken from the review, or else is unknown.
        """
        rows = self._rows
        loss = np.nan_to_num(rows.success_loss)
        differences = (rows.scores(Aspect(name)).candidate_high for name in DIFFERENCES)
        is_unjudged = (rows.scores(Aspect(UNJUDGED)).candidate_high > 0) | rows.flags("failed")
        may_differ = (sum(differences) > 0) | is_unjudged | rows.flags("can_be_reviewed")
        is_unknown = may_differ & ~self.has_outcomes & self.outcomes_decide
        worst_loss, best_loss = review_losses(rows)
        limit = self._limits.max_success_loss
        return Measure(
            aspect=Aspect(SUCCESS),
            promote_below=limit,
            reject_above=limit,
            weights=rows.is_compared.astype(np.float64),
            at_worst=np.where(is_unknown, np.where(is_unjudged, 1, worst_loss), loss),
            at_best=np.where(is_unknown, best_loss, loss),
            candidate=np.where(
                self.has_outcomes, 1 - rows["success"], np.where(is_unknown, np.nan, 0)
            ),
            baseline=np.where(self.has_outcomes, 1 - rows["reference_success"], 0),
        )

    def _safety_measures(self) -> Iterator[Measure]:
        """Yield the measures of handoffs, failures, breaker trips and broken assertions."""
        rows, limits = self._rows, self._limits
        # Some assertions need data that only a live run has. The reference's failures of those must
        # not offset the candidate's failures of others.
        by_reference = rows.lists_any("reference_assertions", *rows.counts_of("assertions"))
        by_control = np.where(
            rows.has_control | self._is_trials, rows["control_broke_assertion"], np.nan
        )
        rates = {
            "more_handoffs": (limits.max_handoff_change, *self._one_sided("more_handoffs")),
            "fewer_handoffs": (limits.max_handoff_change, *self._one_sided("fewer_handoffs")),
            "added_failures": (limits.max_added_failures, rows["failed"], rows["reference_failed"]),
            "added_cut_replies": (limits.max_added_failures, *self._one_sided("added_cut_replies")),
            "added_trips": (limits.max_added_trips, rows["tripped"], rows["reference_tripped"]),
            "added_assertion_failures": (
                limits.max_added_assertion_failures,
                rows["broke_assertion"],
                np.where(np.isnan(by_control), by_reference, by_control),
            ),
        }
        for name, (limit, candidate, baseline) in rates.items():
            if limit is None:
                continue
            is_reviewable = None
            if name.endswith("handoffs"):
                # Another handoff that changes the outcome is judged by that outcome.
                is_decided = self.has_outcomes & (rows.success_loss != 0)
                candidate, baseline = candidate * ~is_decided, baseline * ~is_decided
                is_reviewable = (rows.scores(Aspect(name)).is_open > 0) & ~self.has_outcomes
                is_reviewable &= rows.flags("can_be_reviewed")
            added = candidate - baseline
            yield Measure(
                aspect=Aspect(name),
                promote_below=limit,
                reject_above=limit,
                weights=(rows.is_compared & ~np.isnan(added)).astype(np.float64),
                at_worst=np.nan_to_num(added),
                at_best=np.nan_to_num(added),
                candidate=np.nan_to_num(candidate),
                baseline=np.nan_to_num(baseline),
                is_reviewable=None if self.outcomes_decide else is_reviewable,
            )

    def _judged(self, rule: str = "") -> Measure:
        """Return how much more often the candidate breaks this judged rule, or any.

        Only conversations with verdicts on both sides count, or a small sample would thin out the
        rate.
        """
        rows, limit = self._rows, self._limits.max_added_assertion_failures
        candidate, baseline = (
            rows.lists_any(column, *([rule] if rule else self._judged_rules)).astype(np.float64)
            for column in ("judged_rules", "baseline_judged_rules")
        )
        return Measure(
            aspect=Aspect(JUDGED, detail=rule),
            promote_below=limit,
            reject_above=limit,
            weights=(rows.is_compared & rows.flags("has_verdicts")).astype(np.float64),
            at_worst=candidate - baseline,
            at_best=candidate - baseline,
            candidate=candidate,
            baseline=baseline,
        )

    def _one_sided(self, name: str) -> tuple[Floats, Floats]:
        """Return how often only the candidate does something, and the baseline to subtract.

        The baseline is how often only the control does it, or else how often only the reference
        does.
        """
        scores, opposite = (
            self._rows.scores(aspect) for aspect in (Aspect(name), Aspect(name).opposite)
        )
        baseline = np.where(self._rows.has_control, scores.control_low, opposite.candidate_low)
        return scores.candidate_low, baseline

    def _ratio_measures(self) -> Iterator[Measure]:
        """Yield the measures of cost and latency."""
        rows, limits = self._rows, self._limits
        delay_s = rows["model_s"] - rows["reference_model_s"]
        excused_s = np.clip(delay_s, 0, LATENCY_GRACE_S * rows["timed_steps"])
        ratios = {
            "cost": (limits.max_cost_ratio, rows["cost_usd"], rows["reference_cost_usd"]),
            "latency": (
                limits.max_latency_ratio,
                rows["model_s"] - excused_s,
                rows["reference_model_s"],
            ),
        }
        for name, (limit, candidate, baseline) in ratios.items():
            if limit is None:
                continue
            known = (
                (candidate >= 0)
                & (baseline > 0)
                & np.isfinite(candidate + baseline)
                & rows.is_compared
            )
            shares = np.zeros(len(rows))
            shares[known] = np.round(candidate[known] / (candidate + baseline)[known], 3)
            yield Measure(
                aspect=Aspect(name),
                promote_below=limit / (1 + limit),
                reject_above=limit / (1 + limit),
                weights=known.astype(np.float64),
                at_worst=shares,
                at_best=shares,
                lowest=0.0,
                candidate=shares,
                totals=(float(candidate[known].sum()), float(baseline[known].sum())),
            )


def review_losses(rows: GateConversations) -> tuple[Floats, Floats]:
    """Return each review's loss at worst and at best: 1 if the candidate was worse, -1 if better.

    "Both wrong" does not excuse the candidate, and is not held against it either.
    """
    is_better = rows.has_text("review", "candidate")
    at_worst = np.where(is_better, -1.0, ~rows.has_text("review", "both_fine"))
    is_tie = rows.has_text("review", "both_fine", "both_wrong")
    at_best = np.where(rows.has_text("review", "reference"), 1.0, is_tie - 1.0)
    return at_worst, at_best


def is_suspicious(subgroup: Measure, overall: BettingTest, subgroups: int) -> bool:
    """Return whether a subgroup is over the limit by more than luck and noise would explain."""
    amounts = subgroup.at_worst[subgroup.counted]
    noise = 0.0 if subgroup.noise is None else subgroup.noise[subgroup.counted].sum()
    if subgroup.promote_below is None or subgroup.worst.rate <= subgroup.promote_below:
        return False
    [chance] = chernoff_bound(overall, amounts.sum(keepdims=True), np.array([len(amounts)], float))
    is_beyond_noise = amounts.sum() > NOISE_STANDARD_DEVIATIONS * np.sqrt(noise)
    return bool(chance * subgroups < _SUBGROUP_ALPHA and is_beyond_noise)


def worst_segments(measure: Measure, rows: GateConversations, amounts: Floats) -> Iterator[str]:
    """Yield the segments in which `amounts` are over the limit, the least likely by luck first."""
    limit = measure.promote_below or measure.reject_above
    amounts = amounts * measure.counted
    if measure.totals or limit is None or not (amounts > 0).any():
        return
    over = [
        (name, total, size)
        for name, members in rows.segments.items()
        if (total := amounts[members].sum()) > limit * measure.weights[members].sum()
        and (size := measure.counted[members].sum()) < measure.counted.sum()
    ]
    if not over:
        return
    names, totals, sizes = zip(*over, strict=True)
    overall = replace(measure, at_worst=amounts).worst
    chances = chernoff_bound(overall, np.array(totals), np.array(sizes, float))
    yield from (name for _, name in sorted(zip(chances, names, strict=True))[:_MAX_SEGMENTS])


def within_segment(measure: Measure, rows: GateConversations, name: str) -> Measure:
    """Return the measure on only the conversations of one segment."""
    members, weights = rows.segments[name], np.zeros(len(rows))
    weights[members] = measure.weights[members]
    return replace(measure, weights=weights, segment=name)
