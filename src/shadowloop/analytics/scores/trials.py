"""A finished trial of a replay, as the scores need it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from shadowloop.records.faults import FaultOutcome
from shadowloop.records.replays import ConditionKind
from shadowloop.records.suites import Split

K = TypeVar("K")


class Turn(NamedTuple):
    depth: int
    steps_before: int
    is_probe: bool
    correct: bool
    duration_s: float


@dataclass(frozen=True, slots=True)
class Trial:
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
    turns: Sequence[Turn] = ()

    @property
    def is_done(self) -> bool:
        """It passed, and needed no excuse to."""
        return self.passed and self.completed


def of_kind(trials: Iterable[Trial], *kinds: ConditionKind) -> list[Trial]:
    return [trial for trial in trials if trial.kind in kinds]


def grouped(trials: Iterable[Trial], key: Callable[[Trial], K]) -> dict[K, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return dict(groups)
