"""Playing a replay's trials. Each turn is stored as it ends, so that none is paid for twice."""

import asyncio
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import orjson

from shadowloop.records.errors import InputError
from shadowloop.records.prices import cost_clause
from shadowloop.sdk.candidate.protocol import TurnResult
from shadowloop.server.analytics.queries import Row
from shadowloop.server.candidates.budget import ReplayBudget
from shadowloop.server.candidates.runners import CandidateRunner, mask_turn, play_within_budget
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
from shadowloop.server.replay.scenarios import Scenario, UserUnavailable, next_request
from shadowloop.server.shadowing.jobs import JobRunner
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)


_MAX_UNANSWERED = 10


@dataclass(frozen=True)
class ReplayProgress:
    """What the store holds of one trial. An unfinished one resumes after `turns`, as `attempt`."""

    criteria: str
    """The digest of the criteria that it was graded by."""
    finished: bool
    charged_usd: float
    is_estimate: bool
    usd_per_turn: float
    turns: tuple[ReplayedTurn, ...] = ()
    attempt: int = 0


@dataclass(frozen=True)
class PendingTrial:
    """A trial that is not finished. `stored` is None before it began."""

    trial_id: str
    plan: TrialPlan
    scenario: Scenario
    stored: ReplayProgress | None = None


@dataclass
class TrialCounts:
    """How far a replay has come, and what it has cost."""

    planned: int
    finished: int
    spent_usd: float
    is_estimate: bool = False
    stopped: str | None = None
    """Why some trials were left unfinished, if any were."""

    def __str__(self) -> str:
        cost = cost_clause(self.spent_usd, is_estimate=self.is_estimate)
        return f"{self.finished:,} of {self.planned:,} trials done{cost}"


def read_progress(
    warehouse: Warehouse, trial_ids: Collection[str], *, retry_failed: bool
) -> dict[str, ReplayProgress]:
    """Return the progress of those trials that have begun, by id.

    With `retry_failed`, a trial resumes at its first turn that got no answer.
    """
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
        if replay_log := trace.replay_log:
            kept = tuple(
                itertools.takewhile(
                    lambda turn: not (retry_failed and is_unanswered(turn)), replay_log.turns
                )
            )
            attempt = replay_log.attempt + (len(kept) < len(replay_log.turns))
            stored[trial_id] = replace(
                stored[trial_id],
                turns=kept,
                attempt=attempt,
                finished=replay_log.is_finished and attempt == replay_log.attempt,
            )
    return stored


def is_unanswered(turn: ReplayedTurn) -> bool:
    """Return whether a turn failed for no reason of the candidate's own, as in an outage.

    A turn that a limit stopped, or that an injected fault brought down, is a result.
    """
    play = turn.play
    return bool(turn.error) and not play.findings and not any(call.fault for call in play.calls)


class TrialRunner:
    """Plays trials turn by turn within the replay's budget, and stores each turn."""

    def __init__(
        self, config: Config, committer: Committer, counts: TrialCounts, budget: ReplayBudget
    ) -> None:
        self._config = config
        self._committer = committer
        self._counts = counts
        self._budget = budget
        self._mask = masker_for(config.privacy).text
        self._unanswered: Counter[str] = Counter()
        self._has_answered: set[str] = set()

    async def play(
        self,
        pending: Sequence[PendingTrial],
        candidate: Candidate,
        runner: CandidateRunner,
        concurrency: int,
    ) -> None:
        """Play one candidate's trials in order, until they or the budget run out."""
        trials = itertools.takewhile(lambda trial: self._may_continue(trial.plan), pending)
        jobs = (partial(self._play_trial, trial, candidate, runner) for trial in trials)
        await JobRunner(self._committer, concurrency).run_all(jobs)

    def _may_continue(self, plan: TrialPlan) -> bool:
        return not self._budget.has_refused and self._unanswered[plan.candidate] < _MAX_UNANSWERED

    async def _play_trial(
        self, trial: PendingTrial, candidate: Candidate, runner: CandidateRunner
    ) -> None:
        """Play a trial from its last stored turn, until it ends or the replay must stop."""
        if not self._may_continue(trial.plan):  # That may have changed while it waited for a slot.
            return None
        plan, turns = trial.plan, list(trial.stored.turns if trial.stored else ())
        attempt = {"attempt": trial.stored.attempt if trial.stored else 0}
        unstored: list[ReplayRecord] = [] if trial.stored else [plan]
        while True:
            try:
                user_turn = await trial.scenario.script(plan, turns)
            except UserUnavailable as error:
                self._count(error)
                self._counts.stopped = f"the model that plays the user failed: {error}"
                return await self._interrupt(trial, unstored, error)
            self._count(user_turn)
            if isinstance(user_turn, TrialEnding):
                await self._store(
                    trial,
                    [*unstored, user_turn.model_copy(update={"turns": len(turns), **attempt})],
                )
                self._counts.finished += 1
                return None
            if not user_turn.charged_usd and not self._may_continue(plan):
                return None
            played = await self._play_turn(trial, turns, user_turn, candidate, runner)
            self._count(played)
            if played.result == "over_budget":
                return await self._interrupt(trial, unstored, user_turn, played)
            turn = self._as_turn(len(turns), user_turn, played)
            await self._store(trial, [*unstored, turn.model_copy(update=attempt)])
            unstored.clear()
            turns.append(turn)
            self._check_answering(plan.candidate, turn)
            if user_turn.charged_usd and not self._may_continue(plan):
                return None  # Stop before the user's next message is paid for.

    async def _play_turn(
        self,
        trial: PendingTrial,
        turns: list[ReplayedTurn],
        user_turn: UserTurn,
        candidate: Candidate,
        runner: CandidateRunner,
    ) -> TurnResult:
        request = next_request(trial.plan, turns, user_turn, candidate, self._config)
        # Turns under load must not wait for one another, so each gets its share of what is left.
        likely_usd, max_usd = 0.0, request.max_cost_usd
        if concurrency := trial.scenario.concurrency:
            if (share_usd := self._budget.share_usd(concurrency)) is None:
                likely_usd = math.inf
            else:
                max_usd = min(max_usd, share_usd)
        played = await play_within_budget(
            self._budget, candidate, runner, request, likely_usd=likely_usd, max_usd=max_usd
        )
        if played.result == "skipped":  # The worker or the endpoint is not set up for it.
            raise InputError(f"{trial.plan.candidate} cannot be played: {played.reason}")
        return played

    def _as_turn(self, number: int, user_turn: UserTurn, played: TurnResult) -> ReplayedTurn:
        ended_ns = time.time_ns()
        return ReplayedTurn(
            number=number,
            cue=user_turn.model_copy(update={"message": self._mask(user_turn.message)}),
            error=self._mask(played.reason or "no answer") if played.result == "failed" else None,
            reply=self._mask(played.reply),
            play=mask_turn(played.play, self._mask),
            started_ns=ended_ns - played.duration_ns,
            ended_ns=ended_ns,
            charged_usd=played.charged_usd,
            is_estimate=played.is_estimate,
        )

    def _count(self, paid: UserTurn | TrialEnding | TurnResult | UserUnavailable) -> None:
        self._counts.spent_usd += paid.charged_usd
        self._counts.is_estimate |= paid.is_estimate

    async def _interrupt(
        self,
        trial: PendingTrial,
        unstored: Sequence[ReplayRecord],
        *paid: UserTurn | TurnResult | UserUnavailable,
    ) -> None:
        """Store what an unfinished turn cost, so that the next command counts it too."""
        if usd := sum(charge.charged_usd for charge in paid):
            is_estimate = any(charge.is_estimate for charge in paid)
            record = Interruption(time_ns=time.time_ns(), charged_usd=usd, is_estimate=is_estimate)
            await self._store(trial, [*unstored, record])

    async def _store(self, trial: PendingTrial, records: Sequence[ReplayRecord]) -> None:
        facts = [replay_fact(record, trial.trial_id, trial.plan.case.id) for record in records]
        await asyncio.wrap_future(self._committer.submit(facts))

    def _check_answering(self, name: str, turn: ReplayedTurn) -> None:
        """Stop a candidate that never answers. A wrong key or address would fail every trial."""
        if not is_unanswered(turn):
            self._has_answered.add(name)
        elif name not in self._has_answered:
            self._unanswered[name] += 1
            if self._unanswered[name] == _MAX_UNANSWERED:
                self._counts.stopped = (
                    f"{name} answered none of {_MAX_UNANSWERED} turns ({turn.error}); "
                    "mend that, and go on with --retry-failed"
                )


def _lacks_an_answer(row: Row) -> bool:
    return any(failure["criterion"] == "answer" for failure in orjson.loads(row["failures"]))
