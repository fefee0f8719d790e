"""The input and output of scoring: a replay's finished trials, and its scoreboard."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

from shadowloop.records.faults import FaultOutcome
from shadowloop.server.facts.replays import ConditionKind
from shadowloop.server.facts.suites import Split

K = TypeVar("K")


Unit = Literal["share", "usd", "seconds", "times"]
# `unchecked` is a finished replay with no thresholds.
Verdict = Literal["pass", "fail", "unfinished", "unchecked"]


class ScoredTurn(NamedTuple):
    """One turn of a trial. `depth` is the number of the user's message."""

    depth: int
    steps_before: int
    is_probe: bool
    correct: bool
    duration_s: float


@dataclass(frozen=True, slots=True)
class ScoredTrial:
    """A finished trial, with the columns of `replay_trials`. `failures` is JSON."""

    run_id: str
    candidate: str
    case_id: str
    passed: bool
    completed: bool
    split: Split = "main"
    kind: ConditionKind = "clean"
    condition: str = "clean"
    level: float | None = None
    outcome: FaultOutcome | None = None
    failures: str = "[]"
    improvised_reads: int = 0
    crosstalk: int = 0
    cost_usd: float | None = None
    turns: Sequence[ScoredTurn] = ()

    @property
    def is_done(self) -> bool:
        """Whether the trial passed with its task completed, and not only by failing gracefully."""
        return self.passed and self.completed


def of_kind(trials: Iterable[ScoredTrial], *kinds: ConditionKind) -> list[ScoredTrial]:
    """Return the trials whose condition is of one of these kinds."""
    return [trial for trial in trials if trial.kind in kinds]


def grouped(
    trials: Iterable[ScoredTrial], key: Callable[[ScoredTrial], K]
) -> dict[K, list[ScoredTrial]]:
    """Return the trials grouped by `key`, in their order."""
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return dict(groups)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, from `cases` cases. Without a value, `reason` says why."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    cases: int = 0
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class CandidateScore(Estimate):
    """One score of one candidate."""

    name: str
    """Its key in the settings."""
    title: str
    definition: str
    unit: Unit = "share"
    weight: float = 0.0
    """Its weight in the total. It is 0 for a score that is not part of the total."""

    def written(self, value: float | None) -> str:
        """Return a value, a bound or a limit of this score as text."""
        if value is None:
            return "-"
        forms = {"share": "{:.1%}", "usd": "${:,.4f}", "seconds": "{:,.2f} s", "times": "{:.2f}x"}
        return forms[self.unit].format(value)


@dataclass(frozen=True, kw_only=True)
class ScorePoint(Estimate):
    """A share on a curve. `x` is a k, a fault rate, or where a range of turns or steps starts."""

    x: float
    label: str


@dataclass(frozen=True)
class ConditionScores:
    """One candidate's results under one condition."""

    name: str
    kind: str
    level: float | None
    trials: int
    passed: Estimate
    change: Estimate
    """`passed` minus the pass rate of the clean trials of the same cases."""
    outcomes: Mapping[FaultOutcome, int]


@dataclass(frozen=True)
class FailingCase:
    """A case that failed under one condition.

    `criteria` are those that were not met. `details` and `run_ids` are the first few examples.
    """

    case_id: str
    condition: str
    failed: int
    trials: int
    criteria: tuple[str, ...]
    details: tuple[str, ...]
    run_ids: tuple[str, ...]


@dataclass(frozen=True)
class ThresholdCheck:
    """The result of checking the score `name` against a threshold."""

    name: str
    limit: float
    on: Literal["estimate", "bound"]
    value: float | None
    """The estimate or the bound that was compared with `limit`."""
    passed: bool
    reason: str


@dataclass(frozen=True)
class PublicScore:
    """A candidate's score on a public benchmark, as entered in the settings."""

    benchmark: str
    score: float
    minimum: float | None


@dataclass(frozen=True)
class ScreenedOut:
    """A candidate that was not replayed, because a public score is below its minimum."""

    candidate: str
    reason: str
    public: tuple[PublicScore, ...]


@dataclass(frozen=True)
class CandidateScores:
    """All the results of one candidate on one split."""

    candidate: str
    split: Split
    verdict: Verdict
    reasons: tuple[str, ...]
    checks: tuple[ThresholdCheck, ...]
    scores: Mapping[str, CandidateScore]
    """Every score by name, with a value or not, in display order with `total` first."""
    left_out: tuple[str, ...]
    """The scores that have a weight but no data, and so are not in the total."""
    pass_k: tuple[ScorePoint, ...]
    by_fault_rate: tuple[ScorePoint, ...]
    by_turn: tuple[ScorePoint, ...]
    probes_by_steps: tuple[ScorePoint, ...]
    conditions: tuple[ConditionScores, ...]
    outcomes: Mapping[FaultOutcome, int]
    unmet_faults: int
    """How many trials under faults met none."""
    crosstalk: int
    cases: int
    trials: int
    """The finished trials of this split. Only these are scored."""
    unfinished: int
    """The unfinished trials of any split, since a trial that never began has no split."""
    improvised_share: float | None
    """The share of trials with a read that the recording could not answer."""
    on_front: bool
    """Whether it is on the Pareto front of accuracy, cost and latency."""
    public: tuple[PublicScore, ...]
    failing: tuple[FailingCase, ...]
    """The worst of the `failing_count` pairs of a case and a condition."""
    failing_count: int


@dataclass(frozen=True, kw_only=True)
class ScoreDifference(Estimate):
    """`first` minus `second` in one score. `better` is None if the interval contains 0."""

    split: Split
    score: str
    first: str
    second: str
    better: str | None


@dataclass(frozen=True)
class ReplaySummary:
    """One replay and its progress. `planned` and `finished` count trials."""

    replay_id: str
    agent: str
    suite: str
    seed: int
    started_at: datetime
    candidates: tuple[str, ...]
    conditions: tuple[str, ...]
    planned: int
    finished: int
    charged_usd: float | None
    """What counted against the budget. It is None for a cost that was neither known nor assumed."""
    is_estimate: bool = False
    """Whether the true cost is unknown, because a price or some usage is."""

    @property
    def is_finished(self) -> bool:
        return self.finished == self.planned


@dataclass(frozen=True)
class Scoreboard:
    """The scores of every candidate in one replay."""

    replay: ReplaySummary
    candidates: tuple[CandidateScores, ...]
    """Those of `main` come before those of `holdout`, each by descending total."""
    differences: tuple[ScoreDifference, ...]
    screened_out: tuple[ScreenedOut, ...]
    definitions: Mapping[str, str]
    """The definitions of the curves, the intervals, the differences and the front."""
    notes: tuple[str, ...]

    @property
    def splits(self) -> tuple[Split, ...]:
        return tuple(dict.fromkeys(scored.split for scored in self.candidates))

    @property
    def passed(self) -> bool:
        return all(scored.verdict in ("pass", "unchecked") for scored in self.candidates)
