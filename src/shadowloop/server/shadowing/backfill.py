"""`shadow`: mirror the stored runs that a candidate has not seen, then stop."""

import asyncio
import difflib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace

from filelock import Timeout

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, StoreError
from shadowloop.server.analytics.notes import why_nothing_to_mirror
from shadowloop.server.analytics.queries import Row, rows, with_views
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NOT_SERVED
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import CONTROL, Experiment, LeftByServe, controls_of
from shadowloop.server.shadowing.jobs import compacting
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.shadowing.judges.stored import StoredQuestions
from shadowloop.server.shadowing.worker import ShadowCounts, ShadowWorker
from shadowloop.server.storage.fact_writer import Committer, FactWriter

log = logging.getLogger(__name__)

_RUNS_IN_A_SMALL_ROUND = 32
_MAX_RUNS_IN_A_ROUND = 1024
_GROWTH = 4
_FIRST_STEPS_PER_USD = 2  # for a budget so small that even those could spend it


def backfill(
    warehouse: Warehouse,
    agent: str,
    name: str,
    *,
    limit: int | None = None,
    retry_failed: bool = False,
) -> ShadowCounts:
    """Mirror stored runs to a candidate and its control, have them judged, and return its tally.

    Each outcome is stored as it comes, so an interrupted command goes on where it stopped.
    """
    known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
    if reason := why_nothing_to_mirror(agent, warehouse.config, known):
        raise InputError(reason)
    reference = next(
        row["version"] for row in known if row["agent"] == agent and row["is_reference"]
    )
    pairings = _pairings(warehouse.config, agent, name, reference)
    unsettled = ["over_budget", "failed", NOT_SERVED] if retry_failed else ["over_budget"]
    served = ServedModels()
    try:
        with (
            warehouse.store.lock(f"shadow-{derive_id(agent, name)}").acquire(blocking=False),
            FactWriter(warehouse.store) as writer,
        ):
            with Committer(writer) as committer, compacting(writer):
                workers = [
                    ShadowWorker(warehouse, committer, each, served, unsettled) for each in pairings
                ]
                # Made first, so that a judge which cannot run is known before anything is spent.
                judge = None
                payer = None if pairings[0].is_control else name
                if warehouse.config.agent(agent).reply_judges.keys() & {
                    None,
                    payer,
                    *pairings[0].peers,
                }:
                    judge = ReplyJudge(warehouse, committer, agent, served, unsettled, payer)
                asyncio.run(_work(warehouse, workers, judge, limit))
            writer.tidy()
    except Timeout:
        raise StoreError(f'another `shadow` is already mirroring "{agent}" to "{name}"') from None
    catch_up(warehouse)
    for worker in workers[1:]:
        log.info("%s: %s", worker.pairing.title, "\n".join(worker.tally.summary()))
    if judge:
        log.info("the judge: %s", judge.summary())
    for budget in workers[0].budgets.values():
        log.info("%s", budget)
    return workers[0].tally


def next_round_size(size: int, spent_usd: float, left_usd: float, *, is_free: bool) -> int:
    """Return how many runs to take after `size` of them cost `spent_usd`.

    A round spends about half of what is left, so the budget ends within the last run or two.
    """
    most = min(max(_GROWTH * size, _RUNS_IN_A_SMALL_ROUND), _MAX_RUNS_IN_A_ROUND)
    if is_free:
        return most
    affordable = size * left_usd / spent_usd / 2 if spent_usd > 0 else _RUNS_IN_A_SMALL_ROUND
    return max(1, int(min(affordable, most)))


async def _work(
    warehouse: Warehouse,
    workers: Sequence[ShadowWorker],
    judge: ReplyJudge | None,
    limit: int | None,
) -> None:
    left_by_serve = LeftByServe(warehouse)
    shadows = {(each.pairing.name, each.pairing.candidate.definition) for each in workers}

    def is_wanted(row: Row) -> bool:
        return (row["candidate"], row["definition"]) in shadows

    questions = StoredQuestions(judge, left_by_serve, is_wanted, limit) if judge else None
    try:
        named = workers[0].pairing
        pending = [await _pending(warehouse, each, named, left_by_serve, limit) for each in workers]
        await _mirror_in_rounds(dict(zip(workers, pending, strict=True)), questions)
    finally:
        for worker in workers:
            await worker.finish(wait_s=0)
        if judge:
            await judge.finish(wait_s=0)


async def _pending(
    warehouse: Warehouse,
    worker: ShadowWorker,
    named: Experiment,
    left_by_serve: LeftByServe,
    limit: int | None,
) -> dict[str, Row]:
    found = await worker.find()
    if not named.is_control:
        found = [run for run in found if named.why_left_out(run) is None]
    runs = left_by_serve.of(worker.pairing.digest(warehouse.config), found)
    if len(runs) < len(found):
        worker.tally.left_out["`serve` is mirroring them"] = len(found) - len(runs)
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
    named = next(iter(pending))
    total = sum(run["steps"] for run in pending[named].values())
    # Runs that lack only the control come first, since they are the cheapest to complete.
    every = dict.fromkeys(run_id for runs in pending.values() for run_id in runs)
    run_ids = sorted(every, key=lambda run_id: run_id in pending[named])

    def spent_usd() -> float:
        judged_usd = questions.judge.charged_usd if questions else 0.0
        return judged_usd + sum(worker.tally.charged_usd for worker in pending)

    def left_usd() -> float:
        return min(budget.left_usd for budget in named.budgets.values())

    # The first round shows what a step costs, so it has only enough steps to fill the slots.
    most_steps = min(named.pairing.candidate.concurrency, _FIRST_STEPS_PER_USD * left_usd())
    steps = {run_id: run["steps"] for runs in pending.values() for run_id, run in runs.items()}
    totals = itertools.accumulate(steps[run_id] for run_id in run_ids[:_RUNS_IN_A_SMALL_ROUND])
    size = 1 + sum(each < most_steps for each in totals)
    if questions:
        await questions.ask()
    while run_ids and not named.why_stalled:
        some, run_ids, before_usd = run_ids[:size], run_ids[size:], spent_usd()
        for worker, runs in reversed(pending.items()):
            own = [runs[run_id] for run_id in some if run_id in runs]
            for run_id in await worker.start(own, stops_if_stalled=True):
                del runs[run_id]
            await worker.wait()
        if questions:
            await questions.ask()
        if run_ids:
            log.info("%s of %s steps done", f"{named.tally.results.total():,}", f"{total:,}")
        for budget in named.budgets.values():
            await budget.refresh()  # with what the control and the judge have spent
        is_free = named.tally.results["answered"] > 0 and not spent_usd()
        size = next_round_size(len(some), spent_usd() - before_usd, left_usd(), is_free=is_free)
        if not named.tally.results["answered"]:  # Look for a stall as soon as there can be one.
            size = min(
                size, _RUNS_IN_A_SMALL_ROUND - (len(every) - len(run_ids)) % _RUNS_IN_A_SMALL_ROUND
            )

    for worker, runs in pending.items():
        if runs and (reason := worker.why_stalled):
            worker.tally.left_out[f"{reason}; they stay pending for the next `shadow`"] = len(runs)


def _pairings(config: Config, agent: str, name: str, reference: str | None) -> list[Experiment]:
    """Return the one that was named, and then its control."""
    candidates = config.agent(agent).candidates
    controls = controls_of(agent, config, reference)
    if name in candidates:
        own = (replace(each, preferred_payer=name) for each in controls if name in each.peers)
        return [Experiment(agent, name, candidates[name]), *own]
    if controls and name in (CONTROL, reference):
        return controls
    near = difflib.get_close_matches(name, candidates, n=1)
    advice = (
        f'did you mean "{near[0]}"?'
        if near
        else f"add [agents.{agent}.candidates.{name}] with a model or an entry"
    )
    raise InputError(f'the configuration has no candidate "{name}" for agent "{agent}"; {advice}')
