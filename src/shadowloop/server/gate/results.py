"""The gate's result, as Python callers and the JSON get it.

It holds names, counts and rates, and no text from a conversation.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["promote", "hold", "reject"]
Basis = Literal["trials", "step shadows", "run shadows", "live traffic"]
"""What the candidate's evidence comes from."""
Stage = Literal["shadow", "canary"]
"""The step of a rollout that asks: starting the canary, or promoting it."""
Status = Literal["met", "broken", "undecided", "no_data"]
"""The result of testing one limit."""


@dataclass(frozen=True, kw_only=True)
class GateTarget:
    """The candidate to decide on, and the reference that it is compared with."""

    agent: str
    candidate: str
    reference: str | None = None
    """None asks for the agent's current reference."""
    basis: Basis | None = None
    definition: str | None = None
    """The hash of a shadow's configuration. It is None for recorded trials."""


@dataclass(frozen=True, kw_only=True)
class AsReviewed:
    """The net share of conversations in which the candidate was worse, estimated from reviews."""

    status_before: Status
    """The limit's status by the rate of differences alone."""
    at_best: float
    at_worst: float
    """The estimate when "both wrong" and skipped conversations count as worse."""
    low: float
    high: float
    reviews: int


@dataclass(frozen=True, kw_only=True)
class LimitResult:
    """The result of testing one limit.

    Figures are rates net of the noise floor. For cost and latency they are ratios.
    """

    name: str
    status: Status
    conversations: int
    promote_below: float | None
    reject_above: float | None
    estimate: float | None = None
    """The observed rate, counting what is unknown as different."""
    low: float | None = None
    """The confidence bound that rejection uses. None means that there is no bound."""
    high: float | None = None
    """The confidence bound that promotion uses. None means that there is no bound."""
    noise_floor: float | None = None
    """How often the control differs from the reference."""
    total_ratio: float | None = None
    """The ratio of the sums. In contrast, `estimate` weights all conversations equally."""
    as_reviewed: AsReviewed | None = None

    @property
    def is_overruled(self) -> bool:
        """Whether reviews changed the status that the rate alone gave."""
        return self.as_reviewed is not None and self.as_reviewed.status_before != self.status


@dataclass(frozen=True, kw_only=True)
class ConversationCounts:
    """Counts of conversations. All but `waiting` are of settled ones."""

    settled: int = 0
    waiting: int = 0
    overdue: int = 0
    """Those that were still open after `longest_wait_s`."""
    compared: int = 0
    """Those with all their answers, on which the limits are tested."""
    evidence: int = 0
    """Those in which a side wrote, or did what else the `evidence` setting names."""
    forgiven: int = 0
    """Those that differ, and in which only the candidate succeeded."""
    unjudged_replies: int = 0
    unjudged_share: float | None = None
    """The share that could not be compared, or in which something is still unknown."""
    coverage: float | None = None
    """The share of the chosen steps that the candidate was judged on."""
    failed_controls: float | None = None
    """The share of compared conversations in which the control failed or is missing."""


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
    """Each side's success rate, in the conversations in which both outcomes are known."""

    conversations: int
    candidate: float
    reference: float


@dataclass(frozen=True, kw_only=True)
class GateResult:
    """A verdict on one candidate, with its reasons and the result of each limit."""

    verdict: Verdict
    summary: str = field(init=False)
    """What to do, and the main reason."""
    reasons: Sequence[str]
    """Whole sentences. The first is the main reason for the verdict."""
    subject: GateTarget
    version: str | None = None
    """The live version that was judged, if the verdict is on a canary."""
    not_checked: Sequence[str] = ()
    next_step: str | None = None
    more_conversations: int | None = None
    more_runs: int | None = None
    """How many more runs would end a hold. Like `more_conversations`, None if more would not."""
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
        """Return a hold for a candidate that has nothing to compare."""
        return cls(verdict="hold", reasons=[reason], subject=target, next_step=next_step)

    def __post_init__(self) -> None:
        candidate, reference = self.subject.candidate, self.subject.reference
        is_named = reference not in (None, "human", "unversioned", candidate)
        keep = f"Keep {reference}" if is_named else f"Do not ship {candidate}"
        advice = {"promote": f"Ship {candidate}", "hold": f"{keep} for now", "reject": keep}
        if self.version:
            advice |= {
                "hold": f"Do not promote {candidate} yet",
                "reject": f"Roll back {candidate}",
            }
        reason = self.reasons[0]
        if advice[self.verdict].endswith(f" {candidate}") and reason.startswith(f"{candidate} "):
            reason = f"It{reason.removeprefix(candidate)}"
        object.__setattr__(self, "summary", f"{advice[self.verdict]}. {reason}")

    def as_json(self) -> dict[str, Any]:
        """Return the result as `shadowloop gate --json` prints it."""
        fields = dataclasses.asdict(self)
        target = fields.pop("subject")
        return {"verdict": self.verdict, "summary": self.summary, **target, **fields}
