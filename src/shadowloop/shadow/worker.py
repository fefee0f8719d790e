"""Feed one candidate its pending steps or turns, a few at a time, and store each outcome."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from shadowloop.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError
from shadowloop.records.outcomes import Outcome, utc_day
from shadowloop.records.runs import Run
from shadowloop.records.words import counted
from shadowloop.shadow.in_flight import InFlight
from shadowloop.shadow.mirror import Mirror, Part
from shadowloop.shadow.pairings import Pairing
from shadowloop.shadow.pending import load_parts, pending_runs
from shadowloop.shadow.purse import Purse
from shadowloop.shadow.step_mirror import StepMirror
from shadowloop.shadow.turn_mirror import TurnMirror
from shadowloop.store.committer import Committer
from shadowloop.store.fact_reader import FactReader, Watermarks

log = logging.getLogger(__name__)

FINISH_S = 5.0  # for the calls in flight, when `serve` stops
_RUNS_AT_A_TIME = 32

T = TypeVar("T")
_Key = tuple[str, str]  # a run's id and a step's


@dataclass
class Tally:
    """Steps by result, steps by the reason why they have no answer, and runs left out by reason."""

    results: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    charged_usd: float = 0.0

    def summary(self) -> Iterator[str]:
        answered, failed = self.results["answered"], self.results["failed"]
        skipped = self.results.total() - answered - failed
        if self.results:
            cost = f", for ${self.charged_usd:.4f}" if self.charged_usd else ""
            asked = f"{counted(answered, 'step')} answered, {failed:,} failed"
            yield f"{asked}, {skipped:,} not mirrored{cost}"
        else:
            yield "no steps were left to mirror"
        for reason, steps in self.reasons.most_common():
            yield f"  {counted(steps, 'step')}: {reason}"
        for reason, runs in self.left_out.most_common():
            yield f"  {counted(runs, 'run')} left out: {reason}"


def mirror_for(pairing: Pairing, config: Config) -> Mirror[Any]:
    kind = StepMirror if pairing.candidate.mode == "step" else TurnMirror
    try:
        return kind(pairing, config)
    except InputError as error:
        who = pairing.title if pairing.is_control else f'candidate "{pairing.name}"'
        raise InputError(f'{who} of "{pairing.agent}": {error}') from None


class Worker:
    """`unsettled` are the results that are tried again."""

    def __init__(
        self,
        derived: Derived,
        committer: Committer,
        pairing: Pairing,
        unsettled: Collection[str] = (),
    ) -> None:
        self.pairing = pairing
        self.tally = Tally()
        self._derived = derived
        self._unsettled = list(unsettled)
        self._mirror = mirror_for(pairing, derived.config)
        self._mirror.budget.purse = Purse(
            derived.store, self._mirror.worker, "candidate", pairing.agent, pairing.name
        )
        self._in_flight = InFlight(committer, pairing.candidate.concurrency)
        # Steps that the tables may not show yet: in flight, or stored but not yet assembled.
        self._taken: dict[_Key, asyncio.Task[None]] = {}
        self._stored: set[_Key] = set()
        self._awaited: tuple[Watermarks, set[_Key]] = {}, set()  # tables that far on show these

    async def find(self, after_revision: int = 0, ended_after_us: int | None = None) -> list[Row]:
        """The pending runs that it takes, among those written since `after_revision`.

        Only a search from the start waits for assembly, to learn what earlier workers did.
        """
        read = partial(
            pending_runs,
            pairing=self.pairing,
            unsettled=self._unsettled,
            after_revision=after_revision,
            ended_after_us=ended_after_us,
        )
        tables = ("runs", "agents", "shadow_steps")
        chosen, left_out = await self._look(read, tables, waits=not after_revision)
        self.tally.left_out.update(left_out)
        return chosen

    async def catch_up(self) -> None:
        """In place of `find`, before `start` is given runs that another process found."""
        await self._look(lambda _: None, ["agents"], waits=True)

    async def _look(
        self, read: Callable[[Connection], T], tables: Collection[str], *, waits: bool
    ) -> T:
        """Read the tables, learn what others spent, and let go of the steps that they now show."""
        derived, pairing, day = self._derived, self.pairing, utc_day(time.time_ns())
        whose = {"agent": pairing.agent, "candidate": pairing.name, "worker": self._mirror.worker}
        has_budget = pairing.candidate.budget_usd_per_day is not None
        tables = (*tables, "charges") if has_budget else tables

        def query(connection: Connection) -> tuple[T, float]:
            if not has_budget:
                return read(connection), 0.0
            return read(connection), rows(connection, "charged", **whose, day=day)[0]["usd"]

        def look(stored: set[_Key]) -> tuple[set[_Key], tuple[T, float]]:
            if waits:
                return stored, with_tables(derived, tables, query)
            return self._shown(stored), derived.segments.read(query, tables)

        shown, (found, charged) = await asyncio.to_thread(look, set(self._stored))
        self._taken = {key: call for key, call in self._taken.items() if key not in shown}
        self._stored -= shown
        self._mirror.budget.others_spent(day, charged)
        return found

    def _shown(self, stored: set[_Key]) -> set[_Key]:
        """Those of the stored steps that the tables are known to show by now."""
        goal, awaited = self._awaited
        if not stored or not self._derived.includes(goal):
            return set()
        self._awaited = FactReader(self._derived.store).watermarks(), stored - awaited
        return stored & awaited

    async def start(
        self,
        runs: Sequence[Row],
        is_ours: Callable[[str], bool] = lambda run_id: True,
        goes_on: Callable[[int], bool] = lambda runs_left: True,
    ) -> dict[str, list[asyncio.Task[None]]]:
        """Returns when the last of these runs' steps is under way, with the calls of each run.

        `goes_on` is asked before each batch of runs.
        """
        calls: dict[str, list[asyncio.Task[None]]] = defaultdict(list)
        if not runs:
            return calls

        def load(first: int) -> asyncio.Task[list[tuple[Run, Part]]]:
            some = runs[first : first + _RUNS_AT_A_TIME]
            reading = asyncio.to_thread(
                load_parts, self._derived, self.pairing, self._mirror, some, self._unsettled
            )
            return asyncio.create_task(reading)

        # The next batch is read while this one is asked, or slots would stand empty meanwhile.
        loading = load(0)
        try:
            await self._mirror.prepare()
            for first in range(0, len(runs), _RUNS_AT_A_TIME):
                if not goes_on(len(runs) - first):
                    break
                steps = await loading
                if first + _RUNS_AT_A_TIME < len(runs):
                    loading = load(first + _RUNS_AT_A_TIME)
                for run, step in steps:
                    if (call := self._taken.get((run.run_id, step.step_id))) is None:
                        call = await self._in_flight.start(self._shadow, run, step, is_ours)
                        self._taken[run.run_id, step.step_id] = call
                    calls[run.run_id].append(call)
        finally:
            loading.cancel()
        return calls

    async def finish(self, wait_s: float | None = None) -> None:
        await self._in_flight.finish(wait_s)
        await self._mirror.budget.close()
        await self._mirror.close()

    async def _shadow(self, run: Run, step: Part, is_ours: Callable[[str], bool]) -> None:
        if not is_ours(run.run_id):  # it went to another worker while it waited for a slot
            del self._taken[run.run_id, step.step_id]
            return
        outcome = await self._mirror.mirror(run, step)
        await self._in_flight.store(outcome.as_fact(run.trace_id, run.conversation_id))
        self._stored.add((run.run_id, step.step_id))
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        tally = self.tally
        steps = len(outcome.step_ids)
        tally.results[outcome.result] += steps
        tally.charged_usd += outcome.charged_usd
        if outcome.reason is None:
            return
        # An endpoint's messages can differ each time, so the log goes by their start.
        kind = outcome.reason.partition(":")[0]
        before = tally.reasons[kind]
        tally.reasons[kind] += steps
        is_tenfold = not before or len(str(before)) < len(str(before + steps))
        if outcome.result != "left_out" and is_tenfold:
            what = "got no answer" if outcome.result == "failed" else "not mirrored"
            pairing = self.pairing
            log.warning(
                "%s to %s: steps %s (%d so far): %s",
                *(pairing.agent, pairing.title, what, tally.reasons[kind], outcome.reason),
            )
