"""The `shadow` command, which mirrors the stored runs that a candidate has not seen."""

import asyncio
import difflib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.server.analytics.notes import why_nothing_to_mirror
from shadowloop.server.analytics.queries import Row, rows, with_views
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NOT_SERVED, TRUNCATED
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import CONTROL, Experiment, ServeFilter, controls_of
from shadowloop.server.shadowing.jobs import exclusive_committer
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.shadowing.judges.stored import StoredQuestions, judge_shadows
from shadowloop.server.shadowing.worker import ShadowCounts, ShadowWorker

log = logging.getLogger(__name__)


_RUNS_IN_A_SMALL_ROUND = 32
_MAX_RUNS_IN_A_ROUND = 1024
_MAX_ROUND_GROWTH = 4
_FIRST_STEPS_PER_USD = 2  # This keeps the first round within a very small budget.


def backfill(
    warehouse: Warehouse,
    agent: str,
    name: str,
    *,
    limit: int | None = None,
    retry_failed: bool = False,
) -> ShadowCounts:
    """Mirror stored runs to a candidate and its control, have them judged, and return the counts.

    Each outcome is stored as it comes, so an interrupted command goes on where it stopped.
    """
    known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
    if reason := why_nothing_to_mirror(agent, warehouse.config, known):
        raise InputError(reason)
    reference = next(
        row["version"] for row in known if row["agent"] == agent and row["is_reference"]
    )
    experiments = _experiments_named(warehouse.config, agent, name, reference)
    retryable = ["over_budget", *(("failed", NOT_SERVED, TRUNCATED) if retry_failed else ())]
    served = ServedModels()
    busy = f'another `shadow` is already mirroring "{agent}" to "{name}"'
    lock_name = f"shadow-{derive_id(agent, name)}"
    with exclusive_committer(warehouse.store, lock_name, busy) as committer:
        workers = [
            ShadowWorker(warehouse, committer, experiment, served, retryable)
            for experiment in experiments
        ]
        # The judge is made first, so that one which cannot run is known before anything is spent.
        judge = None
        payer = None if experiments[0].is_control else name
        if warehouse.config.agent(agent).reply_judges.keys() & {None, payer, *experiments[0].peers}:
            judge = ReplyJudge(warehouse, committer, agent, served, retryable, payer)
        rules = warehouse.config.agent(agent).assertions.judged
        run_judge = RunJudge(warehouse, committer, agent, rules, retryable) if rules else None
        asyncio.run(_backfill(warehouse, workers, judge, run_judge, limit))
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


async def _backfill(
    warehouse: Warehouse,
    workers: Sequence[ShadowWorker],
    judge: ReplyJudge | None,
    run_judge: RunJudge | None,
    limit: int | None,
) -> None:
    serve_filter = ServeFilter(warehouse)
    shadows = {
        (worker.experiment.name, worker.experiment.candidate.definition) for worker in workers
    }

    def is_wanted(row: Row) -> bool:
        return (row["candidate"], row["definition"]) in shadows

    questions = StoredQuestions(judge, serve_filter, is_wanted, limit) if judge else None
    try:
        target = workers[0].experiment
        pending = [
            await _pending_runs(warehouse, worker, target, serve_filter, limit)
            for worker in workers
        ]
        await _mirror_in_rounds(dict(zip(workers, pending, strict=True)), questions)
        if run_judge:
            await judge_shadows(run_judge, serve_filter, is_wanted)
    finally:
        for worker in workers:
            await worker.finish(wait_s=0)
        if judge:
            await judge.finish(wait_s=0)
        if run_judge:
            await run_judge.finish(wait_s=0)


async def _pending_runs(
    warehouse: Warehouse,
    worker: ShadowWorker,
    target: Experiment,
    serve_filter: ServeFilter,
    limit: int | None,
) -> dict[str, Row]:
    """Return the runs that this command gives to a worker, by id."""
    found = await worker.find()
    if not target.is_control:
        found = [run for run in found if target.why_left_out(run) is None]
    runs = serve_filter.unclaimed(worker.experiment.digest(warehouse.config), found)
    if len(runs) < len(found):
        worker.counts.left_out["`serve` is mirroring them"] = len(found) - len(runs)
    if runs:
        await worker.prepare()
    return {run["run_id"]: run for run in runs[:limit]}


async def _mirror_in_rounds(
    pending: dict[ShadowWorker, dict[str, Row]], questions: StoredQuestions | None
) -> None:
    """Give a few runs at a time to the control, the candidate and the judge.

    A budget that they share then buys whole comparisons. The control goes first, so that the
    candidate knows whether it has one.
    """
    target = next(iter(pending))
    total = sum(run["steps"] for run in pending[target].values())
    # Runs that lack only the control come first, since they are the cheapest to complete.
    all_run_ids = dict.fromkeys(run_id for runs in pending.values() for run_id in runs)
    run_ids = sorted(all_run_ids, key=lambda run_id: run_id in pending[target])

    def spent_usd() -> float:
        judged_usd = questions.judge.charged_usd if questions else 0.0
        return judged_usd + sum(worker.counts.charged_usd for worker in pending)

    def left_usd() -> float:
        return min(budget.left_usd for budget in target.budgets.values())

    # The first round shows what a step costs, so it has only enough steps to fill the slots.
    max_steps = min(target.experiment.candidate.concurrency, _FIRST_STEPS_PER_USD * left_usd())
    steps = {run_id: run["steps"] for runs in pending.values() for run_id, run in runs.items()}
    totals = itertools.accumulate(steps[run_id] for run_id in run_ids[:_RUNS_IN_A_SMALL_ROUND])
    size = 1 + sum(running_total < max_steps for running_total in totals)
    if questions:
        await questions.ask()
    while run_ids and not target.why_stalled:
        round_ids, run_ids, before_usd = run_ids[:size], run_ids[size:], spent_usd()
        for worker, runs in reversed(pending.items()):
            round_runs = [runs[run_id] for run_id in round_ids if run_id in runs]
            for run_id in await worker.start(round_runs, stops_if_stalled=True):
                del runs[run_id]
            await worker.drain()
        if questions:
            await questions.ask()
        if run_ids:
            log.info("%s of %s steps done", f"{target.counts.results.total():,}", f"{total:,}")
        for budget in target.budgets.values():
            await budget.refresh()  # The control and the judge may have spent from it.
        is_free = target.counts.results["answered"] > 0 and not spent_usd()
        size = next_round_size(
            len(round_ids), spent_usd() - before_usd, left_usd(), is_free=is_free
        )
        if not target.counts.results["answered"]:  # Look for a stall as soon as there can be one.
            size = min(
                size,
                _RUNS_IN_A_SMALL_ROUND - (len(all_run_ids) - len(run_ids)) % _RUNS_IN_A_SMALL_ROUND,
            )

    for worker, runs in pending.items():
        if runs and (reason := worker.why_stalled):
            worker.counts.left_out[f"{reason}; they stay pending for the next `shadow`"] = len(runs)


def _experiments_named(
    config: Config, agent: str, name: str, reference: str | None
) -> list[Experiment]:
    """Return the experiment with this name, and then its control."""
    candidates = config.agent(agent).candidates
    controls = controls_of(agent, config, reference)
    if name in candidates:
        own_controls = (
            replace(control, preferred_payer=name) for control in controls if name in control.peers
        )
        return [Experiment(agent, name, candidates[name]), *own_controls]
    if controls and name in (CONTROL, reference):
        return controls
    close_matches = difflib.get_close_matches(name, candidates, n=1)
    advice = (
        f'did you mean "{close_matches[0]}"?'
        if close_matches
        else f"add [agents.{agent}.candidates.{name}] with a model or an entry"
    )
    raise InputError(f'the configuration has no candidate "{name}" for agent "{agent}"; {advice}')
