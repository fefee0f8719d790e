"""Follow the store, to mirror and judge the runs that end after a candidate or judge came."""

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
    active_since_us,
    announce,
    candidates_of,
    controls_of,
    experiments_of,
    served_digests,
)
from shadowloop.server.shadowing.jobs import in_background
from shadowloop.server.shadowing.judges.assertions import RunJudge
from shadowloop.server.shadowing.judges.replies import ReplyJudge
from shadowloop.server.shadowing.judges.worker import JudgeWorker
from shadowloop.server.shadowing.pending import describe, unmirrorable_runs
from shadowloop.server.shadowing.queue.dispatcher import Dispatcher, Send
from shadowloop.server.shadowing.worker import FINISH_S, ShadowWorker, mirror_for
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

RETRY_S = 30.0  # between two tries of the work that an outage deferred
_POLL_S = 0.1
_SURVEY_S = 5.0
_SURVEY_SHARE_OF_TIME = 0.1
_LONGEST_WAIT_S = 30.0

_Take = Callable[[int, int], Awaitable[list[Row]]]  # given a revision and a time, as `find` is


class LiveShadows:
    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        kafka: KafkaSettings | None,
        *,
        is_alone: bool,
    ) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._warehouse = warehouse
        self._committer = committer
        self._is_alone = is_alone
        self._kafka = kafka
        self._inbox: TaskPoller | None = None
        self._send: Send | None = None
        self._served = ServedModels()
        self._parts = ExitStack()
        config = warehouse.config
        for agent in config.agents:
            for pairing in experiments_of(agent, config, None):
                mirror_for(pairing, config, self._served)
            judges_of(warehouse, committer, agent, self._served)

    def __enter__(self) -> Self:
        warehouse, config = self._warehouse, self._warehouse.config
        if self._kafka and any(experiments_of(agent, config, None) for agent in config.agents):
            self._share(self._kafka)
        if served_digests(warehouse.config):
            take = partial(hold_lock, warehouse.store, DISPATCH_LOCK)
            self._parts.enter_context(LeaderTask(warehouse.store, "shadowing", take, self._follow))
        elif not self._is_alone:
            announce(warehouse.config, self._committer, "took_over")
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def lag(self) -> Mapping[int, int]:
        """For each of this worker's partitions of the shadow topic, the messages not committed."""
        return self._inbox.lag if self._inbox else {}

    def _share(self, kafka: KafkaSettings) -> None:
        from shadowloop.server.shadowing.queue import producer
        from shadowloop.server.shadowing.queue.consumer import TaskConsumer, TaskPoller

        self._send = self._parts.enter_context(producer.TaskProducer(kafka)).send
        self._inbox = self._parts.enter_context(TaskPoller(kafka))
        work = TaskConsumer(self._warehouse, self._committer, self._inbox, self._served).run
        self._parts.enter_context(in_background("shadow work", work))

    @contextmanager
    def _follow(self, held: Leadership) -> Iterator[None]:
        if not self._is_alone:
            announce(self._warehouse.config, self._committer, "took_over")
        following = Scheduler(self._warehouse, self._committer, held, self._send, self._served)
        with in_background("shadows", following.run):
            yield


def judges_of(
    warehouse: Warehouse, committer: Committer, agent: str, served: ServedModels
) -> list[JudgeWorker[Any]]:
    table = warehouse.config.agent(agent)
    judges: list[JudgeWorker[Any]] = []
    if table.reply_judges:
        judges.append(ReplyJudge(warehouse, committer, agent, served))
    if rules := table.assertions.judged:
        judges.append(RunJudge(warehouse, committer, agent, rules))
    return judges


class Scheduler:
    """For the one process that has `held`. With `send`, the candidates' work goes to Kafka."""

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        held: Leadership,
        send: Send | None,
        served: ServedModels,
    ) -> None:
        self._served = served
        self._send = send
        self._warehouse = warehouse
        self._committer = committer
        self._held = held
        self._poll_s = max(_POLL_S, warehouse.store.poll_s)
        self._started_ns = time.time_ns()
        self._followed: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._with_judges: set[str] = set()
        self._references: dict[str, str | None] = {}
        self._said: set[tuple[str, str | None]] = set()
        self._logged_counts: set[tuple[str, str, str, int]] = set()
        self._polled: tuple[float, AssemblyProgress] | None = None
        self._polling = asyncio.Lock()
        self._surveying = asyncio.Lock()
        self._survey_allowance = TimeAllowance(_SURVEY_SHARE_OF_TIME)

    async def run(self) -> None:
        # At once for a new agent or reference, and now and then for the warnings.
        surveys = [
            asyncio.create_task(self._whenever(lambda now: now.epoch, self._survey_in_turn)),
            asyncio.create_task(
                self._whenever(lambda now: now.recordings, self._survey_at_leisure)
            ),
        ]
        try:
            await asyncio.wait(surveys)
        finally:
            tasks = [*surveys, *self._followed.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _survey_in_turn(self) -> None:
        """One at a time, or a slow survey could bring back the reference from before a deploy."""
        async with self._surveying:
            await self._survey()

    async def _survey(self) -> None:
        """Start the workers of each agent's candidates and judges; say what cannot be mirrored."""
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
            for pairing in (*candidates_of(agent, config), *controls):
                if (key := (agent, pairing.digest(config))) not in self._followed:
                    self._followed[key] = asyncio.create_task(self._follow(pairing))
            if agent not in self._with_judges:
                self._with_judges.add(agent)
                for judge in judges_of(warehouse, self._committer, agent, self._served):
                    following = asyncio.create_task(self._follow_judge(judge))
                    self._followed[agent, judge.digest] = following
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
                if task := self._followed.pop((agent, control.digest(config)), None):
                    task.cancel()
                    await asyncio.wait([task])

    async def _survey_at_leisure(self) -> None:
        """It reads every run, so it comes more seldom as the store grows."""
        began_s = time.monotonic()
        await self._survey_in_turn()
        await asyncio.to_thread(self._log_passed_over, list(self._references))
        await asyncio.sleep(max(_SURVEY_S, self._survey_allowance.spend(began_s, time.monotonic())))

    def _log_passed_over(self, agents: list[str]) -> None:
        """Log each count when it first appears, and again when it has gained a digit."""
        for agent in agents:
            for pairing in candidates_of(agent, self._warehouse.config):
                for reason, runs in unmirrorable_runs(self._warehouse, pairing).items():
                    key = agent, pairing.name, reason, len(str(runs))
                    # `_warn` tells of other versions, by name.
                    if reason != "other_version" and key not in self._logged_counts:
                        self._logged_counts.add(key)
                        level = logging.INFO if reason == "earlier" else logging.WARNING
                        log.log(level, "%s", describe(pairing, reason, runs))

    def _warn(self, known: list[Row]) -> None:
        config = self._warehouse.config
        notes: list[tuple[str, str | None, str]] = [
            (agent, None, note) for agent, note in configuration_notes(config, known)
        ]
        for row in known:
            is_live = (row["last_ended_us"] or 0) * 1000 > self._started_ns
            table = config.agent(row["agent"])
            if is_live and table.candidates and not (row["is_reference"] or row["is_retired"]):
                version = row["version"] or "unversioned"
                until = "" if table.reference else " until it takes over the traffic"
                note = (
                    f"{counted(row['runs'], 'run')} of {row['agent']} {version} not mirrored: "
                    f'that is not the reference{until}; set reference = "{version}" if it should be'
                )
                notes.append((row["agent"], version, note))
        for agent, version_name, note in notes:
            if (agent, version_name) not in self._said:
                self._said.add((agent, version_name))
                log.warning("%s", note)

    async def _follow(self, pairing: Experiment) -> None:
        worker = ShadowWorker(self._warehouse, self._committer, pairing, self._served)
        dispatcher = self._send and Dispatcher(worker, self._send)
        has_chosen = False

        async def take(after_revision: int, ended_after_us: int) -> list[Row]:
            nonlocal has_chosen
            if dispatcher:
                pending = await dispatcher.take(after_revision, ended_after_us)
            else:
                pending = await worker.find(after_revision, ended_after_us)
                await worker.start(pending)
            has_chosen = has_chosen or bool(pending)
            if pairing.candidate.only and not has_chosen:
                self._warn_of_labels(worker)
            return pending

        async def retry(after_revision: int, ended_after_us: int) -> list[Row]:
            pending = await worker.find(after_revision, ended_after_us)
            worker.forget_stall()
            await worker.start(pending, stops_if_stalled=True)
            return pending

        digest = pairing.digest(self._warehouse.config)
        if dispatcher:  # It sends a run again until the store shows it done.
            await self._feed(worker, digest, dispatcher.watched, take, None)
        else:
            await self._feed(worker, digest, lambda now: now.recordings, take, retry)

    async def _follow_judge(self, worker: JudgeWorker[Any]) -> None:
        async def take(after_revision: int, ended_after_us: int) -> list[Row]:
            pending = worker.choose(await worker.find(after_revision, ended_after_us))
            await worker.judge(pending)
            return pending

        await self._feed(worker, worker.digest, worker.watched, take, take)

    async def _feed(
        self,
        worker: ShadowWorker | JudgeWorker[Any],
        digest: str,
        state: Callable[[AssemblyProgress], object],
        take: _Take,
        retry: _Take | None,
    ) -> None:
        """Have `take` find the new work, of runs that end after a candidate or judge was added.

        Now and then, `retry` goes back to the oldest work that may still be pending.
        """
        warehouse = self._warehouse
        since_us: int | None = None
        revision, epoch = 0, None
        settled_revision, retry_at_s = math.inf, time.monotonic() + RETRY_S

        def is_retry_due() -> bool:
            return bool(retry) and settled_revision < math.inf and time.monotonic() >= retry_at_s

        async def take_what_is_new() -> None:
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
            pending = await take(revision, ended_after_us)
            revision = max([progress.revision, *(row["revision"] for row in pending)])
            if retry and is_retry_due():
                pending = await retry(int(settled_revision), ended_after_us)
                settled_revision, retry_at_s = math.inf, time.monotonic() + RETRY_S
            settled_revision = min([settled_revision, *(row["revision"] - 1 for row in pending)])

        try:
            await self._whenever(
                lambda now: (state(now), is_retry_due() and retry_at_s), take_what_is_new
            )
        finally:
            is_ours = await asyncio.to_thread(is_held, self._held)
            await worker.finish(FINISH_S if is_ours else 0)

    def _warn_of_labels(self, worker: ShadowWorker) -> None:
        pairing = worker.pairing
        for reason, runs in worker.tally.left_out.items():
            if runs >= 20 and (pairing.name, reason) not in self._said:
                self._said.add((pairing.name, reason))
                log.warning(
                    "nothing mirrored to %s yet: of %d runs, %s", pairing.name, runs, reason
                )

    async def _progress(self) -> AssemblyProgress:
        """Every worker asks at each poll, and one look at the store serves them all."""
        async with self._polling:
            if self._polled is None or time.monotonic() - self._polled[0] > self._poll_s:
                self._polled = time.monotonic(), await asyncio.to_thread(self._warehouse.progress)
            return self._polled[1]

    async def _whenever(
        self,
        state: Callable[[AssemblyProgress], object],
        work: Callable[[], Awaitable[None]],
    ) -> None:
        """Do the work at the start, and again whenever `state` has changed."""
        seen, wait_s = None, AFTER_ERROR_S
        while True:
            try:
                if (newest := state(await self._progress())) != seen:
                    await work()
                    seen = newest
                    wait_s = AFTER_ERROR_S
            except (OSError, StoreError) as error:
                log.error("shadowing is held up: %s", error)
                await asyncio.sleep(AFTER_ERROR_S)
            except ShadowloopError as error:
                log.error("shadowing is held up: %s", error)
                await asyncio.sleep(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            except Exception:
                log.exception("shadowing failed, and will be tried again")
                await asyncio.sleep(AFTER_ERROR_S)
            await asyncio.sleep(self._poll_s)
