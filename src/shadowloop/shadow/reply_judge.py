"""Ask a judge whether the reference and a candidate told the user the same thing."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Progress
from shadowloop.records.formats.values import text
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import Judge
from shadowloop.records.outcomes import ReplyVerdict
from shadowloop.records.runs import Run
from shadowloop.records.words import counted
from shadowloop.shadow.judge_worker import JudgeWorker, without_verdict
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.model_client import Answer, object_schema
from shadowloop.shadow.turns import last_user_message

_WORDS = ["same", "different"]
# The reason comes first, so that the verdict can follow from it.
_ANSWER = object_schema(
    {"reason": {"type": "string"}, "verdict": {"type": "string", "enum": _WORDS}}
)


class _Work(NamedTuple):
    """One question, the replies in one trace that raise it, and that trace's verdicts so far."""

    shown: str
    run: Run
    about: list[Row]
    known: Collection[ReplyVerdict]


class ReplyJudge(JudgeWorker[Judge, _Work]):
    subject = "replies"
    _TITLE = "the judge"
    _PENDING = "unjudged_replies", "judge_questions"

    def watched(self, progress: Progress) -> object:
        return progress.rows

    def summary(self) -> str:
        if not self._results:
            return "no replies were left to judge"
        same, different = self._results["same"], self._results["different"]
        return (
            f"{counted(same + different, 'model-labelled verdict')} ({different:,} different), "
            f"{self._failures.total():,} unknown{self._cost}"
        )

    def _load(self, pending: Sequence[Row]) -> list[_Work]:
        recorded = load_whole_runs(self._derived, {row["trace_id"] for row in pending})
        work: dict[tuple[str, str], _Work] = {}
        for row in pending:
            if found := recorded.get(row["run_id"]):
                run, trace = found
                new = _Work(_shown(run, row), run, [], trace.reply_verdicts)
                work.setdefault((run.trace_id, new.shown), new).about.append(row)
        return list(work.values())

    async def _settle(self, work: _Work) -> None:
        run, key = work.run, derive_id(self._judge.definition, work.shown)
        replies = tuple(row["question_id"] for row in work.about)
        known = (each for each in work.known if each.key == key and each.is_settled)
        if cached := next(known, None):
            verdict = cached.model_copy(update={"replies": replies, "charged_usd": 0.0})
        else:
            answer = await self._ask(work.shown, _ANSWER)
            result, reason = _read(answer) or without_verdict(answer)
            said = {"result": result, "reason": self._fit_to_store(reason)}
            verdict = ReplyVerdict(
                key=key, replies=replies, **(self._particulars(run, answer) | said)
            )
        await self._record(run, verdict, was_tried=all(row["all_tried"] for row in work.about))


def _shown(run: Run, question: Row) -> str:
    """A hash orders the replies, so a judge that favours a position favours neither side."""
    prompt = run.steps[question["step"] - 1].prompt
    messages = prompt.messages if prompt else ()
    newest = last_user_message(messages)
    message = None if newest is None else messages[newest].text
    texts = question["reference_text"], question["candidate_text"]
    shuffled = sorted(texts, key=lambda each: derive_id(message or "", *sorted(texts), each))
    return orjson.dumps({"user_message": message, "replies": shuffled}).decode()


def _read(answer: Answer) -> tuple[str, str] | None:
    found = answer.as_object()
    word = (text(found.get("verdict")) or "").strip().lower()
    return (word, text(found.get("reason")) or "") if word in _WORDS else None
