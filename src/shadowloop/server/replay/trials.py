"""Playing a replay's trials. Each turn is stored as it ends, so that none is paid for twice."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson

from shadowloop.records.errors import InputError
from shadowloop.records.prices import cost_clause
from shadowloop.sdk.candidate.protocol import TurnResult
from shadowloop.server.analytics.queries import Row
from shadowloop.server.candidates.budget import ReplayBudget
from shadowloop.server.candidates.runners import play_within
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import (
    Interruption,
    ReplayedTurn,
    ReplayRecord,
    TrialEnding,
    TrialPlan,
    UserTurn,
    replay_fact,
)
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.pipeline.assembler import catch_up, locate_traces, look_up
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.scenarios import CandidateRunner, Scenario, UserUnavailable, next_job
from shadowloop.server.shadowing.modes import masked_play
from shadowloop.server.storage.fact_writer import Committer


@dataclass(frozen=True)
class ReplayProgress:
    """A trial that is to go on does so after `turns`, as this `attempt`."""

    criteria: str
    finished: bool
    charged_usd: float
    is_estimate: bool
    usd_per_turn: float
    turns: tuple[ReplayedTurn, ...] = ()
    attempt: int = 0


def read_progress(
    warehouse: Warehouse, trial_ids: Collection[str], *, retry_failed: bool
) -> dict[str, ReplayProgress]:
    catch_up(warehouse)
    stored = {
        row["run_id"]: ReplayProgress(
            row["criteria"],
            row["finished"] and not (retry_failed and _lacks_an_answer(row)),
            row["charged_usd"],
            row["is_estimate"],
            row["charged_usd"] / max(row["turns"], 1),
        )
        for row in look_up(warehouse, "replay_trials", "run_id", trial_ids)
    }
    traces: dict[str, Trace] = {}
    load_traces(
        warehouse,
        locate_traces(warehouse, [key for key in stored if not stored[key].finished]),
        traces,
    )
    for trial_id, trace in traces.items():
        if log := trace.replay_log:
            kept = tuple(
                itertools.takewhile(
                    lambda turn: not (retry_failed and is_unanswered(turn)), log.turns
                )
            )
            attempt = log.attempt + (len(kept) < len(log.turns))
            stored[trial_id] = replace(
                stored[trial_id],
                turns=kept,
                attempt=attempt,
                finished=log.is_finished and attempt == log.attempt,
            )
    return stored


def is_unanswered(turn: ReplayedTurn) -> bool:
    """As in an outage. A turn that a limit stopped, or that a fault brought down, is a result."""
    play = turn.play
    return bool(turn.error) and not play.findings and not any(call.fault for call in play.calls)


def _lacks_an_answer(row: Row) -> bool:
    return any(failure["criterion"] == "answer" for failure in orjson.loads(row["failures"]))


log = logging.getLogger(__name__)

_MAX_UNANSWERED = 10


@dataclass(frozen=True)
class PendingTrial:
    """A trial that is not finished. `stored` is None before it began."""

    trial_id: str
    plan: TrialPlan
    scenario: Scenario
    stored: ReplayProgress | None = None


@dataclass
class TrialCounts:
    """`stopped` says why trials are left."""

    planned: int
    finished: int
    spent_usd: float
    is_estimate: bool = False
    stopped: str | None = None

    def __str__(self) -> str:
        cost = cost_clause(self.spent_usd, is_estimate=self.is_estimate)
        return f"{self.finished:,} of {self.planned:,} trials done{cost}"


class TrialRunner:
    def __init__(
        self, config: Config, committer: Committer, tally: TrialCounts, budget: ReplayBudget
    ) -> None:
        self._config = config
        self._committer = committer
        self._tally = tally
        self._budget = budget
        self._mask = masker_for(config.privacy).text
        self._unanswered: Counter[str] = Counter()
        self._has_answered: set[str] = set()

    async def play(
        self,
        due: Sequence[PendingTrial],
        candidate: Candidate,
        player: CandidateRunner,
        concurrency: int,
    ) -> None:
        waiting = iter(due)

        async def work() -> None:
            for trial in waiting:
                if not self._may_go_on(trial.plan):
                    return
                await self._play_trial(trial, candidate, player)

        await all_or_none([work() for _ in range(min(concurrency, len(due)))])

    def _may_go_on(self, plan: TrialPlan) -> bool:
        return not self._budget.has_refused and self._unanswered[plan.candidate] < _MAX_UNANSWERED

    async def _play_trial(
        self, trial: PendingTrial, candidate: Candidate, player: CandidateRunner
    ) -> None:
        plan, turns = trial.plan, list(trial.stored.turns if trial.stored else ())
        attempt = {"attempt": trial.stored.attempt if trial.stored else 0}
        unstored: list[ReplayRecord] = [] if trial.stored else [plan]
        while True:
            try:
                cue = await trial.scenario.script(plan, turns)
            except UserUnavailable as error:
                self._count(error)
                self._tally.stopped = f"the model that plays the user failed: {error}"
                return await self._give_up(trial, unstored, error)
            self._count(cue)
            if isinstance(cue, TrialEnding):
                await self._store(
                    trial, [*unstored, cue.model_copy(update={"turns": len(turns), **attempt})]
                )
                self._tally.finished += 1
                return None
            if not cue.charged_usd and not self._may_go_on(plan):
                return None
            played = await self._play_turn(trial, turns, cue, candidate, player)
            self._count(played)
            if played.result == "over_budget":
                return await self._give_up(trial, unstored, cue, played)
            turn = self._as_turn(len(turns), cue, played)
            await self._store(trial, [*unstored, turn.model_copy(update=attempt)])
            unstored.clear()
            turns.append(turn)
            self._check_answering(plan.candidate, turn)
            if cue.charged_usd and not self._may_go_on(plan):
                return None  # before the user's next message is paid for

    async def _play_turn(
        self,
        trial: PendingTrial,
        turns: list[ReplayedTurn],
        cue: UserTurn,
        candidate: Candidate,
        player: CandidateRunner,
    ) -> TurnResult:
        job = next_job(trial.plan, turns, cue, candidate, self._config)
        # Turns under load must not wait for one another, so each gets its share of what is left.
        likely_usd, most_usd = 0.0, job.max_cost_usd
        if at_once := trial.scenario.at_once:
            if (share_usd := self._budget.share_usd(at_once)) is None:
                likely_usd = math.inf
            else:
                most_usd = min(most_usd, share_usd)
        played = await play_within(
            self._budget, candidate, player.play, job, likely_usd=likely_usd, most_usd=most_usd
        )
        if played.result == "skipped":  # the worker could not start, so nothing is known or paid
            raise InputError(f"{trial.plan.candidate} cannot be played: {played.reason}")
        return played

    def _as_turn(self, number: int, cue: UserTurn, played: TurnResult) -> ReplayedTurn:
        ended_ns = time.time_ns()
        return ReplayedTurn(
            number=number,
            cue=cue.model_copy(update={"message": self._mask(cue.message)}),
            error=self._mask(played.reason or "no answer") if played.result == "failed" else None,
            reply=self._mask(played.reply),
            play=masked_play(played.play, self._mask),
            started_ns=ended_ns - played.duration_ns,
            ended_ns=ended_ns,
            charged_usd=played.charged_usd,
            is_estimate=played.is_estimate,
        )

    def _count(self, paid: UserTurn | TrialEnding | TurnResult | UserUnavailable) -> None:
        self._tally.spent_usd += paid.charged_usd
        self._tally.is_estimate |= paid.is_estimate

    async def _give_up(
        self,
        trial: PendingTrial,
        unstored: Sequence[ReplayRecord],
        *paid: UserTurn | TurnResult | UserUnavailable,
    ) -> None:
        """Store what an unfinished turn cost, so that the next command counts it too."""
        if usd := sum(each.charged_usd for each in paid):
            is_estimate = any(each.is_estimate for each in paid)
            record = Interruption(time_ns=time.time_ns(), charged_usd=usd, is_estimate=is_estimate)
            await self._store(trial, [*unstored, record])

    async def _store(self, trial: PendingTrial, records: Sequence[ReplayRecord]) -> None:
        facts = [replay_fact(each, trial.trial_id, trial.plan.case.id) for each in records]
        await asyncio.wrap_future(self._committer.submit(facts))

    def _check_answering(self, name: str, turn: ReplayedTurn) -> None:
        """A wrong key or address would otherwise fail every trial."""
        if not is_unanswered(turn):
            self._has_answered.add(name)
        elif name not in self._has_answered:
            self._unanswered[name] += 1
            if self._unanswered[name] == _MAX_UNANSWERED:
                self._tally.stopped = (
                    f"{name} answered none of {_MAX_UNANSWERED} turns ({turn.error}); "
                    "mend that, and go on with --retry-failed"
                )


async def all_or_none(work: Sequence[Coroutine[Any, Any, None]]) -> None:
    """The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as failed:
        raise failed.exceptions[0] from None
