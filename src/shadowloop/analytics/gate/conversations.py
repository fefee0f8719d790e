"""What the gate knows of each conversation, and which of them have settled."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shadowloop.analytics.gate.betting import Floats
from shadowloop.records.gate_limits import GateLimits

Flags = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Conversations:
    """A column for each fact, in the order that the conversations began. NaN is unknown.

    Trials of one case are not independent, so they share a row, which holds their mean.
    """

    waited_from_s: Floats
    active_s: Floats
    can_continue: Flags
    lacks_shadows: Flags

    runs: Floats
    due_steps: Floats
    judged_steps: Floats
    hides_a_write: Flags  # the reference wrote in a step that was due and not judged

    is_compared: Flags
    acted: Floats  # some side wrote, or did whatever else is the evidence
    missed: Floats
    extra: Floats
    unjudged: Floats  # no difference was found, but a reply that is evidence has no verdict
    forgiven: Floats
    control_missed: Floats
    control_extra: Floats
    control_unknown: Floats
    more_handoffs: Floats
    fewer_handoffs: Floats

    # As reviewed: if every review that is lacking went against that side, and if none did.
    missed_at_most: Floats
    missed_at_least: Floats
    extra_at_most: Floats
    extra_at_least: Floats
    control_missed_at_most: Floats
    control_missed_at_least: Floats
    control_extra_at_most: Floats
    control_extra_at_least: Floats

    # Counts of pairs, and NaN where the conversation has none to review.
    reviewable: Floats
    reviewed: Floats
    excused: Floats
    control_reviewable: Floats
    control_reviewed: Floats
    control_excused: Floats
    reviewed_blind: Floats

    failed: Floats
    reference_failed: Floats
    tripped: Floats
    reference_tripped: Floats
    broke_assertion: Floats
    baseline_broke_assertion: Floats
    success: Floats
    reference_success: Floats
    cost_usd: Floats
    reference_cost_usd: Floats
    model_s: Floats
    reference_model_s: Floats
    timed_steps: Floats

    def __len__(self) -> int:
        return len(self.runs)

    def first(self, count: int) -> "Conversations":
        return Conversations(**{name: column[:count] for name, column in vars(self).items()})


def is_open(conversations: Conversations, limits: GateLimits, now_s: float) -> Flags:
    is_recent = conversations.active_s > now_s - limits.settle_after_s
    return conversations.lacks_shadows | (conversations.can_continue & is_recent)


def count_settled(conversations: Conversations, limits: GateLimits, now_s: float) -> int:
    """Those before the first that is still open, unless that one has been waited for too long.

    Skipping an open one would favour short conversations and quick answers, which differ least.
    """
    is_awaited = conversations.waited_from_s > now_s - limits.longest_wait_s
    blocks = is_open(conversations, limits, now_s) & is_awaited
    return int(blocks.argmax()) if blocks.any() else len(conversations)
