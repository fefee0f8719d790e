"""`judge`: hold the stored runs that have no verdict to the judged assertions, then stop."""

import asyncio
import logging
from collections.abc import Iterator
from datetime import datetime

from filelock import Timeout

from shadowloop.analytics.notes import no_such_agent
from shadowloop.analytics.queries import rows, with_tables, with_views
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError, StoreError
from shadowloop.records.ids import derive_id
from shadowloop.records.words import counted
from shadowloop.shadow.background import compacting
from shadowloop.shadow.run_judge import RunJudge
from shadowloop.shadow.served import not_served
from shadowloop.store.committer import Committer
from shadowloop.store.fact_writer import FactWriter

log = logging.getLogger(__name__)


def judge_stored(
    derived: Derived,
    agent: str,
    *,
    since: datetime | None = None,
    limit: int | None = None,
    retry_failed: bool = False,
) -> list[str]:
    """Returns a summary. An interrupted command goes on where it stopped."""
    known = with_views(derived, lambda connection: rows(connection, "known_versions"))
    if not any(row["agent"] == agent for row in known):
        raise InputError(no_such_agent(agent, known))
    rules = derived.config.agent(agent).assertions.judged
    if rules is None:
        raise InputError(
            f'agent "{agent}" has no judged assertions; '
            f"add [agents.{agent}.assertions.judged] with a model"
        )
    unsettled = ["over_budget", "failed", "untrusted"] if retry_failed else ["over_budget"]
    try:
        with (
            derived.store.lock(f"judge-{derive_id(agent)}").acquire(blocking=False),
            FactWriter(derived.store) as writer,
        ):
            with Committer(writer) as committer, compacting(writer):
                worker = RunJudge(derived, committer, agent, rules, unsettled)
                asyncio.run(_work(derived, worker, since, limit))
            writer.tidy()
    except Timeout:
        raise StoreError(f'another `judge` is already at work on "{agent}"') from None
    return [worker.summary(), *_totals(derived, agent)]


async def _work(
    derived: Derived,
    worker: RunJudge,
    since: datetime | None,
    limit: int | None,
) -> None:
    try:
        found = await worker.find()
        recent = [run for run in found if not since or run["started_us"] >= since.timestamp() * 1e6]
        sampled = worker.choose(recent)
        pending = not_served(derived, worker.digest, sampled)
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


def _totals(derived: Derived, agent: str) -> Iterator[str]:
    """Of the whole store, so that an earlier failure is not hidden by having been tried."""
    results = with_tables(
        derived,
        ["runs", "judged_runs"],
        lambda connection: rows(connection, "judged_results", agent=agent),
    )
    for row in results:
        why = f" (most often: {row['reason']})" if row["reason"] else ""
        yield f"  {row['result']}: {counted(row['runs'], 'run')} in all{why}"
