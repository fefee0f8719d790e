"""What the gate is given about one candidate, and which of its conversations have settled."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from shadowloop.analytics.gate.betting import Floats
from shadowloop.analytics.gate.conversations import Conversations, Flags
from shadowloop.analytics.gate.results import GateTarget
from shadowloop.records.gate_limits import GateLimits

Setting = Literal["configured", "default", "off", "none"]
"""How a control or a judge is set. With "none" there is no default for this kind of candidate."""

# Further trials of fewer cases than this are strays, and no control.
_LEAST_SHARE_WITH_CONTROL = 0.1
_TIME_GRAIN_S = 1e-3  # The transcripts of one import began within this.


class Unfinished(NamedTuple):
    """How many of a recorded version's trials have not come to an end."""

    unfinished: int = 0
    trials: int = 0

    @property
    def share(self) -> float:
        return self.unfinished / max(self.trials, 1)


@dataclass(frozen=True, kw_only=True)
class GateEvidence:
    target: GateTarget
    conversations: Conversations
    control: Setting = "none"
    judge: Setting = "none"
    is_human_reference: bool = False
    reference_write_tools: Collection[str] = ()
    live_versions: Sequence[str] = ()
    unfinished: Unfinished = field(default_factory=Unfinished)
    reference_unfinished: Unfinished = field(default_factory=Unfinished)
    budget_notes: Sequence[str] = ()
    """A sentence on each budget for lack of which some of the evidence is missing."""
    unshadowed_began_s: Sequence[float] = ()
    """When each conversation began that is due a shadow and has none yet."""
    expires_s: float = math.inf
    """When one of those stops being due, so that the store must be read again."""

    @property
    def has_control(self) -> bool:
        """Whether there is a noise floor. A configured control counts before it has answered."""
        rows = self.conversations
        compared = rows.flags("judged_steps") | (self.target.basis == "trials")
        answered = (rows.has_control & compared).sum()
        least = _LEAST_SHARE_WITH_CONTROL * compared.sum()
        return self.control == "configured" or bool(answered and answered >= least)

    @property
    def has_judge(self) -> bool:
        """Whether a judge has been asked about any of the conversations."""
        return bool(self.conversations.flags("asked_questions").any())

    def is_open(self, limits: GateLimits, now_s: float) -> Flags:
        """Return which conversations may go on, or still lack a shadow or a judge's answer."""
        rows = self.conversations
        is_open = rows.flags("can_continue") & (rows["active_s"] > now_s - limits.settle_after_s)
        is_open |= rows.flags("pending_steps")
        # A default control or judge is waited for once it has shown that it is running.
        lacks_control = rows.flags("awaits_control") | rows.flags("lacks_current_control")
        lacks_control &= rows.flags("judged_steps")
        has_begun = (rows.flags("judged_steps") & ~lacks_control).any()
        if self.control == "configured" or (self.control == "default" and has_begun):
            is_open |= lacks_control
        if self.judge != "off" and self.has_judge:
            is_open |= rows.flags("unasked_questions")
        return is_open

    def count_settled(self, limits: GateLimits, now_s: float) -> int:
        """Count the conversations before the first that is open and not yet overdue.

        Skipping an open one would favour short conversations and quick answers, which differ least.
        """
        rows = self.conversations
        # Shadowing stored runs starts the wait afresh, or none of them would be waited for.
        waited_from_s: Floats = np.fmax(rows["began_s"], rows["first_shadow_s"])
        blocks = self.is_open(limits, now_s) & (waited_from_s > now_s - limits.longest_wait_s)
        due = (began for began in self.unshadowed_began_s if began > now_s - limits.longest_wait_s)
        blocks |= rows["began_s"] > min(due, default=math.inf) + _TIME_GRAIN_S
        return int(blocks.argmax()) if blocks.any() else len(rows)
