"""How many independent answers to draw for a step.

Sampling noise makes an equal model differ from the reference now and then. More draws average
that noise away, but each costs a call, so they go only to the kinds of step that show it.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

StepKind = Literal["wrote", "read", "replied"]
"""What the reference did in a step or a turn."""

_LEAST_DIFFERENCES = 2
_LEAST_SHARE_THAT_DIFFERS = 0.03
# Under noise, draws disagree with each other about three times as often as they all make the same
# departure from the reference. These leave a wide margin before a model is taken as deterministic.
_LEAST_REPEATED_DIFFERENCES = 4
_REPEATED_DIFFERENCES_PER_DISAGREEMENT = 8


@dataclass
class _Counts:
    steps: int = 0
    differences: int = 0
    repeated_differences: int = 0
    disagreements: int = 0


class DrawPolicy:
    """Chooses the number of draws from earlier steps of the same kind.

    Call `draws` before asking about a step, and `observe` afterwards. Choosing by the step's own
    first answer would bias the mean of its draws.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._counts: dict[StepKind, _Counts] = defaultdict(_Counts)

    def draws(self, kind: StepKind) -> int:
        """Return how many answers to draw for the next step of this kind."""
        seen = self._counts[kind]
        often_differs = (
            seen.differences >= _LEAST_DIFFERENCES
            and seen.differences > _LEAST_SHARE_THAT_DIFFERS * seen.steps
        )
        is_deterministic = seen.repeated_differences >= (
            _LEAST_REPEATED_DIFFERENCES
            + _REPEATED_DIFFERENCES_PER_DISAGREEMENT * seen.disagreements
        )
        return self._most if often_differs and not is_deterministic else 1

    def observe(self, kind: StepKind, *, differs: bool, draws_agree: bool | None) -> None:
        """Take note of a step that was answered.

        Args:
            differs: Whether the first draw's tool calls differ firmly from the reference's.
            draws_agree: Whether all draws made the same calls, or None if there was only one.
        """
        seen = self._counts[kind]
        seen.steps += 1
        seen.differences += differs
        seen.repeated_differences += differs and draws_agree is True
        seen.disagreements += draws_agree is False
