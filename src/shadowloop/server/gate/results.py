"""What the gate answers. It holds names, counts and rates, and no text from a conversation."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["promote", "hold", "reject"]
Basis = Literal["trials", "step shadows", "run shadows"]
Status = Literal["met", "broken", "undecided", "no_data"]


@dataclass(frozen=True, kw_only=True)
class GateTarget:
    """Who is compared with whom. A shadow has a `definition`."""

    agent: str
    candidate: str
    reference: str | None = None
    basis: Basis | None = None
    definition: str | None = None


@dataclass(frozen=True, kw_only=True)
class AsReviewed:
    """How much more often the candidate was worse than better, by a random sample of reviews."""

    status_before: Status
    """The limit's status by the rate of differences alone."""
    at_best: float
    at_worst: float
    """Here "both wrong" and skipped conversations count as worse."""
    low: float
    high: float
    reviews: int


@dataclass(frozen=True, kw_only=True)
class LimitResult:
    """How the candidate stands against one limit. Figures are net rates, or else ratios."""

    name: str
    status: Status
    conversations: int
    promote_below: float | None
    reject_above: float | None
    estimate: float | None = None
    """It counts what is unknown as different."""
    low: float | None = None
    high: float | None = None
    """Promotion goes by `high`, and rejection by `low`. None is no bound."""
    noise_floor: float | None = None
    total_ratio: float | None = None
    """The ratio of the sums, where `estimate` gives each conversation the same say."""
    as_reviewed: AsReviewed | None = None

    @property
    def is_overruled(self) -> bool:
        return self.as_reviewed is not None and self.as_reviewed.status_before != self.status


@dataclass(frozen=True, kw_only=True)
class ConversationCounts:
    """Counts of conversations. All but `waiting` are of settled ones."""

    settled: int = 0
    waiting: int = 0
    overdue: int = 0
    """Still open after `longest_wait_s`."""
    compared: int = 0
    evidence: int = 0
    """Those in which a side wrote, or did what else the `evidence` setting names."""
    forgiven: int = 0
    """Those that differ, and in which only the candidate succeeded."""
    unjudged_replies: int = 0
    unjudged_share: float | None = None
    """The share that could not be compared, or in which something is still unknown."""
    coverage: float | None = None
    failed_controls: float | None = None


@dataclass(frozen=True, kw_only=True)
class ReviewCounts:
    """Counts of settled conversations that have a difference to review."""

    reviewable: int = 0
    reviewed: int = 0
    excused: int = 0
    control_reviewable: int = 0
    control_reviewed: int = 0
    control_excused: int = 0
    blind: int = 0
    judged: int = 0
    """The reviewed ones on which the judge gave an opinion too."""
    judge_agreed: int = 0


@dataclass(frozen=True, kw_only=True)
class SuccessRates:
    """Rates on the conversations in which both outcomes are known."""

    conversations: int
    candidate: float
    reference: float


@dataclass(frozen=True, kw_only=True)
class GateResult:
    verdict: Verdict
    summary: str = field(init=False)
    """What to do, and the main reason."""
    reasons: Sequence[str]
    """Whole sentences. The first is the main reason for the verdict."""
    subject: GateTarget
    not_checked: Sequence[str] = ()
    next_step: str | None = None
    more_conversations: int | None = None
    more_runs: int | None = None
    """This and `more_conversations` are None unless more of the same would end a hold."""
    more_reviews: int | None = None
    """About how many more reviews would tell who is right, where that is the open question."""
    has_control: bool = False
    conversations: ConversationCounts = ConversationCounts()
    reviews: ReviewCounts = ReviewCounts()
    success: SuccessRates | None = None
    limits: Sequence[LimitResult] = ()

    @classmethod
    def without_evidence(
        cls, target: GateTarget, reason: str, next_step: str | None = None
    ) -> "GateResult":
        return cls(verdict="hold", reasons=[reason], subject=target, next_step=next_step)

    def __post_init__(self) -> None:
        candidate, reference = self.subject.candidate, self.subject.reference
        is_named = reference not in (None, "human", "unversioned", candidate)
        keep = f"Keep {reference}" if is_named else f"Do not ship {candidate}"
        advice = {"promote": f"Ship {candidate}", "hold": f"{keep} for now", "reject": keep}
        reason = self.reasons[0]
        if advice[self.verdict].endswith(f" {candidate}") and reason.startswith(f"{candidate} "):
            reason = f"It{reason.removeprefix(candidate)}"
        object.__setattr__(self, "summary", f"{advice[self.verdict]}. {reason}")

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        target = fields.pop("subject")
        return {"verdict": self.verdict, "summary": self.summary, **target, **fields}
