"""The questions that comparisons leave for a judge model, and the answers that are stored."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from shadowloop.records.ids import derive_id
from shadowloop.records.outcomes import Preference, ReplyVerdict

Kind = Literal["reply", "argument", "quality"]

TRIAL_PREFIX = "trial-"


class Place(NamedTuple):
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


class Questions:
    """Looks up the judge's answers, and collects rows for the questions that still lack one."""

    def __init__(self, answers: dict[str, JudgeAnswer], *, has_judge: bool) -> None:
        self.open_rows: list[dict[str, object]] = []
        self._answers = answers
        self._has_judge = has_judge

    def ask(
        self, place: Place, kind: Kind, subject: str, reference_text: str, candidate_text: str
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


def _question_id(place: Place, kind: Kind, subject: str, *texts: str) -> str:
    """Stored verdicts name their questions by this id, so it is part of the store's format."""
    about = () if kind == "reply" else (kind, subject)
    if place.step_ids:
        return derive_id(*about, place.run_id, *place.step_ids, *texts)
    return TRIAL_PREFIX + derive_id(*about, place.run_id, place.reference_run_id, *texts)
