"""What the gate is given, and what it answers. Neither holds any text from a conversation."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shadowloop.analytics.gate.conversations import Conversations
from shadowloop.analytics.gate.standings import Standing

Verdict = Literal["promote", "hold", "reject"]
Basis = Literal["trials", "step shadows", "run shadows"]


@dataclass(frozen=True, kw_only=True)
class Subject:
    """Who is compared with whom. A shadow has a `definition`."""

    agent: str
    candidate: str
    reference: str | None = None
    basis: Basis | None = None
    definition: str | None = None


@dataclass(frozen=True, kw_only=True)
class Observed:
    """`trips`, `blocked` and `assertions` count the candidate's runs by rule, settled or not.

    `last_shadow_s` is when a live run was last mirrored, and None where none was.
    At `expires_s` a run stops being owed a shadow, so the store must be read again.
    """

    subject: Subject
    conversations: Conversations
    has_control: bool
    trips: Mapping[str, int] = field(default_factory=dict)
    blocked: Mapping[str, int] = field(default_factory=dict)
    assertions: Mapping[str, int] = field(default_factory=dict)
    blocked_runs: int = 0
    last_shadow_s: float | None = None
    expires_s: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Counts:
    """All but `waiting` are of settled conversations."""

    settled: int = 0
    waiting: int = 0
    overdue: int = 0  # still open, and counted as they stand
    compared: int = 0
    evidence: int = 0
    forgiven: int = 0
    unjudged_replies: int = 0
    unjudged_share: float | None = None
    coverage: float | None = None
    failed_controls: float | None = None


@dataclass(frozen=True, kw_only=True)
class Reviews:
    """Pairs in settled conversations whose difference counts and could be excused."""

    reviewable: int = 0
    reviewed: int = 0
    excused: int = 0
    control_reviewable: int = 0
    control_reviewed: int = 0
    control_excused: int = 0
    blind: int = 0


@dataclass(frozen=True, kw_only=True)
class Success:
    """Rates on the conversations in which both outcomes are known."""

    conversations: int
    candidate: float
    reference: float


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """`reasons` has what decided the verdict first, and then what a reader should know beside it.

    `more_conversations` and `more_runs` are None unless more of the same would end a hold.
    """

    verdict: Verdict
    reasons: Sequence[str]
    subject: Subject
    more_conversations: int | None = None
    more_runs: int | None = None
    has_control: bool = False
    conversations: Counts = Counts()
    reviews: Reviews = Reviews()
    success: Success | None = None
    limits: Sequence[Standing] = ()

    @classmethod
    def without_evidence(cls, subject: Subject, reason: str) -> "Ruling":
        return cls(verdict="hold", reasons=[reason], subject=subject)

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        subject = fields.pop("subject")
        return {"verdict": self.verdict, **subject, **fields}
