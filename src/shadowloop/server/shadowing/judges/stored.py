"""The `judge` command, which judges the stored runs, shadows and trials that have no verdict."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from datetime import datetime

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, counted
from shadowloop.server.analytics.notes import no_such_agent
from shadowloop.server.analytics.queries import Row, rows, with_tables, with_views
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import ServeFilter
from shadowloop.server.shadowing.jobs import exclusive_committer
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge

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
        serve_filter: ServeFilter,
        is_wanted: Callable[[Row], bool],
        limit: int | None,
    ) -> None:
        self.judge = judge
        self._serve_filter = serve_filter
        self._is_wanted = is_wanted
        self._limit = limit
        self._asked: dict[str, set[str]] = {}  # These are question ids, by run id.

    async def ask(self) -> None:
        """Ask until none is left. An answer that two sides differ opens a question of quality."""
        while not self.judge.why_stalled and (questions := await self._new_questions()):
            await self.judge.judge(questions)

    async def _new_questions(self) -> list[Row]:
        found = self.judge.choose([row for row in await self.judge.find() if self._is_wanted(row)])
        found = self._serve_filter.unclaimed(self.judge.digest, found)
        new = [row for row in found if row["question_id"] not in self._asked.get(row["run_id"], ())]
        for row in new:
            if row["run_id"] in self._asked or len(self._asked) != self._limit:
                self._asked.setdefault(row["run_id"], set()).add(row["question_id"])
        return [row for row in new if row["run_id"] in self._asked]


async def judge_shadows(
    judge: RunJudge, serve_filter: ServeFilter, is_wanted: Callable[[Row], bool]
) -> None:
    """Apply the judged assertions to the wanted shadows, and to the runs that they mirror."""
    if judge.why_stalled:
        return
    found = judge.choose(await judge.find())
    shadows = [row for row in found if row["definition"] and is_wanted(row)]
    run_ids = {row[key] for row in shadows for key in ("run_id", "recorded_run_id")}
    pending = [row for row in found if row["run_id"] in run_ids]
    await judge.judge(serve_filter.unclaimed(judge.digest, pending))


def judge_stored(
    warehouse: Warehouse,
    agent: str,
    *,
    since: datetime | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
) -> list[str]:
    """Judge an agent's stored runs and trials, and return the lines of a summary.

    An interrupted command goes on where it stopped.
    """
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
    retryable = ["over_budget", "failed", "untrusted"] if retry_failed else ["over_budget"]
    busy = f'another `judge` is already at work on "{agent}"'
    with exclusive_committer(warehouse.store, f"judge-{derive_id(agent)}", busy) as committer:
        run_judge = rules and RunJudge(warehouse, committer, agent, rules, retryable)
        trial_judge = table.judge and ReplyJudge(
            warehouse, committer, agent, ServedModels(), retryable
        )
        if run_judge:
            asyncio.run(_judge_runs(warehouse, run_judge, since_us, limit))
        if trial_judge:
            asyncio.run(_judge_trials(warehouse, trial_judge, since_us, limit))
    lines = [run_judge.summary(), *_totals(warehouse, agent)] if run_judge else []
    return [*lines, f"trials: {trial_judge.summary()}"] if trial_judge else lines


async def _judge_trials(
    warehouse: Warehouse, judge: ReplyJudge, since_us: float, limit: int | None
) -> None:
    def is_wanted(row: Row) -> bool:
        return row["definition"] is None and row["started_us"] >= since_us

    try:
        await StoredQuestions(judge, ServeFilter(warehouse), is_wanted, limit).ask()
    finally:
        await judge.finish(wait_s=0)


async def _judge_runs(
    warehouse: Warehouse, worker: RunJudge, since_us: float, limit: int | None
) -> None:
    try:
        found = await worker.find()
        recent = [run for run in found if run["started_us"] >= since_us]
        sampled = worker.choose(recent)
        pending = ServeFilter(warehouse).unclaimed(worker.digest, sampled)
        counts = {
            "runs left out by `sample` or `only`, or as shadows of an edited candidate": len(recent)
            - len(sampled),
            "runs left for `serve` to judge": len(sampled) - len(pending),
            "runs to judge": len(pending[:limit]),
        }
        for label, count in counts.items():
            if count:
                log.info("%s: %s", label, f"{count:,}")
        await worker.judge(pending[:limit])
    finally:
        await worker.finish(wait_s=0)


def _totals(warehouse: Warehouse, agent: str) -> Iterator[str]:
    """Yield the results in the whole store, so that failures of earlier commands show too."""
    results = with_tables(
        warehouse,
        ["runs", "judged_runs"],
        lambda connection: rows(connection, "judged_results", agent=agent),
    )
    for row in results:
        why = f" (most often: {row['reason']})" if row["reason"] else ""
        yield f"  {row['result']}: {counted(row['runs'], 'run')} in all{why}"
