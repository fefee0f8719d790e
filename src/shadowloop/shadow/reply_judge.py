"""Ask a judge whether the reference and a candidate told the user the same thing."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Progress
from shadowloop.assembly.replies import Replies, Verdicts, replies_of
from shadowloop.assembly.shadows import by_candidate
from shadowloop.records.formats.values import text
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import Judge
from shadowloop.records.outcomes import ReplyVerdict
from shadowloop.records.words import counted
from shadowloop.shadow.judge_worker import JudgeWorker, without_verdict
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.model_client import Answer, object_schema
from shadowloop.shadow.turns import LiveTurn, last_user_message

_WORDS = ["same", "different"]
# The reason comes first, so that the verdict can follow from it.
_ANSWER = object_schema(
    {"reason": {"type": "string"}, "verdict": {"type": "string", "enum": _WORDS}}
)


class _Work(NamedTuple):
    """One question, the replies in one trace that raise it, and that trace's verdicts so far."""

    shown: str
    about: list[Replies]
    known: Verdicts


class ReplyJudge(JudgeWorker[Judge, _Work]):
    subject = "replies"
    _TITLE = "the judge"
    _PENDING = "unjudged_replies", "unjudged_replies"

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
        wanted = {row["replies"] for row in pending}
        recorded = load_whole_runs(self._derived, {row["trace_id"] for row in pending})
        run_ids = dict.fromkeys(row["run_id"] for row in pending)
        work: dict[tuple[str, str], _Work] = {}
        for run, trace in filter(None, map(recorded.get, run_ids)):
            verdicts = Verdicts(trace.reply_verdicts, self._judge)
            outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run.run_id]
            for by_step in by_candidate(run, outcomes):
                for replies in (each for each in replies_of(run, by_step) if each.id in wanted):
                    new = _Work(_shown(replies), [], verdicts)
                    work.setdefault((run.trace_id, new.shown), new).about.append(replies)
        return list(work.values())

    async def _settle(self, work: _Work) -> None:
        run, key = work.about[0].run, derive_id(self._judge.definition, work.shown)
        replies = tuple(each.id for each in work.about)
        if cached := work.known.cached(key):
            verdict = cached.model_copy(update={"replies": replies, "charged_usd": 0.0})
        else:
            answer = await self._ask(work.shown, _ANSWER)
            result, reason = _read(answer) or without_verdict(answer)
            said = {"result": result, "reason": self._fit_to_store(reason)}
            verdict = ReplyVerdict(
                key=key, replies=replies, **(self._particulars(run, answer) | said)
            )
        await self._record(run, verdict, was_tried=all(map(work.known.on, work.about)))


def _shown(replies: Replies) -> str:
    """A hash orders the replies, so a judge that favours a position favours neither side."""
    message = _user_message(replies)
    texts = replies.theirs, replies.ours
    shuffled = sorted(texts, key=lambda each: derive_id(message or "", *sorted(texts), each))
    return orjson.dumps({"user_message": message, "replies": shuffled}).decode()


def _user_message(replies: Replies) -> str | None:
    prompt = LiveTurn(replies.steps, delegated=(), is_last=False).opening.prompt
    messages = prompt.messages if prompt else ()
    newest = last_user_message(messages)
    return None if newest is None else messages[newest].text


def _read(answer: Answer) -> tuple[str, str] | None:
    found = answer.as_object()
    word = (text(found.get("verdict")) or "").strip().lower()
    return (word, text(found.get("reason")) or "") if word in _WORDS else None
