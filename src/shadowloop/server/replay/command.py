"""`replay`: plan the trials, play those that the store does not hold, and say how far it came."""

import asyncio
import difflib
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

from filelock import Timeout

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, StoreError
from shadowloop.records.prices import DEFAULT_BUDGET_USD
from shadowloop.server.candidates.budget import ReplayBudget
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import ConditionKind, Replay, TrialPlan, replay_fact
from shadowloop.server.facts.suites import Suite
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.replays import criteria_digest
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.replay.conditions import CONDITIONS
from shadowloop.server.replay.runners import player_for
from shadowloop.server.replay.scenarios import CandidateRunner, Scenario, ScenarioContext
from shadowloop.server.replay.trials import (
    PendingTrial,
    TrialCounts,
    TrialRunner,
    all_or_none,
    read_progress,
)
from shadowloop.server.shadowing.jobs import compacting
from shadowloop.server.storage.fact_writer import Committer, FactWriter

log = logging.getLogger(__name__)

MAX_TRIALS = 200_000
_PROGRESS_S = 5.0


@dataclass(frozen=True)
class ReplayRequest:
    """Without `candidates`, it takes all. Without `concurrency`, each has its own.

    Without `budget_usd`, the budget is the default for each candidate.
    """

    suite: Suite
    candidates: Sequence[str] = ()
    conditions: Sequence[ConditionKind] = ("clean",)
    trials: int = 8
    stress_trials: int = 1
    seed: int = 0
    concurrency: int | None = None
    budget_usd: float | None = None
    retry_failed: bool = False


def replay(warehouse: Warehouse, request: ReplayRequest) -> tuple[str, TrialCounts]:
    """Gives the replay's id. The same request again goes on where this one stopped."""
    agent = request.suite.agent
    candidates = choose_candidates(warehouse.config, agent, request.candidates)
    try:
        with (
            warehouse.store.lock(f"replay-{derive_id(agent)}").acquire(blocking=False),
            FactWriter(warehouse.store) as writer,
        ):
            with Committer(writer) as committer, compacting(writer):
                done = asyncio.run(_replay(warehouse, request, candidates, committer))
            writer.tidy()
    except Timeout:
        raise StoreError(f'another `replay` of "{agent}" is using this store') from None
    catch_up(warehouse)
    return done


def choose_candidates(config: Config, agent: str, names: Sequence[str]) -> dict[str, Candidate]:
    known = config.agent(agent).candidates
    advice = f"add [agents.{agent}.candidates.NAME] with a model or an entry"
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            if near:
                advice = f'did you mean "{near[0]}"?'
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
    async with AsyncExitStack() as closing:
        setup = ScenarioContext(
            warehouse,
            request.suite,
            request.trials,
            request.stress_trials,
            request.seed,
            closing,
            budget,
        )
        kinds = [kind for kind in CONDITIONS if kind in request.conditions]
        scenarios = [scenario for kind in kinds for scenario in CONDITIONS[kind](setup)]
        planned = list(_plan(request, candidates, scenarios))
        trial_ids = [each.trial_id for each in planned]
        stored = read_progress(warehouse, trial_ids, retry_failed=request.retry_failed)
        planned = [replace(each, stored=stored.get(each.trial_id)) for each in planned]
        due = [each for each in planned if not (each.stored and each.stored.finished)]
        players = {}
        for name in sorted({each.plan.candidate for each in due}):
            players[name] = player_for(candidates[name], warehouse.config)
            closing.push_async_callback(players[name].close)
        await all_or_none([player.prepare() for player in players.values()])

        begun = _as_replay(request, planned)
        regraded = [
            replay_fact(each.plan, each.trial_id, each.plan.case.id)
            for each in planned
            if each.stored and each.stored.criteria != criteria_digest(each.plan)
        ]
        committer.submit([replay_fact(begun, begun.replay_id, begun.replay_id), *regraded]).result()

        spent_usd = sum(each.charged_usd for each in stored.values())
        budget.resume(spent_usd, max((each.usd_per_turn for each in stored.values()), default=0))
        is_estimate = any(each.is_estimate for each in stored.values())
        tally = TrialCounts(len(planned), len(planned) - len(due), spent_usd, is_estimate)
        runner = TrialRunner(warehouse.config, committer, tally, budget)
        watching = asyncio.create_task(_watch(tally))
        try:
            await _play(runner, due, candidates, players, request.concurrency)
        finally:
            watching.cancel()
        if budget.has_refused:
            tally.stopped = f"the next turn could cost more than is left: {budget}"
            if "load" in kinds:
                tally.stopped += ". Under load, each conversation gets an equal share of the rest"
        return begun.replay_id, tally


def _plan(
    request: ReplayRequest, candidates: Mapping[str, Candidate], scenarios: Sequence[Scenario]
) -> Iterator[PendingTrial]:
    """A round of every case comes before the next, so a replay that is cut short is still even."""
    total = len(candidates) * sum(len(each.cases) * each.trials for each in scenarios)
    if total > MAX_TRIALS:
        raise InputError(f"that is {total:,} trials, and a replay takes at most {MAX_TRIALS:,}")
    definitions = {name: candidate.definition for name, candidate in candidates.items()}
    for trial in range(max((each.trials for each in scenarios), default=0)):
        for scenario in (each for each in scenarios if trial < each.trials):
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
    for each in planned:
        trials[each.plan.candidate][each.plan.condition.name].append(each.trial_id)
    suite = request.suite
    named = {"agent": suite.agent, "suite": suite.name, "seed": request.seed}
    return Replay.model_validate({**named, "trials": trials})


async def _play(
    runner: TrialRunner,
    due: Sequence[PendingTrial],
    candidates: Mapping[str, Candidate],
    players: Mapping[str, CandidateRunner],
    concurrency: int | None,
) -> None:
    together: dict[str, list[PendingTrial]] = defaultdict(list)
    alone: dict[tuple[str, str], list[PendingTrial]] = defaultdict(list)
    for each in due:
        name = each.plan.candidate
        (alone[name, each.plan.condition.name] if each.scenario.at_once else together[name]).append(
            each
        )
    await all_or_none(
        [
            runner.play(
                own, candidates[name], players[name], concurrency or candidates[name].concurrency
            )
            for name, own in together.items()
        ]
    )
    for (name, _), own in alone.items():
        scenario, candidate = own[0].scenario, candidates[name]
        async with AsyncExitStack() as closing:
            player = scenario.player(candidate) if scenario.player else players[name]
            if scenario.player:
                closing.push_async_callback(player.close)
                await player.prepare()
            await runner.play(own, candidate, player, scenario.at_once or 1)


async def _watch(tally: TrialCounts) -> None:
    while True:
        log.info("%s", tally)
        await asyncio.sleep(_PROGRESS_S)
