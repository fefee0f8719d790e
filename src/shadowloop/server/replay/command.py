"""The `replay` command, which plans the trials and plays those that the store does not hold."""

import asyncio
import difflib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.prices import DEFAULT_BUDGET_USD
from shadowloop.server.candidates.budget import ReplayBudget
from shadowloop.server.candidates.runners import CandidateRunner
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import ConditionKind, Replay, TrialPlan, replay_fact
from shadowloop.server.facts.suites import Suite
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.replays import criteria_digest
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.conditions import CONDITIONS
from shadowloop.server.replay.runners import check_against_suite, runner_for, with_model
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext
from shadowloop.server.replay.trials import (
    PendingTrial,
    TrialCounts,
    TrialRunner,
    read_progress,
)
from shadowloop.server.shadowing.jobs import exclusive_committer, fail_fast
from shadowloop.server.storage.fact_writer import Committer

log = logging.getLogger(__name__)

MAX_TRIALS = 200_000
_PROGRESS_S = 5.0


@dataclass(frozen=True)
class ReplayRequest:
    """What to replay: the options of the `replay` command."""

    suite: Suite
    candidates: Sequence[str] = ()
    """The names of the candidates. If it is empty, all are played."""
    conditions: Sequence[ConditionKind] = ("clean",)
    trials: int = 8
    stress_trials: int = 1
    seed: int = 0
    concurrency: int | None = None
    """The trials at once for each candidate, or None for each one's own setting."""
    budget_usd: float | None = None
    """The budget for the whole replay, or None for the default amount for each candidate."""
    retry_failed: bool = False


def replay(warehouse: Warehouse, request: ReplayRequest) -> tuple[str, TrialCounts]:
    """Play the trials, and return the replay's id and its counts.

    The same request again goes on where this one stopped.
    """
    agent = request.suite.agent
    chosen = choose_candidates(warehouse.config, agent, request.candidates)
    candidates = {name: with_model(name, each, warehouse, agent) for name, each in chosen.items()}
    for name, candidate in candidates.items():
        check_against_suite(name, candidate, request.suite)
    busy = f'another `replay` of "{agent}" is using this store'
    with exclusive_committer(warehouse.store, f"replay-{derive_id(agent)}", busy) as committer:
        done = asyncio.run(_replay(warehouse, request, candidates, committer))
    catch_up(warehouse)
    return done


def choose_candidates(config: Config, agent: str, names: Sequence[str]) -> dict[str, Candidate]:
    """Return the named candidates, or else all. Raises `InputError` for a wrong name."""
    known = config.agent(agent).candidates
    advice = f"add [agents.{agent}.candidates.NAME] with a model or an entry"
    for name in names:
        if name not in known:
            close_matches = difflib.get_close_matches(name, known, n=1)
            if close_matches:
                advice = f'did you mean "{close_matches[0]}"?'
            elif known:
                advice = f"its candidates are {', '.join(sorted(known))}"
            raise InputError(f'agent "{agent}" has no candidate "{name}"; {advice}')
    if not known:
        raise InputError(f'agent "{agent}" has no candidates; {advice}')
    return {name: known[name] for name in sorted(names or known)}


async def _replay(
    warehouse: Warehouse,
    request: ReplayRequest,
    candidates: Mapping[str, Candidate],
    committer: Committer,
) -> tuple[str, TrialCounts]:
    default_usd = DEFAULT_BUDGET_USD * len(candidates)
    budget = ReplayBudget(default_usd if request.budget_usd is None else request.budget_usd)
    async with AsyncExitStack() as exit_stack:
        context = ScenarioContext(
            warehouse,
            request.suite,
            request.trials,
            request.stress_trials,
            request.seed,
            exit_stack,
            budget,
        )
        kinds = [kind for kind in CONDITIONS if kind in request.conditions]
        scenarios = [scenario for kind in kinds for scenario in CONDITIONS[kind](context)]
        planned = list(_plan(request, candidates, scenarios))
        trial_ids = [trial.trial_id for trial in planned]
        stored = read_progress(warehouse, trial_ids, retry_failed=request.retry_failed)
        planned = [replace(trial, stored=stored.get(trial.trial_id)) for trial in planned]
        pending = [trial for trial in planned if not (trial.stored and trial.stored.finished)]
        runners = {}
        for name in sorted({trial.plan.candidate for trial in pending}):
            runners[name] = runner_for(candidates[name], warehouse.config)
            exit_stack.push_async_callback(runners[name].close)
        async with fail_fast() as group:
            for runner in runners.values():
                group.create_task(runner.prepare())

        record = _as_replay(request, planned)
        regraded = [
            replay_fact(trial.plan, trial.trial_id, trial.plan.case.id)
            for trial in planned
            if trial.stored and trial.stored.criteria != criteria_digest(trial.plan)
        ]
        committer.submit(
            [replay_fact(record, record.replay_id, record.replay_id), *regraded]
        ).result()

        spent_usd = sum(progress.charged_usd for progress in stored.values())
        budget.resume(
            spent_usd, max((progress.usd_per_turn for progress in stored.values()), default=0)
        )
        is_estimate = any(progress.is_estimate for progress in stored.values())
        counts = TrialCounts(len(planned), len(planned) - len(pending), spent_usd, is_estimate)
        trial_runner = TrialRunner(warehouse.config, committer, counts, budget)
        progress_log = asyncio.create_task(_log_progress(counts))
        try:
            await _play(trial_runner, pending, candidates, runners, request.concurrency)
        finally:
            progress_log.cancel()
        if budget.has_refused:
            counts.stopped = f"the next turn could cost more than is left: {budget}"
            if "load" in kinds:
                counts.stopped += ". Under load, each conversation gets an equal share of the rest"
        return record.replay_id, counts


def _plan(
    request: ReplayRequest, candidates: Mapping[str, Candidate], scenarios: Sequence[Scenario]
) -> Iterator[PendingTrial]:
    """Yield the trials in rounds over all cases, so that an unfinished replay is still even."""
    total = len(candidates) * sum(len(scenario.cases) * scenario.trials for scenario in scenarios)
    if total > MAX_TRIALS:
        raise InputError(f"that is {total:,} trials, and a replay takes at most {MAX_TRIALS:,}")
    definitions = {name: candidate.definition for name, candidate in candidates.items()}
    for trial in range(max((scenario.trials for scenario in scenarios), default=0)):
        for scenario in (scenario for scenario in scenarios if trial < scenario.trials):
            for case in scenario.cases:
                for name, definition in definitions.items():
                    plan = TrialPlan(
                        agent=request.suite.agent,
                        candidate=name,
                        definition=definition,
                        case=case,
                        condition=scenario.condition,
                        trial=trial,
                        seed=request.seed,
                    )
                    yield PendingTrial(plan.trial_id, plan, scenario)


def _as_replay(request: ReplayRequest, planned: Sequence[PendingTrial]) -> Replay:
    trials: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for trial in planned:
        trials[trial.plan.candidate][trial.plan.condition.name].append(trial.trial_id)
    suite = request.suite
    named = {"agent": suite.agent, "suite": suite.name, "seed": request.seed}
    return Replay.model_validate({**named, "trials": trials})


async def _play(
    trial_runner: TrialRunner,
    pending: Sequence[PendingTrial],
    candidates: Mapping[str, Candidate],
    runners: Mapping[str, CandidateRunner],
    concurrency: int | None,
) -> None:
    """Play all candidates side by side, and then each scenario that must be played alone."""
    together: dict[str, list[PendingTrial]] = defaultdict(list)
    alone: dict[tuple[str, str], list[PendingTrial]] = defaultdict(list)
    for trial in pending:
        name = trial.plan.candidate
        if trial.scenario.concurrency:
            alone[name, trial.plan.condition.name].append(trial)
        else:
            together[name].append(trial)
    async with fail_fast() as group:
        for name, trials in together.items():
            candidate = candidates[name]
            limit = concurrency or candidate.concurrency
            group.create_task(trial_runner.play(trials, candidate, runners[name], limit))
    for (name, _), trials in alone.items():
        scenario, candidate = trials[0].scenario, candidates[name]
        async with AsyncExitStack() as exit_stack:
            runner = scenario.make_runner(candidate) if scenario.make_runner else runners[name]
            if scenario.make_runner:
                exit_stack.push_async_callback(runner.close)
                await runner.prepare()
            await trial_runner.play(trials, candidate, runner, scenario.concurrency or 1)


async def _log_progress(counts: TrialCounts) -> None:
    while True:
        log.info("%s", counts)
        await asyncio.sleep(_PROGRESS_S)
