"""Turning a replay's facts into rows. Each trial is a run of source `replay`, and is graded."""

from dataclasses import replace

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.runs import RULES, Run, Status
from shadowloop.server.comparison.grading import EvaluatedTurn, evaluate_turn, grade
from shadowloop.server.config.root import AgentConfig, Config
from shadowloop.server.facts.replays import TrialPlan
from shadowloop.server.normalize.steps import known_total
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.traces import ReplayLog


def criteria_digest(plan: TrialPlan) -> str:
    """Return a digest of what may be edited in a case without playing it again."""
    return derive_id(plan.case.model_dump_json(include={"split", "labels", "criteria"}))


def add_replay_rows(rows: Rows, trace_id: str, log: ReplayLog, config: Config) -> None:
    """Add the rows of a replay's plan, or of one of its trials."""
    if replay := log.replay:
        rows.add(
            "replays",
            replay_id=trace_id,
            agent=replay.agent,
            suite=replay.suite,
            seed=replay.seed,
            started_at=log.received_ns // 1000,
        )
        for candidate, conditions in replay.trials.items():
            for condition, trial_ids in conditions.items():
                for run_id in trial_ids:
                    member = {"candidate": candidate, "condition": condition, "run_id": run_id}
                    rows.add("replay_members", replay_id=trace_id, **member)
    elif plan := log.plan:
        _add_trial(rows, trace_id, plan, log, _with_order(config.agent(plan.agent), plan))


def _with_order(agent: AgentConfig, plan: TrialPlan) -> AgentConfig:
    """Return the agent's configuration with the case's own order assertions added."""
    order = (*agent.assertions.order, *plan.case.criteria.order)
    return agent.model_copy(
        update={"assertions": agent.assertions.model_copy(update={"order": order})}
    )


def _add_trial(
    rows: Rows, run_id: str, plan: TrialPlan, log: ReplayLog, agent: AgentConfig
) -> None:
    case, condition, played, finished = plan.case, plan.condition, log.turns, log.is_finished
    blank = Run(
        run_id=run_id,
        trace_id=run_id,
        agent=plan.agent,
        version=plan.candidate,
        received_ns=log.received_ns,
        source="replay",
        case=case.id,
        trial=plan.trial,
        labels={**case.labels, "condition": condition.name},
        declared_effects=case.effects,
    )
    turns = [evaluate_turn(plan, played[:n], turn, blank, agent) for n, turn in enumerate(played)]
    graded = grade(case.criteria, turns, agent)
    duration_s = sum(turn.duration_s for turn in turns)
    started_ns = played[0].started_ns if played else None
    run = replace(
        blank,
        started_ns=started_ns,
        ended_ns=started_ns + int(duration_s * 1e9) if started_ns and finished else None,
        complete=finished,
        status=_status(turns) if finished else None,
        success=graded.passed if finished else None,
        steps=tuple(step for turn in turns for step in turn.run.steps),
        calls=tuple(call for turn in turns for call in turn.run.calls),
        findings=tuple(finding for turn in turns for finding in turn.run.findings),
        input_length=sum(len(turn.cue.message) for turn in played),
    )
    rows.add_run(run, agent.breaker)
    failures = [failure._asdict() for failure in graded.failures]
    rows.add(
        "replay_trials",
        run_id=run_id,
        agent=plan.agent,
        candidate=plan.candidate,
        definition=plan.definition,
        case_id=case.id,
        split=case.split,
        kind=condition.kind,
        condition=condition.name,
        level=condition.level,
        trial=plan.trial,
        finished=finished,
        passed=run.success,
        completed=graded.completed if finished else None,
        failures=orjson.dumps(failures).decode() if finished else None,
        faults=sum(len(turn.faulted) for turn in turns),
        outcome=graded.outcome,
        improvised_reads=sum(c.answer == "stand_in" and c.effect == "read" for c in run.calls),
        turns=len(turns),
        duration_s=duration_s,
        cost_usd=known_total([step.cost_usd for step in run.steps]),
        charged_usd=log.charged_usd,
        is_estimate=log.is_estimate,
        criteria=criteria_digest(plan),
    )
    for turn, correct, outcome in zip(turns, graded.correct, graded.outcomes, strict=True):
        rows.add(
            "replay_turns",
            run_id=run_id,
            turn=turn.depth,
            steps_before=turn.steps_before,
            first_step=turn.run.steps[0].number if turn.run.steps else None,
            is_probe=bool(turn.played.cue.expects),
            correct=correct if finished else None,
            duration_s=turn.duration_s,
            error=turn.played.error,
            faults=len(turn.faulted),
            outcome=outcome,
        )


def _status(turns: list[EvaluatedTurn]) -> Status:
    failed = [turn for turn in turns if turn.played.error]
    stopped = any(finding.rule in RULES for turn in failed for finding in turn.played.play.findings)
    return "tripped" if stopped else "error" if failed else "ok"
