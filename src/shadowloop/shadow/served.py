"""Since when `serve` has had a candidate or judge, whose work is the runs that ended after that."""

import time
from collections.abc import Iterable
from functools import cached_property

from filelock import Timeout

from shadowloop.analytics.queries import Row, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Config
from shadowloop.records.outcomes import Occasion, Started
from shadowloop.shadow.pairings import pairings_of, table_digest
from shadowloop.store.committer import Committer
from shadowloop.store.duty import holding, standby_pause_s

DISPATCH_LOCK = "shadows"

_UPGRADE_US = 3600 * 10**6  # for so long, replicas with an older configuration may take turns


def announce(config: Config, committer: Committer, occasion: Occasion) -> None:
    """Returns when it is durable. It needs none of the candidates' keys."""
    digests = served_digests(config)
    if digests or occasion != "joined":
        started = Started(started_ns=time.time_ns(), candidates=digests, occasion=occasion)
        committer.submit([started.as_fact()]).result()


def served_digests(config: Config) -> tuple[str, ...]:
    digests = []
    for agent in config.agents:
        table = config.agent(agent)
        digests += [pairing.digest(config) for pairing in pairings_of(agent, config, None)]
        if rules := table.assertions.judged:
            digests.append(table_digest(agent, config, *rules.identity))
        if table.judge_definition and table.reply_judges:
            digests.append(table_digest(agent, config, table.judge_definition))
    return tuple(digests)


def served_since_us(derived: Derived, digest: str) -> int | None:
    newest_first = with_tables(derived, ["starts"], lambda connection: rows(connection, "starts"))
    return unbroken_since_us(newest_first, digest, time.time_ns() // 1000)


def unbroken_since_us(newest_first: Iterable[Row], digest: str, now_us: int) -> int | None:
    """A start without it ends its service, but not a replica's, nor a short turn as dispatcher."""
    since_us = None
    for start in newest_first:
        if digest in start["candidates"]:
            since_us = start["started_us"]
        elif start["occasion"] != "joined":
            lacked_us = (since_us or now_us) - start["started_us"]
            if start["occasion"] == "alone" or lacked_us > _UPGRADE_US:
                break
    return since_us


class LeftByServe:
    """Leaves to a running `serve` the runs that it will take, or they are paid for twice."""

    def __init__(self, derived: Derived) -> None:
        self._derived = derived

    def of(self, digest: str, runs: list[Row]) -> list[Row]:
        """Return those of a candidate's or a judge's pending runs that a command may take."""
        since_us = served_since_us(self._derived, digest) if runs else None
        if since_us is None:
            return runs
        older = [run for run in runs if run["all_tried"] or (run["ended_us"] or 0) < since_us]
        return runs if len(older) == len(runs) or self._is_unattended else older

    @cached_property
    def _is_unattended(self) -> bool:
        """It looks twice, since the duty may be on its way from one worker to another."""
        store = self._derived.store
        try:
            for pause_s in (0, 3 * standby_pause_s(store)):
                time.sleep(pause_s)
                with holding(store, DISPATCH_LOCK):
                    pass
        except Timeout:
            return False
        return True
