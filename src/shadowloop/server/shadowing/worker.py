"""Feed one candidate its pending steps or turns, a few at a time, and store each outcome."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from shadowloop.records.errors import InputError, counted
from shadowloop.records.prices import cost_clause
from shadowloop.server.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.server.candidates.budget import SharedBudget
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NOT_SERVED, UNAVAILABLE, Outcome, utc_day
from shadowloop.server.pipeline.assembler import when_readable
from shadowloop.server.pipeline.warehouse import Reached, Warehouse
from shadowloop.server.shadowing.experiments import Experiment
from shadowloop.server.shadowing.jobs import InFlight
from shadowloop.server.shadowing.mirror import Mirror
from shadowloop.server.shadowing.modes import StepMirror, TurnMirror
from shadowloop.server.shadowing.pending import PendingPart, load_parts, pending_runs
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

FINISH_S = 5.0  # for the calls in flight, when `serve` stops
_RUNS_AT_A_TIME = 32

T = TypeVar("T")
_Key = tuple[str, str]  # a run's id and a step's


@dataclass
class ShadowCounts:
    """Steps by result, steps by the reason why they have no answer, and runs left out by reason."""

    results: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    charged_usd: float = 0.0
    is_estimate: bool = False

    def summary(self) -> Iterator[str]:
        answered, failed = self.results["answered"], self.results["failed"]
        skipped = self.results.total() - answered - failed
        if self.results:
            cost = cost_clause(self.charged_usd, is_estimate=self.is_estimate)
            asked = f"{counted(answered, 'step')} answered, {failed:,} failed"
            yield f"{asked}, {skipped:,} not mirrored{cost}"
        else:
            yield "no steps were left to mirror"
        for reason, steps in self.reasons.most_common():
            yield f"  {counted(steps, 'step')}: {reason}"
        for reason, runs in self.left_out.most_common():
            yield f"  {counted(runs, 'run')} left out: {reason}"


def mirror_for(pairing: Experiment, config: Config, served: ServedModels) -> Mirror[Any]:
    try:
        if pairing.candidate.mode == "step":
            return StepMirror(pairing, config, served)
        return TurnMirror(pairing, config)
    except InputError as error:
        who = pairing.title if pairing.is_control else f'candidate "{pairing.name}"'
        raise InputError(f'{who} of "{pairing.agent}": {error}') from None


class ShadowWorker:
    """Steps that were deferred for an outage are always tried again, and so are `unsettled` ones.

    Args:
        served: Shared by the workers and judges of one process.
        unsettled: Results, and starts of reasons.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        pairing: Experiment,
        served: ServedModels,
        unsettled: Collection[str] = (),
    ) -> None:
        self.pairing = pairing
        self.tally = ShadowCounts()
        self._warehouse = warehouse
        self._unsettled = [UNAVAILABLE, *unsettled]
        self._mirror = mirror_for(pairing, warehouse.config, served)
        self.budgets = self._mirror.budgets
        for payer, budget in self.budgets.items():
            budget.purse = SharedBudget(
                warehouse.store, self._mirror.worker, *pairing.budget_key(payer)
            )
        self._deferred_runs: dict[str, str | None] = {}  # since the last answer, with the reasons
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
        """Learn what other workers have done and spent, where `find` is not called."""
        await self._look(lambda _: None, ["agents"], waits=True)

    async def _look(
        self, read: Callable[[Connection], T], tables: Collection[str], *, waits: bool
    ) -> T:
        """Read the tables, learn what others spent, and let go of the steps that they now show."""
        warehouse, pairing, day = self._warehouse, self.pairing, utc_day(time.time_ns())
        whose = {"agent": pairing.agent, "worker": self._mirror.worker, "day": day}
        payers, tables = list(self.budgets), (*tables, "charges")

        def query(connection: Connection) -> tuple[T, list[float]]:
            charged = [rows(connection, "charged", candidate=name, **whose) for name in payers]
            return read(connection), [each[0]["usd"] for each in charged]

        def look(stored: set[_Key]) -> tuple[set[_Key], tuple[T, list[float]]]:
            if waits:
                return stored, with_tables(warehouse, tables, query)

            def read_whole(reached: Reached) -> tuple[set[_Key], tuple[T, list[float]]]:
                found = warehouse.read(query, tables, reached)
                return self._shown(stored, reached), found

            return when_readable(warehouse, read_whole)

        shown, (found, charged) = await asyncio.to_thread(look, set(self._stored))
        self._taken = {key: call for key, call in self._taken.items() if key not in shown}
        self._stored -= shown
        for name, usd in zip(payers, charged, strict=True):
            self.budgets[name].others_spent(day, usd)
        return found

    def _shown(self, stored: set[_Key], reached: Reached) -> set[_Key]:
        """Return those of the stored steps that tables which have `reached` so far show."""
        goal, awaited = self._awaited
        if not stored or any(reached.get(writer, 0) < last for writer, last in goal.items()):
            return set()
        self._awaited = FactReader(self._warehouse.store).watermarks(), stored - awaited
        return stored & awaited

    @property
    def why_stalled(self) -> str | None:
        """A reason for a deferral, if many runs in a row have got nothing else."""
        reasons = list(self._deferred_runs.values())
        return reasons[-1] if len(reasons) >= _RUNS_AT_A_TIME else None

    async def prepare(self) -> None:
        """Raises `InputError` for a whole candidate that cannot be started."""
        await self._mirror.prepare()

    def forget_stall(self) -> None:
        self._deferred_runs.clear()

    async def start(
        self,
        runs: Sequence[Row],
        is_ours: Callable[[str], bool] = lambda run_id: True,
        *,
        stops_if_stalled: bool = False,
    ) -> dict[str, list[asyncio.Task[None]]]:
        """Returns when the last of these runs' steps is under way, with the calls of each run."""
        calls: dict[str, list[asyncio.Task[None]]] = defaultdict(list)
        if not runs or (stops_if_stalled and self.why_stalled):
            return calls

        def load(first: int) -> asyncio.Task[list[PendingPart]]:
            some = runs[first : first + _RUNS_AT_A_TIME]
            reading = asyncio.to_thread(
                load_parts, self._warehouse, self.pairing, self._mirror, some, self._unsettled
            )
            return asyncio.create_task(reading)

        # The next batch is read while this one is asked, or slots would stand empty meanwhile.
        loading = load(0)
        try:
            await self._mirror.prepare()
            for first in range(0, len(runs), _RUNS_AT_A_TIME):
                if stops_if_stalled and self.why_stalled:
                    break
                steps = await loading
                if first + _RUNS_AT_A_TIME < len(runs):
                    loading = load(first + _RUNS_AT_A_TIME)
                for pending in steps:
                    key = pending.run.run_id, pending.part.step_id
                    if (call := self._taken.get(key)) is None:
                        call = await self._in_flight.start(self._shadow, pending, is_ours)
                        self._taken[key] = call
                    calls[pending.run.run_id].append(call)
        finally:
            loading.cancel()
        return calls

    async def wait(self) -> None:
        """Return when every outcome is durable, and what was not spent is given back."""
        await self._in_flight.finish()
        for budget in self.budgets.values():
            await budget.release()

    async def finish(self, wait_s: float | None = None) -> None:
        await self._in_flight.finish(wait_s)
        for budget in self.budgets.values():
            await budget.release()
        await self._mirror.close()

    async def _shadow(self, pending: PendingPart, is_ours: Callable[[str], bool]) -> None:
        run, part, earlier, control = pending
        key = run.run_id, part.step_id
        if not is_ours(run.run_id):  # it went to another worker while it waited for a slot
            del self._taken[key]
            return
        if control and not control.is_deferred:
            has_control = control.is_judged or control.mode == "run"
        else:
            has_control = self._mirror.may_have_control(part)
        outcome = await self._mirror.mirror(run, part, has_control=has_control)
        if earlier is None or outcome.charged_usd or _is_news(outcome, earlier):
            await self._in_flight.store(outcome.as_fact(run.trace_id, run.conversation_id))
            self._stored.add(key)
        else:
            del self._taken[key]
        if outcome.is_judged:
            self._deferred_runs.clear()
        elif outcome.is_deferred and len(self._deferred_runs) < _RUNS_AT_A_TIME:
            self._deferred_runs[run.run_id] = outcome.reason
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        tally = self.tally
        steps = len(outcome.step_ids)
        tally.results[outcome.result] += steps
        tally.charged_usd += outcome.charged_usd
        tally.is_estimate |= outcome.is_estimate
        if not (kind := _cause(outcome)):
            return
        before = tally.reasons[kind]
        tally.reasons[kind] += steps
        is_tenfold = not before or len(str(before)) < len(str(before + steps))
        # A model that is not served is logged once, and a candidate logs what cannot be asked.
        is_told = kind == NOT_SERVED or (
            self.pairing.is_default and outcome.result == "skipped" and not outcome.is_deferred
        )
        if outcome.result != "left_out" and is_tenfold and not is_told:
            what = "got no answer" if outcome.result == "failed" else "not mirrored"
            pairing, reason = self.pairing, outcome.reason
            if outcome.result == "failed" and reason != kind:
                # The rest can quote the conversation, and no erasure reaches a log.
                reason = f"{kind}; `shadowloop report` gives the whole message"
            log.warning(
                "%s to %s: steps %s (%d so far): %s",
                *(pairing.agent, pairing.title, what, tally.reasons[kind], reason),
            )


def _is_news(outcome: Outcome, earlier: Outcome) -> bool:
    """Return False for a step that still cannot be asked, so that retries do not fill the store."""
    if outcome.is_deferred:
        return False
    return outcome.result != "skipped" or _cause(outcome) != _cause(earlier)


def _cause(outcome: Outcome) -> str:
    """Return the start of the reason, since an endpoint's own messages can differ each time."""
    return (outcome.reason or "").partition(":")[0]
