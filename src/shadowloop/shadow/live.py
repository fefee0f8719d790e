"""Shadowing in `serve`: mirror and judge the runs that end after a candidate or judge came."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from shadowloop.analytics.notes import configuration_notes
from shadowloop.analytics.queries import Row, rows, with_views
from shadowloop.assembly.derived import Derived, Progress
from shadowloop.records.config import DEFAULTS
from shadowloop.records.errors import ShadowloopError
from shadowloop.records.outcomes import Started
from shadowloop.records.words import counted
from shadowloop.shadow.judge_worker import JudgeWorker
from shadowloop.shadow.pairings import Pairing, candidates_of, controls_of
from shadowloop.shadow.pending import served_since_us
from shadowloop.shadow.reply_judge import ReplyJudge
from shadowloop.shadow.run_judge import RunJudge
from shadowloop.shadow.worker import Worker, mirror_for
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_POLL_S = 0.1
_SURVEY_S = 5.0
_AFTER_ERROR_S = 5.0
_LONGEST_WAIT_S = 300.0
_FINISH_S = 5.0


class LiveShadows:
    """Has its own thread and event loop, so that a slow candidate never holds up the receiver."""

    def __init__(self, derived: Derived, committer: Committer) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._derived = derived
        self._committer = committer
        self._started_ns = time.time_ns()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run()), name="shadows", daemon=True
        )
        self._followed: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._said: set[tuple[str, str | None]] = set()
        self._polled: tuple[float, Progress] | None = None
        config = derived.config
        wanted = [
            pairing
            for agent in config.agents
            for pairing in (*candidates_of(agent, config), *controls_of(agent, config, None))
        ]
        for pairing in wanted:
            mirror_for(pairing, config)
        self._digests = [pairing.digest(config) for pairing in wanted]
        self._digests += [judge.digest for agent in config.agents for judge in self._judges(agent)]
        self._with_judges: set[str] = set()

    def __enter__(self) -> "LiveShadows":
        # Durable before any span is accepted, so that no run ends before the recorded start.
        started = Started(started_ns=self._started_ns, candidates=tuple(self._digests))
        self._committer.submit([started.as_fact()]).result()
        if self._digests:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        if self._digests:
            self._thread.join()

    async def _run(self) -> None:
        # At once for a new agent or reference, and now and then for the warnings.
        surveys = [
            asyncio.create_task(self._whenever(lambda now: now.epoch, self._survey)),
            asyncio.create_task(
                self._whenever(lambda now: now.recordings, self._survey, _SURVEY_S)
            ),
        ]
        while not self._stopping.is_set():  # noqa: ASYNC110 (the event belongs to another thread)
            await asyncio.sleep(_POLL_S)
        tasks = [*surveys, *self._followed.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def _survey(self) -> None:
        """Start the workers of each agent's candidates and judges; say what cannot be mirrored."""
        derived, config = self._derived, self._derived.config
        known = await asyncio.to_thread(
            with_views, derived, lambda connection: rows(connection, "known_versions")
        )
        # A control takes its name from the reference, so it waits until that has a run.
        references = {row["agent"]: row["version"] for row in known if row["is_reference"]}
        for agent in {*config.agents, *(row["agent"] for row in known)} - {DEFAULTS}:
            controls = controls_of(agent, config, references[agent]) if agent in references else []
            for pairing in (*candidates_of(agent, config), *controls):
                if (key := (agent, pairing.digest(config))) not in self._followed:
                    self._followed[key] = asyncio.create_task(self._follow(pairing))
            if agent not in self._with_judges:
                self._with_judges.add(agent)
                for judge in self._judges(agent):
                    following = asyncio.create_task(self._follow_judge(judge))
                    self._followed[agent, judge.digest] = following
        if known:
            self._warn(known)

    def _judges(self, agent: str) -> Iterator[JudgeWorker[Any, Any]]:
        table = self._derived.config.agent(agent)
        if table.judge and (table.candidates or table.control):
            yield ReplyJudge(self._derived, self._committer, agent, table.judge)
        if rules := table.assertions.judged:
            yield RunJudge(self._derived, self._committer, agent, rules)

    def _warn(self, known: list[Row]) -> None:
        config = self._derived.config
        notes: list[tuple[str, str | None, str]] = [
            (agent, None, note) for agent, note in configuration_notes(config, known)
        ]
        for row in known:
            is_live = (row["last_ended_us"] or 0) * 1000 > self._started_ns
            if is_live and not row["is_reference"] and config.agent(row["agent"]).candidates:
                version = row["version"] or "unversioned"
                note = (
                    f"{counted(row['runs'], 'run')} of {row['agent']} {version} not mirrored: "
                    f'that is not the reference; set reference = "{version}" if it should be'
                )
                notes.append((row["agent"], version, note))
        for agent, version_name, note in notes:
            if (agent, version_name) not in self._said:
                self._said.add((agent, version_name))
                log.warning("%s", note)

    async def _follow(self, pairing: Pairing) -> None:
        worker = Worker(self._derived, self._committer, pairing)

        async def mirror(pending: list[Row]) -> None:
            await worker.start(worker.choose(pending))
            if pending and not worker.tally.results and pairing.candidate.only:
                self._warn_of_labels(worker)

        digest = pairing.digest(self._derived.config)
        await self._feed(worker, digest, lambda now: now.recordings, mirror)

    async def _follow_judge(self, worker: JudgeWorker[Any, Any]) -> None:
        await self._feed(
            worker, worker.digest, worker.watched, lambda found: worker.judge(worker.choose(found))
        )

    async def _feed(
        self,
        worker: Worker | JudgeWorker[Any, Any],
        digest: str,
        state: Callable[[Progress], object],
        take: Callable[[list[Row]], Awaitable[None]],
    ) -> None:
        """Hand `take` the pending work of runs that end after a candidate or judge was added."""
        derived = self._derived
        since_us: int | None = None
        revision, epoch = 0, None

        async def take_what_is_new() -> None:
            nonlocal since_us, revision, epoch
            since_us = since_us or await asyncio.to_thread(served_since_us, derived, digest)
            if (now := derived.progress().epoch) != epoch:
                revision, epoch = 0, now
            pending = await worker.find(revision, since_us or self._started_ns // 1000)
            await take(pending)
            revision = max((row["revision"] for row in pending), default=revision)

        try:
            await self._whenever(state, take_what_is_new)
        finally:
            await worker.finish(_FINISH_S)

    def _warn_of_labels(self, worker: Worker) -> None:
        pairing = worker.pairing
        for reason, runs in worker.tally.left_out.items():
            if runs >= 20 and (pairing.name, reason) not in self._said:
                self._said.add((pairing.name, reason))
                log.warning(
                    "nothing mirrored to %s yet: of %d runs, %s", pairing.name, runs, reason
                )

    def _progress(self) -> Progress:
        """Every worker asks at each poll, and one look at the disk serves them all."""
        if self._polled is None or time.monotonic() - self._polled[0] > _POLL_S:
            self._polled = time.monotonic(), self._derived.progress()
        return self._polled[1]

    async def _whenever(
        self,
        state: Callable[[Progress], object],
        work: Callable[[], Awaitable[None]],
        pause_s: float = _POLL_S,
    ) -> None:
        """Do the work at the start, and again whenever `state` has changed."""
        seen, wait_s = None, _AFTER_ERROR_S
        while True:
            try:
                if (newest := state(self._progress())) != seen:
                    await work()
                    seen = newest
                    wait_s = _AFTER_ERROR_S
            except (ShadowloopError, OSError) as error:
                log.error("shadowing is held up: %s", error)
                await asyncio.sleep(wait_s)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            except Exception:
                log.exception("shadowing failed, and will be tried again")
                await asyncio.sleep(_AFTER_ERROR_S)
            await asyncio.sleep(pause_s)
