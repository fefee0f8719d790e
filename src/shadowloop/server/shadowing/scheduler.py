"""The shadow role of `serve`, which mirrors and judges new runs as they are stored.

One process at a time is the leader, and its `Scheduler` finds the work. Without Kafka the leader
also does the work. With Kafka it sends the candidates' work to a topic that all processes read.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from shadowloop.records.errors import ShadowloopError, StoreError, counted
from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.analytics.notes import configuration_notes
from shadowloop.server.analytics.queries import Row, rows, with_views
from shadowloop.server.candidates.model_client import ServedModels
from shadowloop.server.config.root import DEFAULTS
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse
from shadowloop.server.shadowing.experiments import (
    DISPATCH_LOCK,
    Experiment,
    active_digests,
    active_since_us,
    announce,
    candidates_of,
    controls_of,
    experiments_of,
)
from shadowloop.server.shadowing.handover import Generation, run_generations
from shadowloop.server.shadowing.jobs import in_background
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.shadowing.judges.worker import JudgeWorker
from shadowloop.server.shadowing.mirror import Mirror
from shadowloop.server.shadowing.pending import describe, unmirrorable_runs
from shadowloop.server.shadowing.queue.dispatcher import Dispatcher, Send
from shadowloop.server.shadowing.worker import FINISH_S, ShadowWorker, mirror_for, naming
from shadowloop.server.storage.fact_writer import Committer
from shadowloop.server.storage.tasks import (
    AFTER_ERROR_S,
    Leadership,
    LeaderTask,
    hold_lock,
    is_held,
)

if TYPE_CHECKING:
    from shadowloop.server.shadowing.queue.consumer import TaskPoller

log = logging.getLogger(__name__)


RETRY_S = 30.0  # This is the pause between tries of work that an outage deferred.
_POLL_S = 0.1
_DISCOVERY_S = 5.0
_DISCOVERY_SHARE_OF_TIME = 0.1
_MAX_WAIT_S = 30.0
_MIN_RUNS_FOR_LABEL_WARNING = 20

_StartPending = Callable[[int, int], Awaitable[list[Row]]]
"""Starts the pending work after a revision and a time, and returns the rows that it found."""

_Backlogs = dict[tuple[str, str, str], dict[int, Experiment]]
"""For each experiment's identity, its settings by the time from which each was in force."""


class LiveShadows:
    """The shadow role, which runs for as long as this context is entered.

    Args:
        newest: Returns the warehouse of the configuration in force.
        is_alone: Whether this is the store's only `serve`, which announces its candidates itself.
    """

    def __init__(
        self,
        newest: Callable[[], Warehouse],
        committer: Committer,
        kafka: KafkaSettings | None,
        *,
        is_alone: bool,
    ) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._newest = newest
        self._committer = committer
        self._is_alone = is_alone
        self._kafka = kafka
        self._poller: TaskPoller | None = None
        self._leader: LeaderTask[Leadership] | None = None
        self._send: Send | None = None
        self._served = ServedModels()
        self._queue_parts, self._leader_parts = ExitStack(), ExitStack()
        self.check(newest())

    def __enter__(self) -> Self:
        self.prepare(self._newest())
        return self

    def __exit__(self, *_: object) -> None:
        with self._queue_parts:
            self._leader_parts.close()

    def check(self, warehouse: Warehouse) -> None:
        """Raise `InputError` for a candidate or judge that cannot be run as configured.

        An entry that an edit adds or changes is started once, to learn whether it loads.
        """
        config, before = warehouse.config, self._newest().config
        for agent in config.agents:
            known = [old.candidate for old in experiments_of(agent, before, None)]
            for experiment in experiments_of(agent, config, None):
                mirror = mirror_for(experiment, config, self._served)
                if experiment.candidate.entry and experiment.candidate not in known:
                    with naming(experiment):
                        asyncio.run(_try_out(mirror))
            judges_of(warehouse, self._committer, agent, self._served)

    def prepare(self, warehouse: Warehouse) -> None:
        """Start what this configuration needs, and what no earlier one did."""
        config, store = warehouse.config, warehouse.store
        has_experiments = any(experiments_of(agent, config, None) for agent in config.agents)
        if self._kafka and has_experiments and not self._poller:
            self._join_queue(self._kafka)
        if active_digests(config) and not self._leader:
            acquire = partial(hold_lock, store, DISPATCH_LOCK)
            self._leader = self._leader_parts.enter_context(
                LeaderTask(store, "shadowing", acquire, self._follow)
            )
        is_edit = warehouse is not self._newest()
        if not self._is_alone and (not self._leader or (is_edit and self._leader.current)):
            announce(config, self._committer, "took_over")

    def lag(self) -> Mapping[int, int]:
        """Return the number of uncommitted tasks in each of this worker's partitions."""
        return self._poller.lag if self._poller else {}

    def _join_queue(self, kafka: KafkaSettings) -> None:
        from shadowloop.server.shadowing.queue import producer
        from shadowloop.server.shadowing.queue.consumer import TaskConsumer, TaskPoller

        self._send = self._queue_parts.enter_context(producer.TaskProducer(kafka)).send
        self._poller = poller = self._queue_parts.enter_context(TaskPoller(kafka))

        async def consume(generation: Generation) -> None:
            await TaskConsumer(generation, self._committer, poller, self._served).run()

        work = partial(run_generations, self._newest, consume)
        self._queue_parts.enter_context(in_background("shadow work", work))

    @contextmanager
    def _follow(self, leadership: Leadership) -> Iterator[Leadership]:
        if not self._is_alone:
            announce(self._newest().config, self._committer, "took_over")
        backlogs: _Backlogs = {}

        async def schedule(generation: Generation) -> None:
            if active_digests(generation.warehouse.config):
                await Scheduler(
                    generation, self._committer, leadership, self._send, self._served, backlogs
                ).run()
            else:
                backlogs.clear()

        with in_background("shadows", partial(run_generations, self._newest, schedule)):
            yield leadership


async def _try_out(mirror: Mirror[Any]) -> None:
    try:
        await mirror.prepare()
    finally:
        await mirror.close()


def judges_of(
    warehouse: Warehouse, committer: Committer, agent: str, served: ServedModels
) -> list[JudgeWorker[Any]]:
    """Return the workers for an agent's judge of replies and its judged assertions."""
    table = warehouse.config.agent(agent)
    judges: list[JudgeWorker[Any]] = []
    if table.reply_judges:
        judges.append(ReplyJudge(warehouse, committer, agent, served))
    if rules := table.assertions.judged:
        judges.append(RunJudge(warehouse, committer, agent, rules))
    return judges


class Scheduler:
    """Keeps a worker running for each candidate, control and judge, in the leader's process.

    Args:
        send: Sends the candidates' work to Kafka. Without it, this process does the work.
        backlogs: Shared with the schedulers of earlier configurations.
    """

    def __init__(
        self,
        generation: Generation,
        committer: Committer,
        leadership: Leadership,
        send: Send | None,
        served: ServedModels,
        backlogs: _Backlogs,
    ) -> None:
        self._served = served
        self._send = send
        self._generation = generation
        self._backlogs = backlogs
        self._warehouse = warehouse = generation.warehouse
        self._committer = committer
        self._leadership = leadership
        self._poll_s = max(_POLL_S, warehouse.store.poll_s)
        self._started_ns = time.time_ns()
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._with_judges: set[str] = set()
        self._references: dict[str, str | None] = {}
        self._warned: set[tuple[str, str | None]] = set()
        self._logged_counts: set[tuple[str, str, str, int]] = set()
        self._polled: tuple[float, AssemblyProgress] | None = None
        self._poll_lock = asyncio.Lock()
        self._discovery_lock = asyncio.Lock()
        self._discovery_allowance = TimeAllowance(_DISCOVERY_SHARE_OF_TIME)

    async def run(self) -> None:
        """Follow the store until cancelled."""
        config = self._warehouse.config
        for agent, name, definition in list(self._backlogs):
            current = [each.identity for each in experiments_of(agent, config, name)]
            if (agent, name, definition) not in current:
                del self._backlogs[agent, name, definition]
        # Discovery runs at once for a new agent or reference, and now and then for the warnings.
        discoveries = [
            asyncio.create_task(self._on_change(lambda now: now.epoch, self._discover_exclusively)),
            asyncio.create_task(
                self._on_change(lambda now: now.recordings, self._discover_and_report)
            ),
        ]
        try:
            await asyncio.wait(discoveries)
        finally:
            tasks = [*discoveries, *self._tasks.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _discover_exclusively(self) -> None:
        """Discover under a lock, or a slow pass could undo a change of reference."""
        async with self._discovery_lock:
            await self._discover()

    async def _discover(self) -> None:
        """Start the missing workers of each agent, and warn of what cannot be mirrored."""
        warehouse, config = self._warehouse, self._warehouse.config
        known = await asyncio.to_thread(
            with_views, warehouse, lambda connection: rows(connection, "known_versions")
        )
        # A control takes its name from the reference, so it waits until that has a run.
        references = {row["agent"]: row["version"] for row in known if row["is_reference"]}
        for agent in {*config.agents, *(row["agent"] for row in known)} - {DEFAULTS}:
            controls = controls_of(agent, config, references[agent]) if agent in references else []
            if agent in references:
                await self._follow_reference(agent, references[agent])
            for experiment in (*candidates_of(agent, config), *controls):
                if (key := (agent, experiment.digest(config))) not in self._tasks:
                    self._tasks[key] = asyncio.create_task(self._follow(experiment))
            if agent not in self._with_judges:
                self._with_judges.add(agent)
                for judge in judges_of(warehouse, self._committer, agent, self._served):
                    task = asyncio.create_task(self._follow_judge(agent, judge))
                    self._tasks[agent, judge.digest] = task
        if known:
            self._warn(known)

    async def _follow_reference(self, agent: str, reference: str | None) -> None:
        """After a deploy, stop the controls of the old version so that the new one's can start."""
        config = self._warehouse.config
        old = self._references.get(agent, reference)
        self._references[agent] = reference
        if old != reference:
            names = reference or "unversioned", old or "unversioned"
            log.info("the reference of %s is now %s, in place of %s", agent, *names)
            for control in controls_of(agent, config, old):
                if task := self._tasks.pop((agent, control.digest(config)), None):
                    task.cancel()
                    await asyncio.wait([task])

    async def _discover_and_report(self) -> None:
        """Discover, and log the runs that are not mirrored.

        That reads every run, so the pause afterwards grows with the store.
        """
        began_s = time.monotonic()
        await self._discover_exclusively()
        await asyncio.to_thread(self._log_passed_over, list(self._references))
        await asyncio.sleep(
            max(_DISCOVERY_S, self._discovery_allowance.spend(began_s, time.monotonic()))
        )

    def _log_passed_over(self, agents: list[str]) -> None:
        """Log each count when it first appears, and again when it has gained a digit."""
        for agent in agents:
            for experiment in candidates_of(agent, self._warehouse.config):
                for reason, runs in unmirrorable_runs(self._warehouse, experiment).items():
                    key = agent, experiment.name, reason, len(str(runs))
                    # `_warn` tells of other versions, by name.
                    if reason != "other_version" and key not in self._logged_counts:
                        self._logged_counts.add(key)
                        level = logging.INFO if reason == "earlier" else logging.WARNING
                        log.log(level, "%s", describe(experiment, reason, runs))

    def _warn(self, known: list[Row]) -> None:
        """Warn once of each configuration mistake, and of each live version not mirrored."""
        config = self._warehouse.config
        warnings: list[tuple[str, str | None, str]] = [
            (agent, None, warning) for agent, warning in configuration_notes(config, known)
        ]
        for row in known:
            is_live = (row["last_ended_us"] or 0) * 1000 > self._started_ns
            table = config.agent(row["agent"])
            if is_live and table.candidates and not (row["is_reference"] or row["is_retired"]):
                version = row["version"] or "unversioned"
                until = "" if table.reference else " until it takes over the traffic"
                warning = (
                    f"{counted(row['runs'], 'run')} of {row['agent']} {version} not mirrored: "
                    f'that is not the reference{until}; set reference = "{version}" if it should be'
                )
                warnings.append((row["agent"], version, warning))
        for agent, version_name, warning in warnings:
            if (agent, version_name) not in self._warned:
                self._warned.add((agent, version_name))
                log.warning("%s", warning)

    async def _follow(self, experiment: Experiment) -> None:
        """Mirror an experiment's new runs until cancelled."""
        worker = ShadowWorker(self._warehouse, self._committer, experiment, self._served)
        digest = experiment.digest(self._warehouse.config)
        dispatcher = self._send and Dispatcher(worker, self._send)
        has_chosen = False

        def with_backlog(since_us: int) -> int:
            """Return where the search starts, so that runs chosen before an edit stay chosen.

            A control's digest changes whenever a candidate is added beside it.
            """
            known = self._backlogs.get(experiment.identity, {})
            earlier = {at_us: then for at_us, then in known.items() if at_us < since_us}
            self._backlogs[experiment.identity] = worker.periods = {**earlier, since_us: experiment}
            return min(worker.periods)

        async def start_pending(after_revision: int, ended_after_us: int) -> list[Row]:
            nonlocal has_chosen
            ended_after_us = with_backlog(ended_after_us)
            if dispatcher:
                pending = await dispatcher.dispatch(after_revision, ended_after_us)
            else:
                pending = await worker.find(after_revision, ended_after_us)
                await worker.start(pending)
            has_chosen = has_chosen or bool(pending)
            if experiment.candidate.only and not has_chosen:
                self._warn_of_labels(worker)
            return pending

        async def retry(after_revision: int, ended_after_us: int) -> list[Row]:
            pending = await worker.find(after_revision, with_backlog(ended_after_us))
            worker.reset_stall()
            await worker.start(pending, stops_if_stalled=True)
            return pending

        async with self._generation.turn_of(*experiment.identity):
            if dispatcher:  # It sends a run again until the store shows it done.
                await self._poll_for_work(
                    worker, digest, dispatcher.change_key, start_pending, None
                )
            else:
                await self._poll_for_work(
                    worker, digest, lambda now: now.recordings, start_pending, retry
                )

    async def _follow_judge(self, agent: str, worker: JudgeWorker[Any]) -> None:
        """Judge new runs or replies until cancelled."""

        async def start_pending(after_revision: int, ended_after_us: int) -> list[Row]:
            pending = worker.choose(await worker.find(after_revision, ended_after_us))
            await worker.judge(pending)
            return pending

        async with self._generation.turn_of(agent, worker.subject):
            await self._poll_for_work(
                worker, worker.digest, worker.change_key, start_pending, start_pending
            )

    async def _poll_for_work(
        self,
        worker: ShadowWorker | JudgeWorker[Any],
        digest: str,
        change_key: Callable[[AssemblyProgress], object],
        start_pending: _StartPending,
        retry: _StartPending | None,
    ) -> None:
        """Start the work for runs that end after a candidate or judge was added, as they come.

        Now and then, `retry` goes back to the oldest work that may still be pending.
        """
        warehouse = self._warehouse
        since_us: int | None = None
        revision, epoch = 0, None
        settled_revision, retry_at_s = math.inf, time.monotonic() + RETRY_S

        def is_retry_due() -> bool:
            return bool(retry) and settled_revision < math.inf and time.monotonic() >= retry_at_s

        async def start_new_work() -> None:
            nonlocal since_us, revision, epoch, settled_revision, retry_at_s
            since_us = since_us or await asyncio.to_thread(active_since_us, warehouse, digest)
            progress = await asyncio.to_thread(warehouse.progress)
            if progress.epoch != epoch:
                revision, epoch, settled_revision = 0, progress.epoch, math.inf
            # The clock may have been set back since.
            self._started_ns = min(self._started_ns, time.time_ns())
            if since_us and since_us > time.time_ns() // 1000:
                since_us = self._started_ns // 1000
            ended_after_us = since_us or self._started_ns // 1000
            pending = await start_pending(revision, ended_after_us)
            revision = max([progress.revision, *(row["revision"] for row in pending)])
            if retry and is_retry_due():
                pending = await retry(int(settled_revision), ended_after_us)
                settled_revision, retry_at_s = math.inf, time.monotonic() + RETRY_S
            settled_revision = min([settled_revision, *(row["revision"] - 1 for row in pending)])

        try:
            await self._on_change(
                lambda now: (change_key(now), is_retry_due() and retry_at_s), start_new_work
            )
        finally:
            try:
                await self._generation.hand_over(worker)
            finally:
                is_leader = await asyncio.to_thread(is_held, self._leadership)
                await worker.finish(FINISH_S if is_leader else 0)

    def _warn_of_labels(self, worker: ShadowWorker) -> None:
        """Warn once if the candidate's `only` has matched none of many runs."""
        experiment = worker.experiment
        for reason, runs in worker.counts.left_out.items():
            if (
                runs >= _MIN_RUNS_FOR_LABEL_WARNING
                and (experiment.name, reason) not in self._warned
            ):
                self._warned.add((experiment.name, reason))
                log.warning(
                    "nothing mirrored to %s yet: of %d runs, %s", experiment.name, runs, reason
                )

    async def _progress(self) -> AssemblyProgress:
        """Return how far assembly has come. All workers share one reading for each poll."""
        async with self._poll_lock:
            if self._polled is None or time.monotonic() - self._polled[0] > self._poll_s:
                self._polled = time.monotonic(), await asyncio.to_thread(self._warehouse.progress)
            return self._polled[1]

    async def _on_change(
        self,
        change_key: Callable[[AssemblyProgress], object],
        work: Callable[[], Awaitable[None]],
    ) -> None:
        """Do the work at the start, and again whenever `change_key` has changed."""
        handled, wait_s = None, AFTER_ERROR_S
        while True:
            try:
                if (newest := change_key(await self._progress())) != handled:
                    await work()
                    handled = newest
                    wait_s = AFTER_ERROR_S
            except (OSError, StoreError) as error:
                log.error("shadowing is held up: %s", error)
                await asyncio.sleep(AFTER_ERROR_S)
            except ShadowloopError as error:
                log.error("shadowing is held up: %s", error)
                await asyncio.sleep(wait_s)
                wait_s = min(2 * wait_s, _MAX_WAIT_S)
            except Exception:
                log.exception("shadowing failed, and will be tried again")
                await asyncio.sleep(AFTER_ERROR_S)
            await asyncio.sleep(self._poll_s)
