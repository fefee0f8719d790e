"""The conversations of a load, each with its canary."""

from collections.abc import Sequence
from dataclasses import dataclass

from shadowloop.records.formats.values import json_text
from shadowloop.records.messages import estimate_text_tokens
from shadowloop.records.suites import Case
from shadowloop.rules.replay.crosstalk import canary_for


@dataclass(frozen=True)
class Conversation:
    """`may_see` are its own canary, and those of the trials that are the same person's."""

    case: Case
    trial: int
    canary: str
    may_see: tuple[str, ...]

    @property
    def opening_tokens(self) -> int:
        """Of its first request, as recorded."""
        case = self.case
        tools = json_text(case.tools) if case.tools else None
        texts = case.instructions, tools, case.greeting, case.turns[0].user
        return sum(map(estimate_text_tokens, texts))


def copies_of(cases: Sequence[Case], at_once: int) -> list[int]:
    """Every case is played, and a small suite is repeated evenly until it fills the load."""
    each, rest = divmod(max(at_once, len(cases)), len(cases))
    return [each + (place < rest) for place in range(len(cases))]


def canary_of(case: Case, trial: int, seed: int) -> str:
    return canary_for(str(seed), case.id, str(trial))


def conversations_of(case: Case, trials: int, seed: int, *, is_only: bool) -> list[Conversation]:
    """A case's `context` may name a customer or a session, by which an agent rightly remembers.

    Its trials may then see each other, unless it `is_only`, where that would leave no check.
    """
    canaries = tuple(canary_of(case, trial, seed) for trial in range(trials))
    are_one = not is_only and any(turn.context for turn in case.turns)
    return [
        Conversation(case, trial, canary, canaries if are_one else (canary,))
        for trial, canary in enumerate(canaries)
    ]
