"""`judge`: judge the stored runs and trials that have no verdict, then stop."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from datetime import datetime

from filelock import Timeout

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, StoreError, counted
from shadowloop.server.analytics.notes import no_such_agent
from shadowloop.server.analytics.queries import Row, rows, with_tables, with_views
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import LeftByServe
from shadowloop.server.shadowing.jobs import compacting
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.storage.fact_writer import Committer, FactWriter

log = logging.getLogger(__name__)


class StoredQuestions:
    """The open questions that one command puts to the judge, each at most once.

    Args:
        is_wanted: Says whether the command takes a row of `open_questions.sql`.
        limit: The most runs whose questions are taken.
    """

    def __init__(
        self,
        judge: ReplyJudge,
        left_by_serve: LeftByServe,
        is_wanted: Callable[[Row], bool],
        limit: int | None,
    ) -> None:
        self.judge = judge
        self._left_by_serve = left_by_serve
        self._is_wanted = is_wanted
        self._limit = limit
        self._asked: dict[str, set[str]] = {}  # the ids of the questions, by run

    async def ask(self) -> None:
        """Ask until none is left. An answer that two sides differ opens a question of quality."""
        while not self.judge.why_stalled and (questions := await self._new_questions()):
            await self.judge.judge(questions)

    async def _new_questions(self) -> list[Row]:
        found = self.judge.choose([row for row in await self.judge.find() if self._is_wanted(row)])
        found = self._left_by_serve.of(self.judge.digest, found)
        new = [row for row in found if row["question_id"] not in self._asked.get(row["run_id"], ())]
        for row in new:
            if row["run_id"] in self._asked or len(self._asked) != self._limit:
                self._asked.setdefault(row["run_id"], set()).add(row["question_id"])
        return [row for row in new if row["run_id"] in self._asked]


def judge_stored(
    warehouse: Warehouse,
    agent: str,
    *,
    since: datetime | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
) -> list[str]:
    """Returns a summary. An interrupted command goes on where it stopped."""
    known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
    if not any(row["agent"] == agent for row in known):
        raise InputError(no_such_agent(agent, known))
    table = warehouse.config.agent(agent)
    rules = table.assertions.judged
    if rules is None and table.judge is None:
        raise InputError(
            f'agent "{agent}" has no judged assertions and no judge for its trials; '
            f"add [agents.{agent}.assertions.judged] or [agents.{agent}.judge] with a model"
        )
    since_us = since.timestamp() * 1e6 if since else -math.inf
    unsettled = ["over_budget", "failed", "untrusted"] if retry_failed else ["over_budget"]
    try:
        with (
            warehouse.store.lock(f"judge-{derive_id(agent)}").acquire(blocking=False),
            FactWriter(warehouse.store) as writer,
        ):
            with Committer(writer) as committer, compacting(writer):
                of_runs = rules and RunJudge(warehouse, committer, agent, rules, unsettled)
                of_trials = table.judge and ReplyJudge(
                    warehouse, committer, agent, ServedModels(), unsettled
                )
                if of_runs:
                    asyncio.run(_judge_runs(warehouse, of_runs, since_us, limit))
                if of_trials:
                    asyncio.run(_judge_trials(warehouse, of_trials, since_us, limit))
            writer.tidy()
    except Timeout:
        raise StoreError(f'another `judge` is already at work on "{agent}"') from None
    lines = [of_runs.summary(), *_totals(warehouse, agent)] if of_runs else []
    return [*lines, f"trials: {of_trials.summary()}"] if of_trials else lines


async def _judge_trials(
    warehouse: Warehouse, judge: ReplyJudge, since_us: float, limit: int | None
) -> None:
    def is_wanted(row: Row) -> bool:
        return row["definition"] is None and row["started_us"] >= since_us

    try:
        await StoredQuestions(judge, LeftByServe(warehouse), is_wanted, limit).ask()
    finally:
        await judge.finish(wait_s=0)


async def _judge_runs(
    warehouse: Warehouse, worker: RunJudge, since_us: float, limit: int | None
) -> None:
    try:
        found = await worker.find()
        recent = [run for run in found if run["started_us"] >= since_us]
        sampled = worker.choose(recent)
        pending = LeftByServe(warehouse).of(worker.digest, sampled)
        counts = {
            "runs left out by `sample` or `only`": len(recent) - len(sampled),
            "runs left for `serve` to judge": len(sampled) - len(pending),
            "runs to judge": len(pending[:limit]),
        }
        for what, count in counts.items():
            if count:
                log.info("%s: %s", what, f"{count:,}")
        await worker.judge(pending[:limit])
    finally:
        await worker.finish(wait_s=0)


def _totals(warehouse: Warehouse, agent: str) -> Iterator[str]:
    """Of the whole store, so that an earlier failure is not hidden by having been tried."""
    results = with_tables(
        warehouse,
        ["runs", "judged_runs"],
        lambda connection: rows(connection, "judged_results", agent=agent),
    )
    for row in results:
        why = f" (most often: {row['reason']})" if row["reason"] else ""
        yield f"  {row['result']}: {counted(row['runs'], 'run')} in all{why}"
