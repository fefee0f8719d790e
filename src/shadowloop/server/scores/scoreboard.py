"""A replay's finished trials, and the scoreboard that is made of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

from shadowloop.records.faults import FaultOutcome
from shadowloop.server.facts.replays import ConditionKind
from shadowloop.server.facts.suites import Split

K = TypeVar("K")


class ScoredTurn(NamedTuple):
    depth: int
    steps_before: int
    is_probe: bool
    correct: bool
    duration_s: float


@dataclass(frozen=True, slots=True)
class ScoredTrial:
    """The fields are columns of `replay_trials`. `failures` is JSON."""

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
        """It passed, and needed no excuse to."""
        return self.passed and self.completed


def of_kind(trials: Iterable[ScoredTrial], *kinds: ConditionKind) -> list[ScoredTrial]:
    return [trial for trial in trials if trial.kind in kinds]


def grouped(
    trials: Iterable[ScoredTrial], key: Callable[[ScoredTrial], K]
) -> dict[K, list[ScoredTrial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return dict(groups)


Unit = Literal["share", "usd", "seconds", "times"]
# `unchecked` is a finished replay with no thresholds.
Verdict = Literal["pass", "fail", "unfinished", "unchecked"]


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval, from this many cases. Without a value, `reason` says why."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    cases: int = 0
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class CandidateScore(Estimate):
    """`name` is its key in the settings. `weight` is 0 for one that is no part of the total."""

    name: str
    title: str
    definition: str
    unit: Unit = "share"
    weight: float = 0.0

    def written(self, value: float | None) -> str:
        """A value of this score, a bound of it, or a limit on it."""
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
    """`change` is `passed` less that of the clean trials of the same cases."""

    name: str
    kind: str
    level: float | None
    trials: int
    passed: Estimate
    change: Estimate
    outcomes: Mapping[FaultOutcome, int]


@dataclass(frozen=True)
class FailingCase:
    """`criteria` are those that were not met, and `details` and `run_ids` the first few."""

    case_id: str
    condition: str
    failed: int
    trials: int
    criteria: tuple[str, ...]
    details: tuple[str, ...]
    run_ids: tuple[str, ...]


@dataclass(frozen=True)
class ThresholdCheck:
    """A threshold on the score `name`. `value` is what was held to it, and `reason` a sentence."""

    name: str
    limit: float
    on: Literal["estimate", "bound"]
    value: float | None
    passed: bool
    reason: str


@dataclass(frozen=True)
class PublicScore:
    benchmark: str
    score: float
    minimum: float | None


@dataclass(frozen=True)
class ScreenedOut:
    candidate: str
    reason: str
    public: tuple[PublicScore, ...]


@dataclass(frozen=True)
class CandidateScores:
    """One candidate on one split.

    scores: by name, in the order to show them, `total` first. Each is there, with a value or not.
    left_out: the scores with a weight that the total lacks.
    trials: the finished ones of this split, which are all that is scored.
    unfinished: of any split, since a trial that never began has none.
    improvised_share: of the trials, those with a read that the recording could not answer.
    unmet_faults: trials under faults that met none.
    on_front: whether it is on the Pareto front of accuracy, cost and latency.
    failing: the worst of the `failing_count` pairs of a case and a condition.
    """

    candidate: str
    split: Split
    verdict: Verdict
    reasons: tuple[str, ...]
    checks: tuple[ThresholdCheck, ...]
    scores: Mapping[str, CandidateScore]
    left_out: tuple[str, ...]
    pass_k: tuple[ScorePoint, ...]
    by_fault_rate: tuple[ScorePoint, ...]
    by_turn: tuple[ScorePoint, ...]
    probes_by_steps: tuple[ScorePoint, ...]
    conditions: tuple[ConditionScores, ...]
    outcomes: Mapping[FaultOutcome, int]
    unmet_faults: int
    crosstalk: int
    cases: int
    trials: int
    unfinished: int
    improvised_share: float | None
    on_front: bool
    public: tuple[PublicScore, ...]
    failing: tuple[FailingCase, ...]
    failing_count: int


@dataclass(frozen=True, kw_only=True)
class ScoreDifference(Estimate):
    """`first` less `second` in one score. `better` is None where the interval holds 0."""

    split: Split
    score: str
    first: str
    second: str
    better: str | None


@dataclass(frozen=True)
class ReplaySummary:
    """`planned` and `finished` count trials."""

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
    """`candidates` has those of `main` before those of `holdout`, each by falling total.

    `definitions` are of what is no `CandidateScore`: the curves, the intervals, differences
    and the front.
    """

    replay: ReplaySummary
    candidates: tuple[CandidateScores, ...]
    differences: tuple[ScoreDifference, ...]
    screened_out: tuple[ScreenedOut, ...]
    definitions: Mapping[str, str]
    notes: tuple[str, ...]

    @property
    def splits(self) -> tuple[Split, ...]:
        return tuple(dict.fromkeys(each.split for each in self.candidates))

    @property
    def passed(self) -> bool:
        return all(each.verdict in ("pass", "unchecked") for each in self.candidates)
