"""The tests of a canary's limits, as a pure function of its traffic and the time.

A rejection counts conversations that are still open, because a harm that has happened stays. A
promotion counts only settled ones, because a harm may be yet to come.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.canary.traffic import CanaryTraffic
from shadowloop.server.gate.measures import LATENCY_GRACE_S, SUCCESS
from shadowloop.server.gate.results import LimitResult, Status
from shadowloop.server.stats import betting
from shadowloop.server.stats.betting import BettingTest, Floats
from shadowloop.server.stats.labels import are_complaints
from shadowloop.server.stats.matching import Flags, Matching, chance_of_streak, match_in_time

EVERY_RUN = "failed_runs"
TOOL_ERRORS = "added_tool_errors"

# Any test can reject, so they share one alpha. These three get a quarter each, and the eight others
# share the rest.
_MAIN_LIMITS = (EVERY_RUN, SUCCESS, "added_failures")
_MAIN_SHARE, _OTHER_SHARE = 1 / 4, 1 / 32
_OWN_RATE_SHARE = 0.75
"""The share of a promotion's alpha for showing that the canary's own rate is under the limit."""

_MAX_FAILING = 0.75
"""The share of failures that is too high even if there is nothing to compare it with."""
_MIN_FAILED_RUNS, _MIN_FAILED_RUNS_UNCOMPARED = 10, 25
_ENOUGH_SPARSE_LABELS = 20
_MIN_CONCURRENT = 3
_RECENT_CONVERSATIONS = 200
_MIN_RETURNED = 10
_MAX_RETURNS = 5
_HUNG_AFTER_S = 1800
_RATIO_RANGE = 100.0


@dataclass(frozen=True)
class CanaryTest:
    """One limit's result, with what its sentence needs."""

    result: LimitResult
    values: Floats
    """Each conversation's value. It is NaN for those that do not count."""
    growth: float | None = None
    """How many times as many conversations would meet the limit, if more would."""

    @property
    def is_over(self) -> bool:
        """Whether the estimate is over the limit, whether or not that has been shown."""
        return (self.result.estimate or 0) > (self.result.reject_above or 0)


class Comparison:
    """A canary's conversations matched with the reference's, and the test of each limit."""

    def __init__(self, traffic: CanaryTraffic, limits: GateLimits, now_s: float) -> None:
        self.traffic, self.limits, self.now_s = traffic, limits, now_s
        self.is_canary = traffic.is_canary
        began_s, idle_s = traffic["began_s"], traffic["active_s"] + limits.settle_after_s
        # Failures end sooner than successes, so the newest runs would look worse than they are.
        durations_s = _known(traffic["duration_s"][~self.is_canary])
        due_s = began_s + (np.quantile(durations_s, 0.9) if len(durations_s) else 0)
        overdue_s = began_s + limits.longest_wait_s
        may_go_on = (traffic["can_continue"] + traffic["unfinished"]) > 0
        # A sender's clock may be ahead of ours.
        latest_s = _known(began_s + traffic["duration_s"]).max(initial=now_s)
        self.counted: Flags = ~self.is_canary | (due_s <= latest_s)
        is_open = may_go_on & (idle_s > now_s)
        # Skipping an open conversation would favour the short ones.
        blocks = self.is_canary & ((is_open & (overdue_s > now_s)) | ~self.counted)
        self.settled: Flags = ~is_open & (np.cumsum(blocks) == 0)
        hung_s = (traffic["active_s"] + _HUNG_AFTER_S) * (traffic["unfinished"] > 0)
        self._hung = np.where(hung_s > now_s, 0, traffic["unfinished"])
        changes_s = np.concatenate([due_s, idle_s[may_go_on], overdue_s[is_open], hung_s])
        self.expires_s = float(changes_s[changes_s > now_s].min(initial=math.inf))
        """When the result can change although the store has not."""

    @cached_property
    def matching(self) -> Matching:
        return self._match(self.counted)

    @cached_property
    def tests(self) -> list[CanaryTest]:
        """The test of each limit that is switched on, the gravest harm first."""
        return list(self._tests())

    @property
    def broken(self) -> list[CanaryTest]:
        return [test for test in self.tests if test.result.status == "broken"]

    @property
    def has_only_complaints(self) -> bool:
        """Whether neither version labels its successes, but for a few."""
        labels = _known(self.traffic["success"])
        failed = len(labels) - labels.sum()
        return not labels.any() or are_complaints(failed, len(labels), len(self.is_canary))

    @property
    def lacks_comparable_labels(self) -> bool:
        """Whether only the canary labels its successes."""
        has_succeeded = (self.traffic["success"] == 1)[~self.is_canary].any()
        return not (has_succeeded or self.has_only_complaints)

    def _tests(self) -> Iterator[CanaryTest]:
        limits, traffic = self.limits, self.traffic
        if every_run := self._every_run():
            yield every_run
        rates = (
            ("added_failures", traffic["errors"] + self._hung, limits.max_added_failures),
            ("added_trips", traffic["trips"], limits.max_added_trips),
            (
                "added_assertion_failures",
                traffic["assertions"],
                limits.max_added_assertion_failures,
            ),
            ("added_refusals", traffic["refusals"], limits.promote_below),
            (TOOL_ERRORS, traffic["tool_errors"], limits.reject_above),
        )
        if limits.max_success_loss is not None:
            yield self._success(limits.max_success_loss)
        for name, runs, limit in rates:
            if limit is not None:
                yield self._rate(name, self._share(runs), limit)
        if (limit := limits.max_handoff_change) is not None and traffic["handoffs"].any():
            handoffs = self._share(traffic["handoffs"])
            yield self._rate("more_handoffs", handoffs, limit)
            # An open conversation may yet be handed off.
            yield self._rate("fewer_handoffs", np.where(self.settled, 1 - handoffs, np.nan), limit)
        if limits.max_cost_ratio is not None:
            cost = traffic["cost_usd"] / (traffic["runs"] if traffic.is_interleaved else 1)
            yield self._ratio("cost", cost, limits.max_cost_ratio)
        if limits.max_latency_ratio is not None:
            grace_s = LATENCY_GRACE_S * traffic["steps"]
            yield self._ratio("latency", traffic["duration_s"], limits.max_latency_ratio, grace_s)

    def _match(self, among: Flags) -> Matching:
        return match_in_time(self.traffic["began_s"], self.is_canary, among)

    def _share(self, runs: Floats) -> Floats:
        """Return 1 for each conversation with such a run, or their share if routing is by run."""
        shares = runs / self.traffic["runs"] if self.traffic.is_interleaved else runs
        return np.minimum(shares, 1)

    def _reject_alpha(self, name: str) -> float:
        return self.limits.alpha * (_MAIN_SHARE if name in _MAIN_LIMITS else _OTHER_SHARE)

    def _rate(
        self, name: str, values: Floats, limit: float, matching: Matching | None = None
    ) -> CanaryTest:
        """Test how much more often the canary does something than the reference."""
        matching = matching or self.matching
        differences = _differences(matching, values)
        settled = np.where(self.settled, values, np.nan)
        own_alpha = self.limits.alpha * _OWN_RATE_SHARE
        # The reference's rate is at least 0, so a low rate of the canary's own is enough too.
        promoting = (
            (_betting_test(_known(settled[self.is_canary]), 0), own_alpha),
            (_betting_test(_differences(matching, settled), -1), self.limits.alpha - own_alpha),
        )

        def is_met(growth: float) -> bool:
            return any(betting.is_below(test, limit, alpha, growth) for test, alpha in promoting)

        test, alpha = _betting_test(differences, -1), self._reject_alpha(name)
        status: Status = "undecided"
        if test.rate > limit and betting.was_ever_above(differences, -1, limit, alpha):
            status = "broken"
        elif test.rate <= limit and is_met(1):
            status = "met"
        result = LimitResult(
            name=name,
            status=status,
            conversations=int((self.is_canary & (matching.groups >= 0) & ~np.isnan(values)).sum()),
            promote_below=limit,
            reject_above=limit,
        )
        if test.size:
            result = replace(
                result,
                estimate=test.rate,
                low=betting.lower_bound(test, alpha),
                high=min(betting.upper_bound(*promotion) for promotion in promoting),
            )
        growth = betting.growth_until(is_met) if status == "undecided" else None
        return CanaryTest(result, np.where(matching.groups >= 0, values, np.nan), growth)

    def _success(self, limit: float) -> CanaryTest:
        """Test the loss of success. Labels may be few, late, or given only to failures."""
        success, is_canary = self.traffic["success"], self.is_canary
        is_labelled = ~np.isnan(success)
        if not is_labelled.any():
            return _no_data(SUCCESS, limit, success)
        reported = self._share(self.traffic["unsuccessful"])
        if self.lacks_comparable_labels:
            return self._rate(SUCCESS, np.where(is_canary, success == 0, 0.0), _MAX_FAILING)
        if self.has_only_complaints:
            return self._rate(SUCCESS, reported, limit)

        test = self._rate(SUCCESS, 1 - success, limit, self._match(self.counted & is_labelled))
        status, alpha = test.result.status, self._reject_alpha(SUCCESS)
        if status == "broken":
            # Failures are often labelled first. Then the new labels look bad, while the share of
            # all conversations that failed is no higher than it was.
            differences = _differences(self.matching, reported)
            if not betting.was_ever_above(differences, -1, 0, alpha):
                status = "undecided"
        elif status == "undecided" and not test.is_over:
            usual = is_labelled[~is_canary].mean()
            awaited = min(int(usual * is_canary.sum() / 2), _ENOUGH_SPARSE_LABELS)
            if usual < 0.5 and is_labelled[is_canary].sum() >= awaited:
                # So few labels would take very long, and can only hold the verdict or reject.
                return self._rate(SUCCESS, reported, limit)
        return replace(test, result=replace(test.result, status=status))

    def _every_run(self) -> CanaryTest | None:
        """Return a broken limit if the canary has failed from its first run, beyond chance."""
        traffic, is_canary, limits = self.traffic, self.is_canary, self.limits
        if limits.max_added_failures is None:
            return None
        uses_labels = limits.max_success_loss is not None
        ended = traffic["runs"] - traffic["unfinished"]
        failures = traffic["failures" if uses_labels else "errors"]
        successes = traffic["successes"] * uses_labels
        succeeded = successes > 0
        ended_badly = (traffic["success"] == 0) & uses_labels & ~succeeded
        failed = ((failures >= ended) | ended_badly) & (ended > 0)
        own = np.flatnonzero(is_canary & self.counted & (ended > 0))
        streak = own[np.cumsum(~failed[own]) == 0]
        if 2 * len(streak) <= len(own) or succeeded[own].any():
            return None

        others = np.flatnonzero(~is_canary & (ended > 0))
        during = others[(others > streak[0]) & (others < streak[-1])]
        if len(during) >= _MIN_CONCURRENT and failed[during].mean() > _MAX_FAILING:
            return None  # Both are failing, as in an outage.
        others = np.append(others[others < streak[0]][-_RECENT_CONVERSATIONS:], during)
        needed, known = _MIN_FAILED_RUNS, ended
        if (traffic["errors"] < ended)[streak].any():
            if succeeded[others].any():
                others, known = others[succeeded[others] | failed[others]], failures + successes
            else:
                needed = _MIN_FAILED_RUNS_UNCOMPARED
        # A short conversation fails throughout more easily, so the runs must be a surprise too.
        chance = max(
            chance_of_streak(len(streak), int(failed[others].sum()), len(others)),
            chance_of_streak(
                *(int(n.sum()) for n in (failures[streak], failures[others], known[others]))
            ),
        )
        if ended[streak].sum() < needed or chance > self._reject_alpha(EVERY_RUN):
            return None
        values = np.full(len(failed), np.nan)
        values[own], values[others] = failed[own], failed[others]
        result = LimitResult(
            name=EVERY_RUN,
            status="broken",
            conversations=len(own),
            promote_below=None,
            reject_above=None,
            estimate=float(failed[own].mean() - failed[others].mean()),
        )
        return CanaryTest(result, values)

    def _ratio(
        self, name: str, values: Floats, limit: float, grace: Floats | None = None
    ) -> CanaryTest:
        """Test whether the canary takes more than `limit` times what the reference takes.

        If it takes r times as much, it has half of a pair's sum on average, once the reference's
        side is multiplied by r. That share is bounded, however long the amounts' tail is. In
        each pair, up to `grace` of what the canary takes beyond the reference is excused.
        """

        def pairs(amounts: Floats) -> Floats:
            both = np.array([self.matching.lasts(amounts, side) for side in (True, False)])
            if grace is not None:
                both[0] -= np.clip(both[0] - both[1], 0, self.matching.lasts(grace, True))
            known: Floats = both[:, ~np.isnan(both).any(axis=0)]
            return known

        def shares(both: Floats, ratio: float) -> Floats:
            own: Floats = both[0] / np.maximum(both[0] + ratio * both[1], 1e-300)
            return own.round(3)

        counted, settled = pairs(values), pairs(np.where(self.settled, values, np.nan))
        if not counted[1].sum():
            return _no_data(name, limit, values)
        total, alpha = float(counted[0].sum() / counted[1].sum()), self._reject_alpha(name)

        def is_under(ratio: float, growth: float = 1) -> bool:
            test = _betting_test(shares(settled, ratio), 0)
            return betting.is_below(test, 0.5, self.limits.alpha, growth)

        def is_over(ratio: float) -> bool:
            return betting.is_above(_betting_test(shares(counted, ratio), 0), 0.5, alpha)

        status: Status = "undecided"
        if total > limit and betting.was_ever_above(shares(counted, limit), 0, 0.5, alpha):
            status = "broken"
        elif total <= limit and is_under(limit):
            status = "met"
        high = betting.bisect(is_under, 0, _RATIO_RANGE)
        result = LimitResult(
            name=name,
            status=status,
            conversations=counted.shape[1],
            promote_below=limit,
            reject_above=limit,
            estimate=total,
            low=betting.bisect(lambda ratio: not is_over(ratio), 0, _RATIO_RANGE),
            high=high if high < _RATIO_RANGE else None,
            total_ratio=total,
        )
        can_be_met = status == "undecided" and total <= limit
        growth = betting.growth_until(lambda times: is_under(limit, times)) if can_be_met else None
        return CanaryTest(result, values, growth)


def compare_latest_release(traffic: CanaryTraffic, limits: GateLimits, now_s: float) -> Comparison:
    """Return the comparison of the canary's present release.

    A version that comes back after a rejection starts afresh, once its new conversations show no
    sign of that harm. Until then the rejection stands, so a late run does not lift it.
    """
    rows = np.flatnonzero(traffic.is_canary)

    def compare(start: int, end: int | None = None) -> Comparison:
        return Comparison(traffic.with_canary(rows[start:end]), limits, now_s)

    start = 0
    for returned in traffic.returns()[-_MAX_RETURNS:]:
        if not (broken := compare(start, returned).broken):
            continue
        if len(rows) - returned < _MIN_RETURNED:
            return compare(start, returned)
        harms = {test.result.name for test in broken}
        if not any(test.is_over and test.result.name in harms for test in compare(returned).tests):
            start = returned
    return compare(start)


def _no_data(name: str, limit: float, values: Floats) -> CanaryTest:
    result = LimitResult(
        name=name, status="no_data", conversations=0, promote_below=limit, reject_above=limit
    )
    return CanaryTest(result, values)


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _differences(matching: Matching, values: Floats) -> Floats:
    return _known(matching.means(values, True) - matching.means(values, False))


def _betting_test(values: Floats, lowest: float) -> BettingTest:
    return BettingTest.of(values, np.ones(len(values)), lowest)
