"""Feed an agent's judge the replies that have no verdict, and store each one that it gives."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from shadowloop.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.replies import Replies, Verdicts, replies_of
from shadowloop.assembly.shadows import by_candidate
from shadowloop.records.config import DEFAULTS, Config
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import Judge
from shadowloop.records.outcomes import ReplyVerdict, utc_day
from shadowloop.records.words import counted
from shadowloop.shadow.in_flight import InFlight
from shadowloop.shadow.judge_model import JudgeModel
from shadowloop.shadow.judge_question import Question
from shadowloop.shadow.kept_history import load_whole_runs
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_TRACES_AT_A_TIME = 64
_TABLES = ("runs", "unjudged_replies", "judge_charges")


class _Work(NamedTuple):
    """One question, the replies in one trace that raise it, and that trace's verdicts so far."""

    question: Question
    about: list[Replies]
    known: Verdicts


def judge_digest(agent: str, judge: Judge, config: Config) -> str:
    """What a start of `serve` notes of a judge, as it notes `Pairing.digest` of a candidate."""
    return derive_id(agent if agent in config.agents else DEFAULTS, judge.definition)


class JudgeWorker:
    """`unsettled` are the results that are tried again."""

    def __init__(
        self,
        derived: Derived,
        committer: Committer,
        agent: str,
        judge: Judge,
        unsettled: Collection[str] = (),
    ) -> None:
        self.digest = judge_digest(agent, judge, derived.config)
        self._derived = derived
        self._agent = agent
        self._judge = judge
        self._unsettled = list(unsettled)
        self._model = JudgeModel(agent, judge, derived.config)
        self._in_flight = InFlight(committer, judge.concurrency)
        self._results: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._charged_usd = 0.0

    async def find(self, after_revision: int = 0, ended_after_us: int | None = None) -> list[Row]:
        """The replies that want a verdict, among those written since `after_revision`."""
        agent, day = self._agent, utc_day(time.time_ns())

        def query(connection: Connection) -> tuple[list[Row], float]:
            charged = rows(
                connection, "judge_charged", agent=agent, day=day, worker=self._model.worker
            )
            pending = rows(
                connection,
                "unjudged_replies",
                agent=agent,
                unsettled=self._unsettled,
                after_revision=after_revision,
                ended_after_us=ended_after_us,
            )
            return pending, charged[0]["usd"]

        pending, charged = await asyncio.to_thread(with_tables, self._derived, _TABLES, query)
        self._model.budget.others_spent(day, charged)
        return pending

    async def judge(self, pending: Sequence[Row], tidy: Callable[[], object] | None = None) -> None:
        """Returns when every verdict is durable, so that the next `find` gives none of these."""
        by_trace: dict[str, list[Row]] = defaultdict(list)
        for row in pending:
            by_trace[row["trace_id"]].append(row)
        traces = list(by_trace.values())
        for first in range(0, len(traces), _TRACES_AT_A_TIME):
            some = [row for trace in traces[first : first + _TRACES_AT_A_TIME] for row in trace]
            for work in await asyncio.to_thread(self._load, some):
                await self._in_flight.start(self._settle, work)
            if tidy:
                await asyncio.to_thread(tidy)
        await self._in_flight.finish()

    async def finish(self, wait_s: float) -> None:
        await self._in_flight.finish(wait_s)
        await self._model.close()

    def summary(self) -> str:
        if not self._results:
            return "no replies were left to judge"
        same, different = self._results["same"], self._results["different"]
        cost = f", for ${self._charged_usd:.4f}" if self._charged_usd else ""
        return (
            f"{counted(same + different, 'model-labelled verdict')} ({different:,} different), "
            f"{self._failures.total():,} unknown{cost}"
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
                    question = Question.about(replies, self._judge)
                    new = _Work(question, [], verdicts)
                    work.setdefault((run.trace_id, question.key), new).about.append(replies)
        return list(work.values())

    async def _settle(self, work: _Work) -> None:
        if cached := work.known.cached(work.question.key):
            replies = tuple(each.id for each in work.about)
            verdict = cached.model_copy(update={"replies": replies, "charged_usd": 0.0})
        else:
            verdict = await self._model.ask(work.question, work.about)
        # That the budget is still spent is no news, however often `shadow` finds it so.
        if verdict.result != "over_budget" or not all(map(work.known.on, work.about)):
            run = work.about[0].run
            await self._in_flight.store(verdict.as_fact(run.trace_id, run.conversation_id))
        self._count(verdict)

    def _count(self, verdict: ReplyVerdict) -> None:
        self._results[verdict.result] += 1
        self._charged_usd += verdict.charged_usd
        if verdict.differs is None:
            # An endpoint's messages can differ each time, so the log goes by their start.
            kind = verdict.reason.partition(":")[0]
            self._failures[kind] += 1
            if str(so_far := self._failures[kind]).rstrip("0") == "1":
                log.warning(
                    "%s: replies got no verdict from the judge (%d so far): %s",
                    *(self._agent, so_far, verdict.reason),
                )
