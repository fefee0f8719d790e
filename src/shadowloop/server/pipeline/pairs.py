"""Comparing two runs or two steps. Each comparison is a `Pair`, and a row of `comparisons`.

`build_pair` records how their tool calls differ, whether the candidate is a shadow or a recorded
trial. `compare_first_draw` and `with_details` add the replies, the prose and the rest that the gate
counts, with the judge's answers. `open_differences` adds a person's review.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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

Side = Literal["reference", "candidate"]
Timing = Literal["premature", "deferred"]

QuestionKind = Literal["reply", "argument", "quality"]

TRIAL_PREFIX = "trial-"

ReviewsByPair = Mapping[tuple[str, str, int | None], Review]

# What is unknown in these limits was masked or never seen, so a person could not tell either.
_NOT_REVIEWABLE = {UNJUDGED, "missed_writes"}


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
    """The comparison of a candidate with the reference, in one step or in a whole run."""

    agent: str
    reference: str | None
    candidate: str | None
    mode: Mode
    case_id: str
    reference_run_id: str
    candidate_run_id: str
    definition: str | None = None
    mirrored_run_id: str | None = None
    """The run that the candidate mirrors, if it is a shadow."""
    operators_side: Side | None = None
    """The side that is a person, where a person is compared with an agent."""
    one_is_a_list: bool = False
    """Whether one side is a list of an operator's actions, with no steps."""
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
    """The reference's step at which the two first do something different."""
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


class PairSide(NamedTuple):
    """One of the two runs or steps that are compared."""

    run_id: str
    version: str | None
    writes: int
    hands_off: bool
    is_human: bool = False
    path: Sequence[PathCall] | None = None
    """Its calls in order. A single step has no path."""


def build_pair(
    agent: str,
    case_id: str,
    reference: PairSide,
    candidate: PairSide,
    difference: Difference,
    *,
    turn: int | None,
    parts_at_step: int | None,
    step: int | None = None,
    definition: str | None = None,
    mirrored_run_id: str | None = None,
    one_is_a_list: bool = False,
    is_write: Callable[[Call], bool] = lambda call: True,
) -> Pair:
    """Return the pair for a step, or for a whole run if `step` is None.

    `is_write` picks the writes out of `difference`. That of two runs holds nothing else.
    """
    operators_side: Side | None = None
    if reference.is_human != candidate.is_human:
        operators_side = "reference" if reference.is_human else "candidate"
    same_path = None
    if reference.path is not None and candidate.path is not None:
        same_path = _tools(reference.path) == _tools(candidate.path)
    return Pair(
        agent=agent,
        reference=reference.version,
        candidate=candidate.version,
        mode="run" if step is None else "step",
        case_id=case_id,
        reference_run_id=reference.run_id,
        candidate_run_id=candidate.run_id,
        definition=definition,
        mirrored_run_id=mirrored_run_id,
        operators_side=operators_side,
        one_is_a_list=one_is_a_list,
        step=step,
        turn=turn,
        difference=difference,
        reference_writes=reference.writes,
        candidate_writes=candidate.writes,
        missed_writes=sum(map(is_write, difference.missed)),
        extra_writes=sum(map(is_write, difference.extra)),
        reference_handoff=reference.hands_off,
        candidate_handoff=candidate.hands_off,
        same_path=same_path,
        parts_at_step=parts_at_step,
    )


def first_divergent_step(
    reference: Sequence[PathCall], candidate: Sequence[PathCall], start: int = 1
) -> int:
    """Return the reference's step at which two paths first differ.

    That is `start`, its first step, if the reference made no call.
    """
    for expected, actual in zip(reference, (*candidate, None), strict=False):
        if actual is None or expected[1:] != actual[1:]:
            return expected.step
    return reference[-1].step + 1 if reference else start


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
    current = (verdict for verdict in verdicts if verdict.definition == definition)
    return {
        question_id: JudgeAnswer(
            verdict.result, verdict.differs, verdict.preference, verdict.model, verdict.reason
        )
        for verdict in sorted(current, key=lambda verdict: verdict.precedence, reverse=True)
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
        location: QuestionLocation,
        kind: QuestionKind,
        subject: str,
        reference_text: str,
        candidate_text: str,
    ) -> JudgeAnswer | None:
        """Return the stored answer or failure, or None where the judge has not been asked."""
        question_id = _question_id(location, kind, subject, reference_text, candidate_text)
        answer = self._answers.get(question_id)
        if self._has_judge and (answer is None or answer.differs is None):
            self.open_rows.append(
                {
                    **{
                        name: value
                        for name, value in location._asdict().items()
                        if name != "step_ids"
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


class PairDecisions(NamedTuple):
    """One step, turn or case: what the reference did, and each draw of another side."""

    location: QuestionLocation
    reference: Decision
    draws: Sequence[Decision]
    choices: Collection[str] = ()
    """The `tool.argument` paths that are never prose."""

    def fails_alone(self, draw: Decision) -> bool:
        """Return whether the draw failed where the reference did not."""
        return draw.failed and not self.reference.failed


class PairComparison(NamedTuple):
    """Decisions whose first draw has been compared with the reference's decision."""

    decisions: PairDecisions
    differences: Differences
    answers: Sequence[JudgeAnswer | None]
    """The judge's answer to each question about texts. None is a question not yet asked."""
    quality: Sequence[JudgeAnswer | None]
    """Its answer to which side is better, if the two are known to differ."""
    further: Sequence[Differences] = ()
    """The differences of further draws that were compared in full, as trials are."""

    @property
    def draws(self) -> Draws:
        return Draws(self.decisions.draws, [self.differences, *self.further])

    @property
    def has_replies(self) -> bool:
        return None not in (self.decisions.reference.replies, self.decisions.draws[0].replies)


def compare_first_draw(
    decisions: PairDecisions, agent: AgentConfig, questions: OpenQuestions, *, asks_quality: bool
) -> PairComparison:
    """Compare the first draw with the reference, and ask the judge about texts that differ.

    With `asks_quality`, the judge is also asked which side is better.
    """
    location, reference, first = decisions.location, decisions.reference, decisions.draws[0]
    answers: list[JudgeAnswer | None] = []

    def judge(subject: str, reference_text: str, candidate_text: str) -> bool | None:
        kind: QuestionKind = "argument" if subject else "reply"
        answers.append(questions.ask(location, kind, subject, reference_text, candidate_text))
        return answers[-1].differs if answers[-1] else None

    differences = find_differences(reference, first, agent, decisions.choices, judge)
    quality = []
    if asks_quality and any(differences.values()) and not first.failed:
        quality.append(questions.ask(location, "quality", "", str(reference), str(first)))
    return PairComparison(decisions, differences, answers, quality)


def score(candidate: PairComparison, control: Draws | None, agent: AgentConfig) -> list[Score]:
    """Return how far the candidate and the control differ from the reference, by aspect."""
    decisions = candidate.decisions
    differences = partial(find_differences, agent=agent, choices=decisions.choices)
    are_trials = decisions.location.definition is None
    return score_draws(
        decisions.reference, candidate.draws, control, differences, are_trials=are_trials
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


class OpenDifference(NamedTuple):
    """A pair that a person can review, with what has been said about it."""

    review: Review | None
    preferences: tuple[Preference, ...]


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
    """Return the latest review of each pair."""
    in_order = sorted(reviews, key=lambda review: (review.reviewed_ns, review.model_dump_json()))
    return {
        (review.reference_run_id, review.candidate_run_id, review.step): review
        for review in in_order
    }


def valid_json(text: str) -> str:
    """Return arguments as valid JSON. Garbled ones become a string, so that no query fails."""
    try:
        orjson.dumps(orjson.loads(text))  # writing refuses what is nested too deep to show
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return orjson.dumps(text).decode() if text.strip() else "{}"
    return text


def calls_json(calls: Sequence[Call]) -> str:
    """Return the calls as a JSON list of `tool` and `arguments`."""
    listed = [
        {"tool": call.tool, "arguments": orjson.Fragment(valid_json(call.arguments))}
        for call in calls
    ]
    return orjson.dumps(listed).decode()


def changes_json(missed: Sequence[Call], extra: Sequence[Call]) -> str:
    """Return a JSON list of each `tool`, its `change` and the `arguments` that differ.

    The calls' arguments must be valid JSON.
    """
    changes = []
    for tool in sorted({call.tool for call in (*missed, *extra)}):
        reference = Counter(call.arguments for call in missed if call.tool == tool)
        candidate = Counter(call.arguments for call in extra if call.tool == tool)
        change = _change(reference, candidate)
        names = _differing_names(reference, candidate) if change == "arguments" else []
        changes.append({"tool": tool, "change": change, "arguments": names})
    return orjson.dumps(changes).decode()


def _change(reference: Counter[str], candidate: Counter[str]) -> str:
    if reference == candidate:
        return "moved"
    if reference.total() == candidate.total():
        return "arguments"
    if all(candidate[arguments] > count for arguments, count in reference.items()):
        return "extra"
    if all(reference[arguments] > count for arguments, count in candidate.items()):
        return "missed"
    return "more" if candidate.total() > reference.total() else "fewer"


def _differing_names(reference: Counter[str], candidate: Counter[str]) -> list[str]:
    surplus: Counter[tuple[str, str]] = Counter()
    for side, calls in ((-1, reference), (1, candidate)):
        for arguments in map(json.loads, calls.elements()):
            for name, value in arguments.items() if isinstance(arguments, dict) else ():
                surplus[name, repr(value)] += side
    return sorted({name for (name, _), count in surplus.items() if count})


def _tools(path: Sequence[PathCall]) -> list[str]:
    return [call.tool for call in path]


def _question_id(location: QuestionLocation, kind: QuestionKind, subject: str, *texts: str) -> str:
    """Return a question's id. Stored verdicts use it, so it is part of the store's format."""
    about = () if kind == "reply" else (kind, subject)
    if location.step_ids:
        return derive_id(*about, location.run_id, *location.step_ids, *texts)
    return TRIAL_PREFIX + derive_id(*about, location.run_id, location.reference_run_id, *texts)
