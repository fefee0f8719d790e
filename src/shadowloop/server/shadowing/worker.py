"""The worker that finds one experiment's pending steps, mirrors them and stores the outcomes."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, zip_longest
from typing import Any, TypeVar

from shadowloop.records.errors import InputError, counted
from shadowloop.records.prices import cost_clause
from shadowloop.server.analytics.queries import Connection, Row, rows, with_tables
from shadowloop.server.candidates.budget import SharedBudget
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.candidates.requests import uses_cache
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import NOT_SERVED, UNAVAILABLE, Outcome, utc_day
from shadowloop.server.pipeline.assembler import when_readable
from shadowloop.server.pipeline.warehouse import Reached, Warehouse
from shadowloop.server.shadowing.experiments import Experiment
from shadowloop.server.shadowing.jobs import JobRunner
from shadowloop.server.shadowing.mirror import Mirror
from shadowloop.server.shadowing.modes import StepMirror, TurnMirror
from shadowloop.server.shadowing.pending import PendingPart, load_parts, pending_runs
from shadowloop.server.shadowing.recorded_prompts import ReplacementGuard
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

FINISH_S = 5.0  # When `serve` stops, the calls in flight get so long to end.
_RUNS_PER_BATCH = 32

T = TypeVar("T")
_Key = tuple[str, str]  # This is a run's id and a step's id.


@dataclass
class ShadowCounts:
    """What a worker has done so far, and what it cost."""

    results: Counter[str] = field(default_factory=Counter)
    """Steps, by their result."""
    reasons: Counter[str] = field(default_factory=Counter)
    """Steps without an answer, by the reason."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Runs that were not taken, by the reason."""
    charged_usd: float = 0.0
    is_estimate: bool = False

    def summary(self) -> Iterator[str]:
        """Yield the lines that `shadow` prints at its end."""
        answered, failed = self.results["answered"], self.results["failed"]
        skipped = self.results.total() - answered - failed
        if self.results:
            cost = cost_clause(self.charged_usd, is_estimate=self.is_estimate)
            answers = f"{counted(answered, 'step')} answered, {failed:,} failed"
            yield f"{answers}, {skipped:,} not mirrored{cost}"
        else:
            yield "no steps were left to mirror"
        for reason, steps in self.reasons.most_common():
            yield f"  {counted(steps, 'step')}: {reason}"
        for reason, runs in self.left_out.most_common():
            yield f"  {counted(runs, 'run')} left out: {reason}"


def mirror_for(
    experiment: Experiment,
    config: Config,
    served: ServedModels,
    guards: Mapping[str, ReplacementGuard] | None = None,
) -> Mirror[Any]:
    """Return the mirror for the candidate's mode. Raises `InputError` if it cannot be run."""
    with naming(experiment):
        if experiment.candidate.mode == "step":
            return StepMirror(experiment, config, served, guards or {})
        return TurnMirror(experiment, config)


@contextmanager
def naming(experiment: Experiment) -> Iterator[None]:
    """Put the experiment's name before an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        title = experiment.title if experiment.is_control else f'candidate "{experiment.name}"'
        raise InputError(f'{title} of "{experiment.agent}": {error}') from None


class ShadowWorker:
    """Mirrors the pending steps or turns of one experiment, a few at a time.

    Args:
        served: Shared by the workers and judges of one process.
        retryable: The results, and the starts of reasons, whose steps are tried again. Steps that
            were deferred for an outage always are.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        experiment: Experiment,
        served: ServedModels,
        retryable: Collection[str] = (),
    ) -> None:
        self.experiment = experiment
        self.counts = ShadowCounts()
        self.periods: Mapping[int, Experiment] = {}
        """The experiment's settings by the time from which each chose the runs, if they changed."""
        self._warehouse = warehouse
        self._retryable = [UNAVAILABLE, *retryable]
        self.guards = {
            name: ReplacementGuard(warehouse, Experiment(experiment.agent, name, candidate))
            for name, candidate in (
                experiment.peers or {experiment.name: experiment.candidate}
            ).items()
        }
        """The guard of the candidate, or those of a control's peers, by name."""
        self._mirror = mirror_for(experiment, warehouse.config, served, self.guards)
        self.budgets = self._mirror.budgets
        for payer, budget in self.budgets.items():
            budget.shared = SharedBudget(
                warehouse.store, self._mirror.worker, *experiment.budget_key(payer)
            )
        # The runs that were deferred since the last answer, with the reasons.
        self._deferred_runs: dict[str, str | None] = {}
        self._jobs = JobRunner(committer, experiment.candidate.concurrency, self.budgets.values())
        # Steps that the tables may not show yet: in flight, or stored but not yet assembled.
        self._started: dict[_Key, asyncio.Task[None]] = {}
        self._stored: set[_Key] = set()
        # Once the tables have reached these watermarks, they show these steps.
        self._awaited: tuple[Watermarks, set[_Key]] = {}, set()

    async def find(self, after_revision: int = 0, ended_after_us: int | None = None) -> list[Row]:
        """Return the sampled pending runs, among those written since `after_revision`.

        Only a search from the start waits for assembly, to learn what earlier workers did.
        """
        read = partial(
            pending_runs,
            experiment=self.experiment,
            unsettled=self._retryable,
            after_revision=after_revision,
            ended_after_us=ended_after_us,
        )
        tables = ("runs", "agents", "shadow_steps")
        chosen, left_out = await self._read_tables(read, tables, waits=not after_revision)
        self.counts.left_out.update(left_out)
        return list(filter(self._was_chosen, chosen)) if len(self.periods) > 1 else chosen

    def _was_chosen(self, run: Row) -> bool:
        """Return whether the settings that were in force when a run ended take it."""
        since_us = max(at_us for at_us in self.periods if at_us <= run["ended_us"])
        return self.periods[since_us].why_left_out(run) is None

    async def refresh(self) -> None:
        """Learn what other workers have done and spent, where `find` is not called."""
        await self._read_tables(lambda _: None, ["agents"], waits=True)

    async def _read_tables(
        self, read: Callable[[Connection], T], tables: Collection[str], *, waits: bool
    ) -> T:
        """Return what `read` finds. Also update the budgets, and forget steps the tables show."""
        warehouse, experiment, day = self._warehouse, self.experiment, utc_day(time.time_ns())
        parameters = {"agent": experiment.agent, "worker": self._mirror.worker, "day": day}
        payers, tables = list(self.budgets), (*tables, "charges")

        def query(connection: Connection) -> tuple[T, list[float]]:
            charged = [rows(connection, "charged", candidate=name, **parameters) for name in payers]
            return read(connection), [result[0]["usd"] for result in charged]

        def read_tables(stored: set[_Key]) -> tuple[set[_Key], tuple[T, list[float]]]:
            if waits:
                return stored, with_tables(warehouse, tables, query)

            def read_whole(reached: Reached) -> tuple[set[_Key], tuple[T, list[float]]]:
                found = warehouse.read(query, tables, reached)
                return self._visible_steps(stored, reached), found

            return when_readable(warehouse, read_whole)

        visible, (found, charged) = await asyncio.to_thread(read_tables, set(self._stored))
        self._started = {key: call for key, call in self._started.items() if key not in visible}
        self._stored -= visible
        for name, usd in zip(payers, charged, strict=True):
            self.budgets[name].set_spent_by_others(day, usd)
        return found

    def _visible_steps(self, stored: set[_Key], reached: Reached) -> set[_Key]:
        """Return those of the stored steps that tables which have `reached` so far show."""
        goal, awaited = self._awaited
        if not stored or any(reached.get(writer, 0) < last for writer, last in goal.items()):
            return set()
        self._awaited = FactReader(self._warehouse.store).watermarks(), stored - awaited
        return stored & awaited

    @property
    def why_stalled(self) -> str | None:
        """The reason for the last deferral, if many runs in a row have only been deferred."""
        reasons = list(self._deferred_runs.values())
        return reasons[-1] if len(reasons) >= _RUNS_PER_BATCH else None

    async def prepare(self) -> None:
        """Start a whole candidate. Raises `InputError` if it cannot be started."""
        await self._mirror.prepare()

    def reset_stall(self) -> None:
        self._deferred_runs.clear()

    async def start(
        self,
        runs: Sequence[Row],
        is_assigned: Callable[[str], bool] = lambda run_id: True,
        *,
        stops_if_stalled: bool = False,
    ) -> dict[str, list[asyncio.Task[None]]]:
        """Start the pending steps of these runs, and return their tasks by run id.

        It returns when the last step is under way.

        Args:
            is_assigned: Says whether a run still belongs to this process.
            stops_if_stalled: Whether to leave the remaining runs once `why_stalled` is set.
        """
        calls: dict[str, list[asyncio.Task[None]]] = defaultdict(list)
        if not runs or (stops_if_stalled and self.why_stalled):
            return calls

        def load(first: int) -> asyncio.Task[list[PendingPart]]:
            batch = runs[first : first + _RUNS_PER_BATCH]
            reading = asyncio.to_thread(
                load_parts, self._warehouse, self.experiment, self._mirror, batch, self._retryable
            )
            return asyncio.create_task(reading)

        # The next batch is read while this one is asked, or slots would stand empty meanwhile.
        loading = load(0)
        try:
            await self._mirror.prepare()
            for first in range(0, len(runs), _RUNS_PER_BATCH):
                if stops_if_stalled and self.why_stalled:
                    break
                steps = await loading
                if first + _RUNS_PER_BATCH < len(runs):
                    loading = load(first + _RUNS_PER_BATCH)
                for pending in _interleaved(steps, self.experiment.candidate.concurrency):
                    key = pending.run.run_id, pending.part.step_id
                    if (call := self._started.get(key)) is None:
                        call = await self._jobs.start(
                            partial(self._mirror_part, pending, is_assigned)
                        )
                        self._started[key] = call
                    calls[pending.run.run_id].append(call)
        finally:
            loading.cancel()
        return calls

    async def drain(self) -> None:
        """Return when every outcome is durable, and the unspent budget is released."""
        await self._jobs.finish()

    async def finish(self, wait_s: float | None = None) -> None:
        """Wait at most `wait_s` for the calls in flight, and close the candidate."""
        await self._jobs.finish(wait_s)
        await self._mirror.close()

    async def _mirror_part(self, pending: PendingPart, is_assigned: Callable[[str], bool]) -> None:
        run, part, earlier, control = pending
        key = run.run_id, part.step_id
        if not is_assigned(run.run_id):  # It moved to another worker while it waited for a slot.
            del self._started[key]
            return
        if control and not control.is_deferred:
            has_control = control.is_judged or control.mode == "run"
        else:
            has_control = self._mirror.may_have_control(part)
        outcome = await self._mirror.mirror(run, part, has_control=has_control)
        if earlier is None or outcome.charged_usd or _is_worth_storing(outcome, earlier):
            await self._jobs.store(outcome.as_fact(run.trace_id, run.conversation_id))
            self._stored.add(key)
        else:
            del self._started[key]
        if outcome.is_judged:
            self._deferred_runs.clear()
        elif outcome.is_deferred and len(self._deferred_runs) < _RUNS_PER_BATCH:
            self._deferred_runs[run.run_id] = outcome.reason
        self._count(outcome)

    def _count(self, outcome: Outcome) -> None:
        """Add an outcome to the counts. Log a cause at its first step and each tenfold count."""
        counts = self.counts
        steps = len(outcome.step_ids)
        counts.results[outcome.result] += steps
        counts.charged_usd += outcome.charged_usd
        counts.is_estimate |= outcome.is_estimate
        if not (kind := _cause(outcome)):
            return
        before = counts.reasons[kind]
        counts.reasons[kind] += steps
        is_tenfold = not before or len(str(before)) < len(str(before + steps))
        # A model that is not served is logged once, and a candidate logs what cannot be asked.
        is_logged_elsewhere = kind == NOT_SERVED or (
            self.experiment.is_default and outcome.result == "skipped" and not outcome.is_deferred
        )
        if outcome.result != "left_out" and is_tenfold and not is_logged_elsewhere:
            what = "got no answer" if outcome.result == "failed" else "not mirrored"
            experiment, reason = self.experiment, outcome.reason
            if outcome.result == "failed" and reason != kind:
                # The rest can quote the conversation, and no erasure reaches a log.
                reason = f"{kind}; `shadowloop report` gives the whole message"
            log.warning(
                "%s to %s: steps %s (%d so far): %s",
                *(experiment.agent, experiment.title, what, counts.reasons[kind], reason),
            )


def _interleaved(steps: Sequence[PendingPart], width: int) -> Iterator[PendingPart]:
    """Yield the steps run by run, but those of cached runs from `width` runs in turn.

    A cached run's steps are asked one after another, so one such run cannot fill the slots.
    """
    runs = [list(parts) for _, parts in groupby(steps, lambda pending: pending.run.run_id)]
    for first in range(0, len(runs), width):
        group = runs[first : first + width]
        is_cached = any(uses_cache(step) for parts in group for step in parts[0].run.steps)
        yield from filter(None, chain(*zip_longest(*group))) if is_cached else chain(*group)


def _is_worth_storing(outcome: Outcome, earlier: Outcome) -> bool:
    """Return False for a step that still cannot be asked, so that retries do not fill the store."""
    if outcome.is_deferred:
        return False
    return outcome.result != "skipped" or _cause(outcome) != _cause(earlier)


def _cause(outcome: Outcome) -> str:
    """Return the start of the reason, since an endpoint's own messages can differ each time."""
    return (outcome.reason or "").partition(":")[0]
