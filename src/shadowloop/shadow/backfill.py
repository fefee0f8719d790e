"""`shadow`: mirror the stored runs that a candidate has not seen, then stop."""

import asyncio
import difflib
import logging

from filelock import Timeout

from shadowloop.analytics.notes import why_nothing_to_mirror
from shadowloop.analytics.queries import rows, with_views
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError, StoreError
from shadowloop.records.ids import derive_id
from shadowloop.shadow.background import compacting
from shadowloop.shadow.pairings import CONTROL, Pairing, controls_of
from shadowloop.shadow.reply_judge import ReplyJudge
from shadowloop.shadow.served import not_served
from shadowloop.shadow.worker import Tally, Worker
from shadowloop.store.committer import Committer
from shadowloop.store.fact_writer import FactWriter

log = logging.getLogger(__name__)


def backfill(
    derived: Derived,
    agent: str,
    name: str,
    *,
    limit: int | None = None,
    retry_failed: bool = False,
) -> Tally:
    """Each outcome is stored as it comes, so an interrupted command goes on where it stopped.

    The control of the candidate's mode follows it, and then the judge, which takes all their
    replies that have no verdict. The tally is that of the one that was named.
    """
    known = with_views(derived, lambda connection: rows(connection, "known_versions"))
    if reason := why_nothing_to_mirror(agent, derived.config, known):
        raise InputError(reason)
    reference = next(
        row["version"] for row in known if row["agent"] == agent and row["is_reference"]
    )
    unsettled = ["over_budget", "failed"] if retry_failed else ["over_budget"]
    try:
        with (
            derived.store.lock(f"shadow-{derive_id(agent, name)}").acquire(blocking=False),
            FactWriter(derived.store) as writer,
        ):
            with Committer(writer) as committer, compacting(writer):
                pairings = _pairings(derived.config, agent, name, reference)
                workers = [Worker(derived, committer, pairing, unsettled) for pairing in pairings]
                # Made first, so that a judge which cannot run is known before anything is spent.
                judge = derived.config.agent(agent).judge
                judging = judge and ReplyJudge(derived, committer, agent, judge, unsettled)
                for worker in workers:
                    asyncio.run(_work(derived, worker, limit))
                if judging:
                    asyncio.run(_judge(derived, judging, pairings, limit))
            writer.tidy()
    except Timeout:
        raise StoreError(f'another `shadow` is already mirroring "{agent}" to "{name}"') from None
    catch_up(derived)
    for worker in workers[1:]:
        log.info("%s: %s", worker.pairing.title, next(worker.tally.summary()))
    if judging:
        log.info("the judge: %s", judging.summary())
    return workers[0].tally


async def _work(derived: Derived, worker: Worker, limit: int | None) -> None:
    pending = await worker.find()
    runs = not_served(derived, worker.pairing.digest(derived.config), pending)
    if len(runs) < len(pending):
        worker.tally.left_out["`serve` is mirroring them"] = len(pending) - len(runs)
    runs = runs[:limit]
    total = sum(run["steps"] for run in runs)
    results = worker.tally.results
    before = results.copy()

    def goes_on(runs_left: int) -> bool:
        nonlocal before
        if (results - before).keys() - {"skipped", "left_out"} == {"over_budget"}:
            worker.tally.left_out["the budget is spent; they stay pending"] = runs_left
            return False
        log.info("%s of %s steps done", f"{results.total():,}", f"{total:,}")
        before = results.copy()
        return True

    try:
        await worker.start(runs, goes_on=goes_on)
    except BaseException:
        await worker.finish(wait_s=0)
        raise
    await worker.finish()


async def _judge(
    derived: Derived,
    worker: ReplyJudge,
    pairings: list[Pairing],
    limit: int | None,
) -> None:
    chosen = {(pairing.name, pairing.candidate.definition) for pairing in pairings}
    found = [row for row in await worker.find() if (row["candidate"], row["definition"]) in chosen]
    pending = not_served(derived, worker.digest, found)
    if len(pending) < len(found):
        log.info("replies left for `serve` to judge: %s", f"{len(found) - len(pending):,}")
    run_ids = set(list(dict.fromkeys(row["run_id"] for row in pending))[:limit])
    pending = [row for row in pending if row["run_id"] in run_ids]
    if pending:
        log.info("replies to judge: %s", f"{len(pending):,}")
    try:
        await worker.judge(pending)
    finally:
        await worker.finish(wait_s=0)


def _pairings(config: Config, agent: str, name: str, reference: str | None) -> list[Pairing]:
    candidates = config.agent(agent).candidates
    controls = controls_of(agent, config, reference)
    if name in candidates:
        named = Pairing(agent, name, candidates[name])
        return [named, *(each for each in controls if each.candidate.mode == named.candidate.mode)]
    if controls and name in (CONTROL, reference):
        return controls
    near = difflib.get_close_matches(name, candidates, n=1)
    advice = (
        f'did you mean "{near[0]}"?'
        if near
        else f"add [agents.{agent}.candidates.{name}] with a model or an entry"
    )
    raise InputError(f'the configuration has no candidate "{name}" for agent "{agent}"; {advice}')
