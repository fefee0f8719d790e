"""Put the questions that comparisons have left open to an agent's judge."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shadowloop.analytics.queries import Row
from shadowloop.assembly.derived import Derived, Progress
from shadowloop.assembly.traces import Trace
from shadowloop.records.candidates import AS_RECORDED, Candidate
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import DEFAULT_JUDGE_DEFINITION
from shadowloop.records.outcomes import ReplyVerdict
from shadowloop.records.runs import Run, Step
from shadowloop.records.words import counted
from shadowloop.shadow.judge_worker import JudgeWorker
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.shadow.model_client import Answer
from shadowloop.shadow.pairings import payers_in_order
from shadowloop.shadow.questions import JudgeResult, Question, ask_judge
from shadowloop.shadow.reference_models import ServedModels
from shadowloop.shadow.turns import LiveTurn
from shadowloop.store.committer import Committer

_NO_MODEL = "the reference's model was not recorded, so the default judge has none to ask"


class _Work(NamedTuple):
    """One question, and all the places in one trace that raise it."""

    key: str
    question: Question
    recorded_model: str | None
    trace: Trace
    places: list[tuple[Run, Row]]


class ReplyJudge(JudgeWorker[_Work]):
    """The configured judge, or else the default ones of the agent's candidates.

    Args:
        payer: For a default judge, the only candidate whose budget may be used.
    """

    subject = "replies"
    _TITLE = "the judge"
    _TABLE = ("judge",)
    _PENDING = "open_questions", "judge_questions"

    def __init__(
        self,
        derived: Derived,
        committer: Committer,
        agent: str,
        served: ServedModels,
        unsettled: Collection[str] = (),
        payer: str | None = None,
    ) -> None:
        self._table = derived.config.agent(agent)
        self._definition = self._table.judge_definition or DEFAULT_JUDGE_DEFINITION
        self._judges = {
            name: judge
            for name, judge in self._table.reply_judges.items()
            if None in (name, payer) or name == payer
        }
        # A default judge's question about a control is paid for by a candidate of that control.
        self._payers: dict[str, dict[str, Candidate]] = defaultdict(dict)
        for name in filter(None, self._judges):
            if control := self._table.control_for(name):
                self._payers[control.definition][name] = self._table.candidates[name]
        super().__init__(
            derived, committer, agent, self._judges, [self._definition], unsettled, served
        )

    def watched(self, progress: Progress) -> object:
        return progress.rows

    def choose(self, pending: list[Row]) -> list[Row]:
        return pending if self._table.judge else [row for row in pending if self._payers_of(row)]

    def summary(self) -> str:
        if not self._results:
            return "no replies were left to judge"
        same, different = self._results["same"], self._results["different"]
        return (
            f"{counted(same + different, 'model-labelled verdict')} ({different:,} different), "
            f"{self._failures.total():,} unknown{self._cost}"
        )

    def _payers_of(self, row: Row) -> Mapping[str, Candidate]:
        """Return the candidates whose default judge may take this question."""
        name = row["candidate"]
        if name in self._judges and self._table.candidates[name].definition == row["definition"]:
            return {name: self._table.candidates[name]}
        return self._payers.get(row["definition"], {})

    def _load(self, pending: Sequence[Row]) -> list[_Work]:
        trace_ids = {row[name] for row in pending for name in ("trace_id", "reference_trace_id")}
        recorded = load_whole_runs(self._derived, trace_ids)
        work: dict[tuple[str, str], _Work] = {}
        for row in pending:
            if row["run_id"] not in recorded or row["reference_run_id"] not in recorded:
                continue
            run, trace = recorded[row["run_id"]]
            step = _opening_step(*recorded[row["reference_run_id"]], row)
            context = step.prompt.messages if step and step.prompt else ()
            texts = row["reference_text"], row["candidate_text"]
            question = Question(row["kind"], *texts, row["subject"], context)
            key = derive_id(self._definition, question.shown())
            new = _Work(key, question, step.model if step else None, trace, [])
            work.setdefault((run.trace_id, key), new).places.append((run, row))
        return list(work.values())

    async def _settle(self, work: _Work) -> None:
        known = (each for each in work.trace.reply_verdicts if each.key == work.key)
        if verdict := next((each for each in known if each.is_settled), None):
            verdict = verdict.model_copy(update={"charged_usd": 0.0})
        elif (verdict := await self._new_verdict(work)) is None:
            return
        for run in {run.run_id: run for run, _ in work.places}.values():
            own = [row for each, row in work.places if each is run]
            ids = tuple(dict.fromkeys(row["question_id"] for row in own))
            placed = verdict.model_copy(update={"run_id": run.run_id, "replies": ids})
            await self._record(run, placed, was_tried=all(row["all_tried"] for row in own))
            verdict = verdict.model_copy(update={"charged_usd": 0.0})

    async def _new_verdict(self, work: _Work) -> ReplyVerdict | None:
        """Return None where the provider is unavailable, so that the question stays open."""
        run, judge = work.places[0][0], self._table.judge
        model = judge.model if judge else work.recorded_model
        payers = {
            name: each for _, row in work.places for name, each in self._payers_of(row).items()
        }
        payer: str | None = None
        ruling = JudgeResult("failed", _NO_MODEL, Answer("failed", _NO_MODEL, time.time_ns()))
        if model:
            order: Sequence[str | None] = [None] if judge else payers_in_order(payers, run)
            for payer in order:
                client = self._clients[payer]
                ruling = await ask_judge(client, self._judges[payer], work.question, model)
                if (
                    ruling.answer.result not in ("over_budget", "not_served")
                    or ruling.answer.charged_usd
                ):
                    break
        if self._is_deferred(ruling.answer):
            return None
        # A trial's verdict is stored with one side, and its reason could quote the other after
        # that has been erased.
        is_of_trials = work.places[0][1]["reference_run_id"] != run.run_id
        reason = "" if is_of_trials and ruling.result in ("same", "different") else ruling.reason
        return ReplyVerdict(
            key=work.key,
            definition=self._definition,
            model=model or AS_RECORDED,
            replies=(),
            preference=ruling.preference,
            payer=payer,
            **self._particulars(run, ruling.answer),
            **{"result": ruling.result, "reason": self._fit_to_store(reason)},
        )


def _opening_step(run: Run, trace: Trace, row: Row) -> Step | None:
    """Return the step whose prompt both sides were shown. A turn may begin with a router's."""
    step = next((step for step in run.steps if step.number == row["step"]), None)
    if step is None:
        return None
    place = run.run_id, step.step_id, row["definition"]
    for outcome in trace.outcomes:
        if outcome.play and (outcome.run_id, outcome.step_id, outcome.definition) == place:
            steps = [each for each in run.steps if each.step_id in outcome.step_ids]
            return LiveTurn(steps or [step], delegated=(), is_last=False).opening
    return step
