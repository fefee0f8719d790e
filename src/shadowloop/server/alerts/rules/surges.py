"""The one test behind the rules on rates: is something more common of late than chance explains?

Windows are counted in conversations and not in minutes, so that one test suits any amount of
traffic. Every window that ends with the newest hit is tried. Its evidence is the logarithm of a
likelihood ratio, which exceeds x by chance with a probability of about exp(-x).
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shadowloop.records.errors import counted, listed
from shadowloop.server.alerts.rules.traffic import DAY_S, LiveRun, LiveTraffic
from shadowloop.server.config.alerts import SurgeRule
from shadowloop.server.stats.likelihood import Floats, kl_divergence

_FALSE_ALARMS_PER_DAY = 0.0003
"""The chance that one rate raises a false alarm in a day, if it is right at its threshold.

It is divided among the day's conversations, since each brings a new test. A steady rate is well
under its threshold, which leaves room for all rules together.
"""

_MIN_TESTS_PER_DAY = 40
_MIN_THRESHOLD = 0.01
_RECOVERY_EVIDENCE = 7.0
_MAX_VERSIONS = 4
"""How many of the latest versions are also tested by themselves."""


@dataclass(frozen=True)
class Conversations:
    """Recent conversations, newest first. A hit is one that shows what a rule looks for.

    Each counts once, because one that goes wrong tends to do so on every later turn.
    """

    runs: Sequence[LiveRun]
    """Each one's newest run that is a hit, or else its newest run."""

    is_hit: NDArray[np.bool_]

    @classmethod
    def of(cls, runs: Sequence[LiveRun], hits: Sequence[LiveRun]) -> Self:
        """Return the conversations of `runs`, which are newest first and include `hits`."""
        newest_hits = {run.conversation: run for run in reversed(hits)}
        chosen = {run.conversation: run for run in reversed(runs) if run.complete} | newest_hits
        kept = [run for run in runs if chosen.get(run.conversation) is run]
        return cls(kept, np.array([run.conversation in newest_hits for run in kept], np.bool_))

    def of_version(self, version: str | None) -> "Conversations":
        rows = [row for row, run in enumerate(self.runs) if run.version == version]
        return Conversations([self.runs[row] for row in rows], self.is_hit[rows])

    def hits(self) -> list[LiveRun]:
        return [self.runs[row] for row in np.flatnonzero(self.is_hit).tolist()]

    def live_versions(self) -> list[str | None]:
        """Return the latest versions, without those that have stopped getting their share."""
        rows: dict[str | None, list[int]] = {}
        for row, run in enumerate(self.runs):
            rows.setdefault(run.version, []).append(row)
        return [
            version
            for version, own in list(rows.items())[:_MAX_VERSIONS]
            if own[0] * len(own) / (own[-1] - own[0] + 1) < 2 * _RECOVERY_EVIDENCE
        ]


@dataclass(frozen=True)
class Threshold:
    """What a window's rate must exceed: a fixed limit, or the usual rate by a margin."""

    limit: float | None
    times_usual: float | None = None
    hits: int = 0
    conversations: int = 0
    """With `hits`, the totals of the past week, which include the window."""

    @classmethod
    def of(cls, rule: SurgeRule, hits: int, conversations: int) -> Self:
        if rule.above is not None:
            return cls(rule.above, None, hits, conversations)
        return cls(rule.always_above, rule.times_usual, hits, conversations)

    def usual(self, hits: Floats, sizes: Floats) -> Floats:
        """Return the rate outside each window."""
        return np.clip((self.hits - hits) / np.maximum(self.conversations - sizes, 1), 0, 1)

    def raised(self, hits: Floats, sizes: Floats) -> Floats:
        """Return the usual rate with its odds multiplied, so that a high rate can still rise."""
        usual, times = self.usual(hits, sizes), self.times_usual or 1
        return np.maximum(times * usual / (1 + (times - 1) * usual), _MIN_THRESHOLD)

    def over_usual(self, hits: Floats, sizes: Floats) -> Floats:
        """Return the evidence that each window is over the usual rate.

        That rate is an estimate, so the window must also differ from the rest in a test of two
        samples.
        """
        if self.times_usual is None:
            return np.zeros(len(sizes))
        rest, usual = np.maximum(self.conversations - sizes, 0), self.usual(hits, sizes)
        pooled = (hits + rest * usual) / (sizes + rest)
        differs = sizes * kl_divergence(hits / sizes, pooled) + rest * kl_divergence(usual, pooled)
        return np.minimum(differs, _evidence(hits, sizes, self.raised(hits, sizes)))

    def over_limit(self, hits: Floats, sizes: Floats) -> Floats:
        if self.limit is None:
            return np.zeros(len(sizes))
        return _evidence(hits, sizes, np.full(len(sizes), self.limit))


@dataclass(frozen=True)
class Surge:
    """A window of conversations that ends with the newest hit."""

    hits: Sequence[LiveRun]
    """The hits in the window, newest first."""

    conversations: int
    evidence: float = 0.0
    usual: float | None = None
    """The rate before the window, if that is what it exceeds."""

    @property
    def rate(self) -> float:
        return len(self.hits) / self.conversations

    @property
    def started_s(self) -> float:
        return min(run.started_s for run in self.hits)

    @property
    def share(self) -> str:
        return f"{len(self.hits):,} of {counted(self.conversations, 'recent conversation')}"

    @property
    def commonest_version(self) -> str | None:
        return Counter(run.version for run in self.hits).most_common(1)[0][0]

    def subject(self, agent: str) -> str:
        """Return the agent with the versions that have a tenth of the hits, as "support v2"."""
        counts = Counter(run.version for run in self.hits).most_common(_MAX_VERSIONS)
        names = [name[:60] for name, count in counts if name and 10 * count >= len(self.hits)]
        return f"{agent} {listed(names)}".rstrip()


def evidence_needed(traffic: LiveTraffic, now_s: float) -> float:
    """Return the evidence that a surge needs, which grows with the tests of a day."""
    days = (now_s - (traffic.baseline.first_s or now_s)) / DAY_S
    per_day = max(traffic.baseline.conversations, len(traffic.runs)) / max(days, 1)
    return math.log(max(per_day, _MIN_TESTS_PER_DAY) / _FALSE_ALARMS_PER_DAY)


def week_total(traffic: LiveTraffic, in_baseline: int, recent: Sequence[LiveRun]) -> int:
    """Return a count of the baseline with the recent conversations that it lacks."""
    newer = sum(run.active_s >= traffic.baseline.until_s for run in recent)
    return max(in_baseline + newer, len(recent))


def find_surge(
    recent: Conversations,
    threshold: Threshold,
    needed: float,
    since_s: float,
    *,
    until_recovered: bool = False,
) -> Surge | None:
    """Return the most significant surge, in all the conversations or in one live version's.

    Its newest hit must be after `since_s`. With `until_recovered`, good conversations since that
    hit end it too.
    """
    groups: Iterable[Conversations] = [recent]
    if len({run.version for run in recent.runs}) > 1:
        groups = [recent, *map(recent.of_version, recent.live_versions())]
    surges = (
        surge_of(hits, group.is_hit, threshold, needed, until_recovered=until_recovered)
        for group in groups
        if (hits := group.hits()) and hits[0].active_s >= since_s
    )
    return max(filter(None, surges), key=lambda surge: surge.evidence, default=None)


def surge_of(
    runs: Sequence[LiveRun],
    is_hit: NDArray[np.bool_],
    threshold: Threshold,
    needed: float,
    *,
    until_recovered: bool = False,
) -> Surge | None:
    """Return the most significant surge in one series. `runs` has a run for each hit."""
    rows = np.flatnonzero(is_hit)
    # The best window begins and ends with a hit.
    hits, sizes = np.arange(1.0, len(rows) + 1), rows - rows[0] + 1.0
    over_usual = threshold.over_usual(hits, sizes)
    evidence = np.maximum(over_usual, threshold.over_limit(hits, sizes))
    while len(evidence) and evidence[best := int(evidence.argmax())] >= needed:
        is_relative = over_usual[best] >= needed
        limit = threshold.raised(hits, sizes)[best] if is_relative else threshold.limit or 0
        start = 0 if until_recovered else rows[0]
        good = _recovered(is_hit[start : rows[best]], hits[best] / sizes[best], limit)
        if not good:
            usual = float(threshold.usual(hits, sizes)[best]) if is_relative else None
            return Surge(runs[: best + 1], int(sizes[best]), float(evidence[best]), usual)
        # That surge is over, but the conversations since then may hold a milder one.
        evidence = evidence[: rows.searchsorted(start + good)]
    return None


def _recovered(is_hit: NDArray[np.bool_], rate: float, limit: float) -> int:
    """Return how many of the newest conversations show that the rate is back at the limit, or 0."""
    limit = min(max(limit, 1e-9), 0.99)
    rate = min(rate, max(0.9, (1 + limit) / 2))  # One good conversation must not end an outage.
    steps = np.where(is_hit, math.log(limit / rate), math.log((1 - limit) / (1 - rate)))
    evidence = np.cumsum(steps)
    return int(evidence.argmax()) + 1 if evidence.max(initial=0) >= _RECOVERY_EVIDENCE else 0


def _evidence(hits: Floats, sizes: Floats, limits: Floats) -> Floats:
    rates = hits / sizes
    return np.where(rates > limits, sizes * kl_divergence(rates, limits), 0)
