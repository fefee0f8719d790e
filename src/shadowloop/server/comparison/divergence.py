"""Rates of divergence over a candidate's draws, and the sampling of runs for a candidate.

A draw is one answer to a question. The candidate and the control may each give several.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from shadowloop.records.base import derive_id
from shadowloop.server.comparison.decisions import (
    PROSE,
    REPLIES,
    Aspect,
    Decision,
    Differences,
    any_differs,
)
from shadowloop.server.config.candidates import SamplingSettings


class Rates(NamedTuple):
    """How often each side differed.

    The high rates count unknown as different, and the low rates do not.
    """

    candidate_low: float = 0.0
    candidate_high: float = 0.0
    control_low: float = 0.0
    control_high: float = 0.0


class Score(NamedTuple):
    """One aspect's divergence in a step, a turn or a whole conversation."""

    aspect: Aspect
    anywhere: Rates
    """The chance that at least one step or turn differs."""
    total: Rates
    """The number of steps or turns that differ."""
    is_open: bool
    """Whether the candidate's first draw is anything but plainly the same."""
    differs: bool | None
    """Whether the candidate's first draw differs. None is unknown."""
    control_differs: bool
    """Whether the control's first draw is known to differ."""

    def without_control(self) -> "Score":
        """Return the score of the first draw alone, which no control's draws have shaped."""
        rates = Rates(float(self.differs is True), float(self.differs is not False))
        return self._replace(anywhere=rates, total=rates, control_differs=False)


class Draws(NamedTuple):
    """One side's answers to the same question."""

    decisions: Sequence[Decision]
    compared: Sequence[Differences]
    """How the first draws differ from the reference, texts included. A shadow has one entry."""

    @property
    def first(self) -> Differences:
        """How the first draw differs from the reference."""
        return self.compared[0]


def score_draws(
    reference: Decision,
    candidate: Draws,
    control: Draws | None,
    differences: Callable[[Decision, Decision], Differences],
    *,
    are_trials: bool = False,
) -> list[Score]:
    """Return a score for each aspect in which any draw differs.

    The candidate's draws and the control's are measured against the same things: the recorded
    decision and the control's other draws. For an equal candidate the two rates then have the same
    expected value, whatever was recorded and however many draws each side has. Replies and prose
    can take a judge, so only those of the `compared` draws count.

    Args:
        are_trials: The recorded decision is then one more draw of the control. In a shadow it is
            not, since it decided which steps come after it.
    """
    differences = cache(differences)
    others = control.decisions if control and (are_trials or control.decisions[1:]) else ()
    recorded_weight = 1 / max(len(others) + are_trials, 1)

    def rates(
        side: Draws | None, control_pairs: Iterable[tuple[Decision, Decision]]
    ) -> dict[Aspect, list[float]]:
        found: dict[Aspect, list[float]] = defaultdict(lambda: [0.0, 0.0])

        def add(draws: Sequence[Differences], weight: float, *, of_texts: bool) -> None:
            for aspect, differs in itertools.chain(*(draw.items() for draw in draws)):
                if (aspect.limit in (REPLIES, PROSE)) == of_texts:
                    found[aspect][0] += (differs is True) * weight / len(draws)
                    found[aspect][1] += (differs is not False) * weight / len(draws)

        if side:
            rest = side.decisions[len(side.compared) :]
            add(side.compared, 1.0, of_texts=True)
            later = (differences(reference, decision) for decision in rest)
            add([*side.compared, *later], recorded_weight, of_texts=False)
            add([differences(*pair) for pair in control_pairs], 1 - recorded_weight, of_texts=False)
        return found

    candidate_rates = rates(candidate, itertools.product(others, candidate.decisions))
    to_recorded = [(other, reference) for other in others if are_trials]
    control_rates = rates(control, [*itertools.permutations(others, 2), *to_recorded])
    scores = []
    for aspect in sorted({*candidate_rates, *control_rates}):
        both = Rates(*candidate_rates[aspect], *control_rates[aspect])
        is_open, differs = aspect in candidate.first, candidate.first.get(aspect, False)
        control_differs = bool(control and control.first.get(aspect))
        scores.append(Score(aspect, both, both, is_open, differs, control_differs))
    return scores


def merge_scores(scores: Iterable[Score]) -> tuple[Score, ...]:
    """Combine the scores of several steps or turns, whose draws are independent."""
    merged: dict[Aspect, Score] = {}
    for score in scores:
        if before := merged.get(score.aspect):
            score = Score(
                score.aspect,
                Rates(*map(any_of, zip(before.anywhere, score.anywhere, strict=True))),
                Rates(*map(float.__add__, before.total, score.total)),
                before.is_open or score.is_open,
                any_differs((before.differs, score.differs)),
                before.control_differs or score.control_differs,
            )
        merged[score.aspect] = score
    return tuple(sorted(merged.values(), key=lambda score: score.aspect))


def any_of(chances: Iterable[float]) -> float:
    """Return the chance that at least one of these independent things happens."""
    return 1.0 - math.prod(1.0 - chance for chance in chances)


def is_sampled(conversation: str, share: float) -> bool:
    """Return whether a conversation is in a sample of this share.

    It depends on the conversation alone, so its turns stay together and a smaller sample lies
    within a larger one.
    """
    return int(derive_id("sample", conversation)[:13], 16) / 16**13 < share


def has_labels(labels: Mapping[str, str], settings: SamplingSettings) -> bool:
    """Return whether a run's labels pass the `only` filter."""
    return all(labels.get(name) in values for name, values in settings.only.items())
