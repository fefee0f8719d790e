"""A row of `comparisons`: two runs or steps, and the pattern in which they differ."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Mode
from shadowloop.rules.comparison.calls import Call, Difference
from shadowloop.server.comparison.decisions import (
    PROSE,
    REPLIES,
    UNJUDGED,
    Decision,
    Differences,
    any_differs,
    find_differences,
)
from shadowloop.server.comparison.divergence import Draws, Score, score_draws
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.outcomes import Preference, ReplyVerdict
from shadowloop.server.facts.reviews import Review


def changes_json(missed: Sequence[Call], extra: Sequence[Call]) -> str:
    """A list of `tool`, `change` and the `arguments` that differ. Arguments must be valid JSON."""
    changes = []
    for tool in sorted({call.tool for call in (*missed, *extra)}):
        theirs = Counter(call.arguments for call in missed if call.tool == tool)
        ours = Counter(call.arguments for call in extra if call.tool == tool)
        change = _change(theirs, ours)
        names = _differing_names(theirs, ours) if change == "arguments" else []
        changes.append({"tool": tool, "change": change, "arguments": names})
    return orjson.dumps(changes).decode()


def _change(theirs: Counter[str], ours: Counter[str]) -> str:
    if theirs == ours:
        return "moved"
    if theirs.total() == ours.total():
        return "arguments"
    if all(ours[each] > count for each, count in theirs.items()):
        return "extra"
    if all(theirs[each] > count for each, count in ours.items()):
        return "missed"
    return "more" if ours.total() > theirs.total() else "fewer"


def _differing_names(theirs: Counter[str], ours: Counter[str]) -> list[str]:
    surplus: Counter[tuple[str, str]] = Counter()
    for side, calls in ((-1, theirs), (1, ours)):
        for arguments in map(json.loads, calls.elements()):
            for name, value in arguments.items() if isinstance(arguments, dict) else ():
                surplus[name, repr(value)] += side
    return sorted({name for (name, _), count in surplus.items() if count})


Side = Literal["reference", "candidate"]
Timing = Literal["premature", "deferred"]


class PathCall(NamedTuple):
    """One call on a run's path, with a digest in place of its arguments."""

    step: int
    tool: str
    digest: str

    @classmethod
    def of(cls, step: int | None, call: Call) -> "PathCall":
        return cls(step or 1, call.tool, derive_id(call.arguments)[:8])


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    """`parts_at_step` is the reference's step at which the two first do something different.

    `mirrored_run_id` is the candidate's. `one_is_a_list` of an operator's actions, with no steps.
    """

    agent: str
    reference: str | None
    candidate: str | None
    mode: Mode
    case_id: str
    reference_run_id: str
    candidate_run_id: str
    definition: str | None = None
    mirrored_run_id: str | None = None
    operators_side: Side | None = None
    one_is_a_list: bool = False
    step: int | None = None
    turn: int | None
    difference: Difference
    reference_writes: int
    candidate_writes: int
    missed_writes: int
    extra_writes: int
    reference_handoff: bool
    candidate_handoff: bool
    same_path: bool | None = None
    parts_at_step: int | None
    timing: Timing | None = None
    reply_differs: bool | None = None
    judge_model: str | None = None
    judge_reason: str | None = None
    limits: tuple[str, ...] = ()
    """The gate's limits in which the two differ, or may."""
    can_be_reviewed: bool = False

    @property
    def digest(self) -> str:
        """What a review names the difference by, so that it lapses if the calls change."""
        calls = calls_json(self.difference.missed) + calls_json(self.difference.extra)
        return hashlib.md5(calls.encode(), usedforsecurity=False).hexdigest()


def valid_json(text: str) -> str:
    """Arguments that a model garbled become a JSON string, so that no query fails on them."""
    try:
        orjson.dumps(orjson.loads(text))  # writing refuses what is nested too deep to show
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(text).decode() if text.strip() else "{}"
    return text


def calls_json(calls: Sequence[Call]) -> str:
    listed = [
        {"tool": call.tool, "arguments": orjson.Fragment(valid_json(call.arguments))}
        for call in calls
    ]
    return orjson.dumps(listed).decode()


def operators_side(*, reference_is_human: bool, candidate_is_human: bool = False) -> Side | None:
    """None unless people are compared with an agent."""
    if reference_is_human == candidate_is_human:
        return None
    return "reference" if reference_is_human else "candidate"


def first_parting(
    reference: Sequence[PathCall], candidate: Sequence[PathCall], start: int = 1
) -> int:
    """`start` is the reference's first step, where they part if it made no call."""
    for theirs, ours in zip(reference, (*candidate, None), strict=False):
        if ours is None or theirs[1:] != ours[1:]:
            return theirs.step
    return reference[-1].step + 1 if reference else start


def has_same_path(reference: Sequence[PathCall], candidate: Sequence[PathCall]) -> bool:
    return [move.tool for move in reference] == [move.tool for move in candidate]


Kind = Literal["reply", "argument", "quality"]

TRIAL_PREFIX = "trial-"


class QuestionLocation(NamedTuple):
    """Where two decisions were compared."""

    agent: str
    candidate: str | None
    definition: str | None
    run_id: str
    """The recorded run in whose trace the judge's answer is stored."""
    reference_run_id: str
    step: int
    step_ids: tuple[str, ...] = ()
    """The steps that a shadow mirrors. A trial has none."""


class JudgeAnswer(NamedTuple):
    """The part of a judge's verdict that comparisons use. `differs` is None for a failure."""

    result: str
    differs: bool | None
    preference: Preference | None
    model: str
    reason: str


def answers_by_question(
    verdicts: Iterable[ReplyVerdict], definition: str | None
) -> dict[str, JudgeAnswer]:
    """Return the answers of the judge that counts. Of several attempts, the best stands."""
    own = (verdict for verdict in verdicts if verdict.definition == definition)
    return {
        question_id: JudgeAnswer(
            verdict.result, verdict.differs, verdict.preference, verdict.model, verdict.reason
        )
        for verdict in sorted(own, key=lambda verdict: verdict.precedence, reverse=True)
        for question_id in verdict.replies
    }


class OpenQuestions:
    """Looks up the judge's answers, and collects rows for the questions that still lack one."""

    def __init__(self, answers: dict[str, JudgeAnswer], *, has_judge: bool) -> None:
        self.open_rows: list[dict[str, object]] = []
        self._answers = answers
        self._has_judge = has_judge

    def ask(
        self,
        place: QuestionLocation,
        kind: Kind,
        subject: str,
        reference_text: str,
        candidate_text: str,
    ) -> JudgeAnswer | None:
        """Return the stored answer or failure, or None where the judge has not been asked."""
        question_id = _question_id(place, kind, subject, reference_text, candidate_text)
        answer = self._answers.get(question_id)
        if self._has_judge and (answer is None or answer.differs is None):
            self.open_rows.append(
                {
                    **{
                        name: value for name, value in place._asdict().items() if name != "step_ids"
                    },
                    "question_id": question_id,
                    "kind": kind,
                    "subject": subject or None,
                    "reference_text": reference_text,
                    "candidate_text": candidate_text,
                    "result": answer.result if answer else None,
                }
            )
        return answer


def _question_id(place: QuestionLocation, kind: Kind, subject: str, *texts: str) -> str:
    """Stored verdicts name their questions by this id, so it is part of the store's format."""
    about = () if kind == "reply" else (kind, subject)
    if place.step_ids:
        return derive_id(*about, place.run_id, *place.step_ids, *texts)
    return TRIAL_PREFIX + derive_id(*about, place.run_id, place.reference_run_id, *texts)


# Compare everything in a pair, with the judge's answers and a person's review.
#
# A pair's `kind` is about tool calls. This adds the replies, the prose and the rest that the gate
# counts.


ReviewsByPair = Mapping[tuple[str, str, int | None], Review]

# What is unknown in these limits was masked or never seen, so a person could not tell either.
_NOT_REVIEWABLE = {UNJUDGED, "missed_writes"}


class PairDecisions(NamedTuple):
    """One step, turn or case: what the reference did, and each draw of another side."""

    place: QuestionLocation
    reference: Decision
    draws: Sequence[Decision]
    choices: Collection[str] = ()
    """The `tool.argument` paths that are never prose."""


class PairComparison(NamedTuple):
    """An `PairDecisions` whose first draw has been compared with the reference's decision."""

    answered: PairDecisions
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
    answered: PairDecisions, agent: AgentConfig, questions: OpenQuestions, *, asks_quality: bool
) -> PairComparison:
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
    return PairComparison(answered, differences, answers, quality)


def score(candidate: PairComparison, control: Draws | None, agent: AgentConfig) -> list[Score]:
    answered = candidate.answered
    differences = partial(find_differences, agent=agent, choices=answered.choices)
    are_trials = answered.place.definition is None
    return score_draws(
        answered.reference, candidate.draws, control, differences, are_trials=are_trials
    )


def with_details(pair: Pair, parts: Sequence[PairComparison]) -> Pair:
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
    pair: Pair, parts: Sequence[PairComparison], reviews: ReviewsByPair, grew_ns: int = 0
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
