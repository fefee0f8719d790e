"""Play a replay's trials. Each turn is stored as it ends, so that none is paid for twice."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.budgets import cost_clause
from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError
from shadowloop.records.replays import (
    Cue,
    Ending,
    Interruption,
    Plan,
    ReplayedTurn,
    ReplayRecord,
    replay_fact,
)
from shadowloop.replay.jobs import next_job
from shadowloop.replay.progress import Stored, is_unanswered
from shadowloop.replay.scenarios import Player, Scenario, UserUnavailable
from shadowloop.sdk.shadowing.jobs import Played
from shadowloop.shadow.budget import ReplayBudget
from shadowloop.shadow.budgeted_turn import play_within
from shadowloop.shadow.turn_mirror import masked_play
from shadowloop.store.committer import Committer

log = logging.getLogger(__name__)

_MOST_UNANSWERED = 10


@dataclass(frozen=True)
class Due:
    """A trial that is not finished. `stored` is None before it began."""

    trial_id: str
    plan: Plan
    scenario: Scenario
    stored: Stored | None = None


@dataclass
class Tally:
    """`stopped` says why trials are left."""

    planned: int
    finished: int
    spent_usd: float
    is_estimate: bool = False
    stopped: str | None = None

    def __str__(self) -> str:
        cost = cost_clause(self.spent_usd, is_estimate=self.is_estimate)
        return f"{self.finished:,} of {self.planned:,} trials done{cost}"


class Runner:
    def __init__(
        self, config: Config, committer: Committer, tally: Tally, budget: ReplayBudget
    ) -> None:
        self._config = config
        self._committer = committer
        self._tally = tally
        self._budget = budget
        self._mask = masker_for(config.privacy).text
        self._unanswered: Counter[str] = Counter()
        self._has_answered: set[str] = set()

    async def play(
        self, due: Sequence[Due], candidate: Candidate, player: Player, concurrency: int
    ) -> None:
        waiting = iter(due)

        async def work() -> None:
            for trial in waiting:
                if not self._may_go_on(trial.plan):
                    return
                await self._play_trial(trial, candidate, player)

        await all_or_none([work() for _ in range(min(concurrency, len(due)))])

    def _may_go_on(self, plan: Plan) -> bool:
        return not self._budget.has_refused and self._unanswered[plan.candidate] < _MOST_UNANSWERED

    async def _play_trial(self, trial: Due, candidate: Candidate, player: Player) -> None:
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
            if isinstance(cue, Ending):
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
        self, trial: Due, turns: list[ReplayedTurn], cue: Cue, candidate: Candidate, player: Player
    ) -> Played:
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

    def _as_turn(self, number: int, cue: Cue, played: Played) -> ReplayedTurn:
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

    def _count(self, paid: Cue | Ending | Played | UserUnavailable) -> None:
        self._tally.spent_usd += paid.charged_usd
        self._tally.is_estimate |= paid.is_estimate

    async def _give_up(
        self, trial: Due, unstored: Sequence[ReplayRecord], *paid: Cue | Played | UserUnavailable
    ) -> None:
        """Store what an unfinished turn cost, so that the next command counts it too."""
        if usd := sum(each.charged_usd for each in paid):
            is_estimate = any(each.is_estimate for each in paid)
            record = Interruption(time_ns=time.time_ns(), charged_usd=usd, is_estimate=is_estimate)
            await self._store(trial, [*unstored, record])

    async def _store(self, trial: Due, records: Sequence[ReplayRecord]) -> None:
        facts = [replay_fact(each, trial.trial_id, trial.plan.case.id) for each in records]
        await asyncio.wrap_future(self._committer.submit(facts))

    def _check_answering(self, name: str, turn: ReplayedTurn) -> None:
        """A wrong key or address would otherwise fail every trial."""
        if not is_unanswered(turn):
            self._has_answered.add(name)
        elif name not in self._has_answered:
            self._unanswered[name] += 1
            if self._unanswered[name] == _MOST_UNANSWERED:
                self._tally.stopped = (
                    f"{name} answered none of {_MOST_UNANSWERED} turns ({turn.error}); "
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
