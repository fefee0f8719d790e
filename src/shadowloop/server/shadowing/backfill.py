"""The work of the `shadow` command, which mirrors the stored runs that a candidate has not seen."""

import asyncio
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from shadowloop.records.base import derive_id
from shadowloop.server.analytics.queries import Row
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import ServeFilter
from shadowloop.server.shadowing.jobs import exclusive_committer
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.shadowing.judges.stored import StoredQuestions, judge_shadows
from shadowloop.server.shadowing.plan import PlannedConversation, ShadowPlan, plan_shadow
from shadowloop.server.shadowing.worker import ShadowCounts, ShadowWorker

log = logging.getLogger(__name__)


_RUNS_IN_A_SMALL_ROUND = 32
_MAX_RUNS_IN_A_ROUND = 1024
_MAX_ROUND_GROWTH = 4
_FIRST_STEPS_PER_USD = 2  # This keeps the first round within a very small budget.
# The gate reads all the evidence each time, so it is asked only when that has grown by this share.
_GROWTH_BETWEEN_LOOKS = 0.2
_MIN_RUNS_BETWEEN_LOOKS = 16
_MAX_REFUSED_ROUNDS = 3
_PROGRESS_S = 0.1

_HAS_VERDICT = "the verdict is in; --all mirrors them too"
_OUT_OF_BUDGET = "the budget is spent; they stay pending for the next `shadow`"


@dataclass(frozen=True)
class Watcher:
    """The functions through which a command follows the work, and ends it early."""

    on_plan: Callable[[ShadowPlan], None] = lambda plan: None
    """It is called before anything is spent."""
    on_progress: Callable[[int, int], None] = lambda done_steps, all_steps: None
    has_verdict: Callable[[], bool] | None = None
    """If it is given, the work ends when it returns True, or when the budget is spent."""


def backfill(
    warehouse: Warehouse,
    agent: str,
    name: str,
    *,
    since: datetime | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
    watcher: Watcher | None = None,
) -> ShadowCounts:
    """Mirror stored runs to a candidate and its control, have them judged, and return the counts.

    Each outcome is stored as it comes, so an interrupted command goes on where it stopped.
    """
    watcher = watcher or Watcher()
    served = ServedModels()
    busy = f'another `shadow` is already mirroring "{agent}" to "{name}"'
    lock_name = f"shadow-{derive_id(agent, name)}"
    with exclusive_committer(warehouse.store, lock_name, busy) as committer:
        plan = plan_shadow(
            warehouse, agent, name, since=since, limit=limit, retry_failed=retry_failed
        )
        experiments, retryable = plan.experiments, plan.retryable
        watcher.on_plan(plan)
        workers = [
            ShadowWorker(warehouse, committer, experiment, served, retryable)
            for experiment in experiments
        ]
        workers[0].counts.left_out.update(plan.left_out)
        if plan.current_prompt:
            for worker in workers:
                worker.guards[name].accept(plan.current_prompt)
        # The judge is made first, so that one which cannot run is known before anything is spent.
        judge = None
        payer = None if experiments[0].is_control else name
        if warehouse.config.agent(agent).reply_judges.keys() & {None, payer, *experiments[0].peers}:
            judge = ReplyJudge(warehouse, committer, agent, served, retryable, payer)
        rules = warehouse.config.agent(agent).assertions.judged
        run_judge = RunJudge(warehouse, committer, agent, rules, retryable) if rules else None
        judges = _Judges(warehouse, plan, judge, run_judge, since, limit)
        asyncio.run(_backfill(plan, workers, judges, watcher))
    catch_up(warehouse)
    for worker in workers[1:]:
        log.info("%s: %s", worker.experiment.title, "\n".join(worker.counts.summary()))
    if judge:
        log.info("the judge: %s", judge.summary())
    if run_judge:
        log.info("the judged assertions: %s", run_judge.summary())
    for budget in workers[0].budgets.values():
        log.info("%s", budget)
    return workers[0].counts


def next_round_size(size: int, spent_usd: float, left_usd: float, *, is_free: bool) -> int:
    """Return how many runs to take after `size` of them cost `spent_usd`.

    A round spends about half of what is left, so the budget ends within the last run or two.
    """
    max_size = min(max(_MAX_ROUND_GROWTH * size, _RUNS_IN_A_SMALL_ROUND), _MAX_RUNS_IN_A_ROUND)
    if is_free:
        return max_size
    affordable = size * left_usd / spent_usd / 2 if spent_usd > 0 else _RUNS_IN_A_SMALL_ROUND
    return max(1, int(min(affordable, max_size)))


class _Judges:
    """The judges of one command, which are asked about the runs of its plan.

    They also take what an earlier command left open, within the same `since` and `limit`.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        plan: ShadowPlan,
        of_replies: ReplyJudge | None,
        of_runs: RunJudge | None,
        since: datetime | None,
        limit: int | None,
    ) -> None:
        self._of_replies, self._of_runs = of_replies, of_runs
        self._shadows = {(each.name, each.candidate.definition) for each in plan.experiments}
        self._run_ids = {run_id for each in plan.conversations for run_id in each.run_ids}
        self._since_us = since.timestamp() * 1e6 if since else -math.inf
        self._max_runs = limit or math.inf
        self._serve_filter = ServeFilter(warehouse)
        self._questions = of_replies and StoredQuestions(
            of_replies, self._serve_filter, self._is_wanted, None
        )

    @property
    def charged_usd(self) -> float:
        """What the judge of replies has cost, which may share the candidate's budget."""
        return self._of_replies.charged_usd if self._of_replies else 0.0

    async def ask(self) -> None:
        """Return when all that has been answered so far is judged too."""
        if self._questions:
            await self._questions.ask()
        if self._of_runs:
            await judge_shadows(self._of_runs, self._serve_filter, self._is_wanted)

    async def finish(self) -> None:
        for judge in (self._of_replies, self._of_runs):
            if judge:
                await judge.finish(wait_s=0)

    def _is_wanted(self, row: Row) -> bool:
        if (row["candidate"], row["definition"]) not in self._shadows:
            return False
        run_id = row.get("recorded_run_id") or row["run_id"]
        if row["started_us"] >= self._since_us and len(self._run_ids) < self._max_runs:
            self._run_ids.add(run_id)
        return run_id in self._run_ids


async def _backfill(
    plan: ShadowPlan, workers: Sequence[ShadowWorker], judges: _Judges, watcher: Watcher
) -> None:
    async def report_progress(steps: int) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_S)
            watcher.on_progress(workers[0].counts.results.total(), steps)

    reporting = asyncio.create_task(report_progress(plan.steps))
    try:
        for worker, runs in zip(workers, plan.runs, strict=True):
            await worker.refresh()
            if runs:
                await worker.prepare()
        await _mirror_in_rounds(plan, workers, judges, watcher.has_verdict)
    finally:
        reporting.cancel()
        for worker in workers:
            await worker.finish(wait_s=0)
        await judges.finish()


async def _mirror_in_rounds(
    plan: ShadowPlan,
    workers: Sequence[ShadowWorker],
    judges: _Judges,
    has_verdict: Callable[[], bool] | None,
) -> None:
    """Give a few whole conversations at a time to the control, the candidate and the judge.

    A budget that they share then buys whole comparisons, and the gate sees none that is half done.
    The control goes first, so that the candidate knows whether it has one.
    """
    target, waiting = workers[0], deque(plan.conversations)
    pending = {worker: dict(runs) for worker, runs in zip(workers, plan.runs, strict=True)}
    results = target.counts.results

    def spent_usd() -> float:
        return judges.charged_usd + sum(worker.counts.charged_usd for worker in workers)

    def left_usd() -> float:
        return min(budget.left_usd for budget in target.budgets.values())

    size, done_runs, next_look, why_stopped = _first_round_size(plan, left_usd()), 0, 0, None
    refused_rounds = 0
    # What an earlier command began may hold failures to retry, which could change the verdict.
    is_retrying = "failed" in plan.retryable
    await judges.ask()
    while waiting and not (target.why_stalled or why_stopped):
        if has_verdict and not (is_retrying and waiting[0].is_begun):
            if done_runs >= next_look:
                if await asyncio.to_thread(has_verdict):
                    why_stopped = _HAS_VERDICT
                    break
                next_look = done_runs + max(
                    _MIN_RUNS_BETWEEN_LOOKS,
                    2 * target.experiment.candidate.concurrency,
                    int(_GROWTH_BETWEEN_LOOKS * done_runs),
                )
            size = min(size, next_look - done_runs)
        _, is_begun, could_be_judged = waiting[0]
        before_usd, refused = spent_usd(), results["over_budget"]
        round_ids = _take_round(waiting, size)
        for worker, runs in reversed(pending.items()):
            round_runs = [runs[run_id] for run_id in round_ids if run_id in runs]
            for run_id in await worker.start(round_runs, stops_if_stalled=True):
                del runs[run_id]
            await worker.drain()
        await judges.ask()
        done_runs += len(round_ids)
        if could_be_judged and waiting and not waiting[0].can_be_judged:
            next_look = done_runs  # The rest can add nothing to the verdict yet.
        for budget in target.budgets.values():
            await budget.refresh()  # The control and the judge may have spent from it.
        is_free = results["answered"] > 0 and not spent_usd()
        size = next_round_size(
            len(round_ids), spent_usd() - before_usd, left_usd(), is_free=is_free
        )
        if has_verdict and not is_begun:
            # One step can be too large for what is left, so a few more conversations are tried.
            refused_rounds = refused_rounds + 1 if results["over_budget"] > refused else 0
            size = 1 if refused_rounds else size
            why_stopped = _OUT_OF_BUDGET if refused_rounds == _MAX_REFUSED_ROUNDS else None
        if not results["answered"]:  # Look for a stall as soon as there can be one.
            size = min(size, _RUNS_IN_A_SMALL_ROUND - done_runs % _RUNS_IN_A_SMALL_ROUND)

    for worker, runs in pending.items():
        stalled = (
            worker.why_stalled and f"{worker.why_stalled}; they stay pending for the next `shadow`"
        )
        if runs and (reason := stalled or (why_stopped if worker is target else None)):
            worker.counts.left_out[reason] = len(runs)


def _first_round_size(plan: ShadowPlan, left_usd: float) -> int:
    """Return a number of runs that only just fills the slots. It shows what a step costs."""
    max_steps = min(plan.experiments[0].candidate.concurrency, _FIRST_STEPS_PER_USD * left_usd)
    steps = {run_id: run["steps"] for runs in plan.runs for run_id, run in runs.items()}
    run_ids = (run_id for conversation in plan.conversations for run_id in conversation.run_ids)
    totals = itertools.accumulate(map(steps.__getitem__, run_ids))
    return 1 + sum(total < max_steps for total in itertools.islice(totals, _RUNS_IN_A_SMALL_ROUND))


def _take_round(waiting: deque[PlannedConversation], size: int) -> list[str]:
    """Take conversations until they have so many runs, and return the ids of those.

    Those that the gate can count share no round with the others, which could hold them up.
    """
    run_ids: list[str] = []
    can_be_judged = waiting[0].can_be_judged
    while waiting and len(run_ids) < size and waiting[0].can_be_judged == can_be_judged:
        run_ids += waiting.popleft().run_ids
    return run_ids
