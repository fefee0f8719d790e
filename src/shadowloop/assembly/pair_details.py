"""Compare everything in a pair, with the judge's answers and a person's review.

A pair's `kind` is about tool calls. This adds the replies, the prose and the rest that the gate
counts.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shadowloop.assembly.judge_questions import JudgeAnswer, Kind, Place, Questions
from shadowloop.assembly.pairs import Pair
from shadowloop.records.config import Agent
from shadowloop.records.outcomes import Preference
from shadowloop.records.reviews import Review
from shadowloop.rules.decisions import (
    PROSE,
    REPLIES,
    UNJUDGED,
    Decision,
    Differences,
    any_differs,
    find_differences,
)
from shadowloop.rules.divergence import Draws, Score, score_draws

ReviewsByPair = Mapping[tuple[str, str, int | None], Review]

# What is unknown in these limits was masked or never seen, so a person could not tell either.
_NOT_REVIEWABLE = {UNJUDGED, "missed_writes"}


class Answered(NamedTuple):
    """One step, turn or case: what the reference did, and each draw of another side."""

    place: Place
    reference: Decision
    draws: Sequence[Decision]
    choices: Collection[str] = ()
    """The `tool.argument` paths that are never prose."""


class Compared(NamedTuple):
    """An `Answered` whose first draw has been compared with the reference's decision."""

    answered: Answered
    differences: Differences
    answers: Sequence[JudgeAnswer | None]
    """The judge's answer to each question about texts. None is a question not yet asked."""
    quality: Sequence[JudgeAnswer | None]
    """Its answer to which side is better, if the two are known to differ."""
    further: Sequence[Differences] = ()
    """The differences of further draws that were compared in full, as trials are."""

    @property
    def draws(self) -> Draws:
        return Draws(self.answered.draws, [self.differences, *self.further])

    @property
    def has_replies(self) -> bool:
        return None not in (self.answered.reference.replies, self.answered.draws[0].replies)


class OpenDifference(NamedTuple):
    """A pair that a person can review, with what has been said about it."""

    review: Review | None
    preferences: tuple[Preference, ...]


def compare_first_draw(
    answered: Answered, agent: Agent, questions: Questions, *, asks_quality: bool
) -> Compared:
    place, reference, first = answered.place, answered.reference, answered.draws[0]
    answers: list[JudgeAnswer | None] = []

    def judge(subject: str, reference_text: str, candidate_text: str) -> bool | None:
        kind: Kind = "argument" if subject else "reply"
        answers.append(questions.ask(place, kind, subject, reference_text, candidate_text))
        return answers[-1].differs if answers[-1] else None

    differences = find_differences(reference, first, agent, answered.choices, judge)
    quality = []
    if asks_quality and any(differences.values()) and not first.failed:
        quality.append(questions.ask(place, "quality", "", str(reference), str(first)))
    return Compared(answered, differences, answers, quality)


def score(candidate: Compared, control: Draws | None, agent: Agent) -> list[Score]:
    answered = candidate.answered
    differences = partial(find_differences, agent=agent, choices=answered.choices)
    are_trials = answered.place.definition is None
    return score_draws(
        answered.reference, candidate.draws, control, differences, are_trials=are_trials
    )


def with_details(pair: Pair, parts: Sequence[Compared]) -> Pair:
    """Return the pair with what was found in its step, its turns or its case."""
    found = [item for part in parts for item in part.differences.items()]
    texts = [differs for aspect, differs in found if aspect.limit in (REPLIES, PROSE)]
    has_texts = bool(texts) or any(part.has_replies for part in parts)
    reply_differs = any_differs(texts) if has_texts and pair.difference.kind != "failed" else None
    answers = (answer for part in parts for answer in part.answers if answer)
    deciding = next((answer for answer in answers if answer.differs is reply_differs), None)
    if reply_differs and pair.mode == "step" and pair.difference.kind == "same":
        difference = replace(pair.difference, kind="reply")
        pair = replace(pair, difference=difference, parts_at_step=pair.step)
    is_open = any(differs or aspect.limit not in _NOT_REVIEWABLE for aspect, differs in found)
    return replace(
        pair,
        reply_differs=reply_differs,
        judge_model=deciding.model if deciding else None,
        judge_reason=deciding.reason if deciding else None,
        limits=tuple(sorted({aspect.limit for aspect, differs in found if differs is not False})),
        can_be_reviewed=is_open and pair.difference.kind != "failed",
    )


def open_differences(
    pair: Pair, parts: Sequence[Compared], reviews: ReviewsByPair, grew_ns: int = 0
) -> tuple[OpenDifference, ...]:
    """Return the pair's one entry, or none if there is nothing to review in it.

    Args:
        grew_ns: When the pair last gained a turn. An earlier review has not seen that turn.
    """
    if not pair.can_be_reviewed:
        return ()
    review = reviews.get((pair.reference_run_id, pair.candidate_run_id, pair.step))
    has_lapsed = review is not None and (
        review.difference != pair.digest or review.reviewed_ns < grew_ns
    )
    preferences = (answer and answer.preference for part in parts for answer in part.quality)
    return (OpenDifference(None if has_lapsed else review, tuple(filter(None, preferences))),)


def latest_reviews(reviews: Iterable[Review]) -> ReviewsByPair:
    """Of several reviews of one pair, the latest counts."""
    in_order = sorted(reviews, key=lambda review: (review.reviewed_ns, review.model_dump_json()))
    return {
        (review.reference_run_id, review.candidate_run_id, review.step): review
        for review in in_order
    }
