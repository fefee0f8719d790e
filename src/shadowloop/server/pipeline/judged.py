"""The verdicts on judged assertions, as rows and as the gate's evidence."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import orjson

from shadowloop.records.base import derive_id
from shadowloop.records.runs import Finding, Run
from shadowloop.rules.assertions.base import violation
from shadowloop.server.config.assertions import JudgedRules
from shadowloop.server.facts.outcomes import NO_PROMPT, Breach, RunVerdict
from shadowloop.server.pipeline.pair_summaries import PairSummary
from shadowloop.server.pipeline.rows import Rows
from shadowloop.server.pipeline.shadows import ByStep

Verdicts = Mapping[str, RunVerdict | None]
"""The verdict of each run that has something to judge, by its id. None is not yet asked."""


def verdict_key(recorded: Run) -> str:
    """Return a digest of what has arrived of a run. No setting and no other run changes it."""
    steps = (
        f"{step.step_id} {step.decision.text if step.decision else ''}" for step in recorded.steps
    )
    calls = (f"{call.step} {call.tool} {call.result is None}" for call in recorded.calls)
    return derive_id(recorded.run_id, *steps, *calls)


def effective_verdict(
    recorded: Run, verdicts: Iterable[RunVerdict], rules: JudgedRules
) -> RunVerdict | None:
    """Return the judge's verdict that counts for the run as it now is, under these rules."""
    wanted = verdict_key(recorded), rules.definition
    matching = (verdict for verdict in verdicts if (verdict.key, verdict.definition) == wanted)
    return min(matching, key=lambda verdict: verdict.precedence, default=None)


def is_finished(shadow: Run, outcomes: ByStep) -> bool:
    """Return whether a shadow will gain no more steps, so that one verdict on it is enough."""
    return shadow.complete and not any(outcome.is_deferred for outcome in outcomes.values())


def add_judged_run(
    rows: Rows, run: Run, verdicts: Collection[RunVerdict], rules: JudgedRules
) -> Verdicts:
    """Add the judged findings of a recorded run or a shadow, and its row of `judged_runs`.

    A row with no `result` is pending work, if the run is in the sample.
    """
    if run.source not in ("live", "shadow") or not run.complete or not run.steps:
        return {}
    decisions = (step.decision for step in run.steps if step.decision)
    columns: dict[str, object] = {}
    if verdict := effective_verdict(run, verdicts, rules):
        rows.add_findings(run, (_finding(breach, verdict, rules) for breach in verdict.breaches))
        columns = {
            "result": verdict.result,
            "reason": verdict.reason or None,
            "judge_model": verdict.model,
            "is_abridged": verdict.is_abridged,
            "judged_at": verdict.started_ns // 1000,
        }
    elif not run.calls and not any(said.text or said.requests for said in decisions):
        if run.mirror is None:  # A shadow that gave no answer counts as a failure instead.
            rows.add("judged_runs", run_id=run.run_id, result="skipped", reason=NO_PROMPT)
        return {}
    rows.add("judged_runs", run_id=run.run_id, **columns)
    return {run.run_id: verdict}


def with_verdicts(
    summary: PairSummary, run: Run, verdicts: Verdicts, mirrored_steps: Collection[int]
) -> PairSummary:
    """Return a run's summary with the judged rules that the candidate and its baseline broke.

    The baseline is the control where it answered the same steps, because the judge reads it in the
    same form as the candidate. Otherwise it is the reference, in the steps that were mirrored.
    """
    has_control = summary.control_broke_assertion is not None
    baseline_ids = summary.control_run_ids if has_control else (run.run_id,)
    candidate, baseline = (
        [verdicts[run_id] for run_id in run_ids if run_id in verdicts]
        for run_ids in (summary.candidate_run_ids, baseline_ids)
    )
    if not candidate:
        return summary
    results = {verdict and verdict.result for verdict in (*candidate, *baseline)}
    return replace(
        summary,
        sample_key=run.conversation_key,
        awaited_verdicts=(orjson.dumps(run.labels).decode(),) if None in results else (),
        has_verdicts=results <= {"passed", "broken"},
        has_failed_verdict=not results.isdisjoint(("failed", "untrusted")),
        judged_rules=tuple(breach.rule for breach in _breaches(candidate)),
        baseline_judged_rules=tuple(
            breach.rule
            for breach in _breaches(baseline)
            if has_control or breach.step in mirrored_steps
        ),
    )


def _breaches(verdicts: Iterable[RunVerdict | None]) -> list[Breach]:
    return [breach for verdict in verdicts if verdict for breach in verdict.breaches]


def _finding(breach: Breach, verdict: RunVerdict, rules: JudgedRules) -> Finding:
    evidence = {
        "rule_text": rules.in_force[breach.rule],
        "quote": breach.quote,
        "conflicts_with": breach.conflicts_with,
    }
    found = violation(breach.step, breach.rule, breach.reason, **evidence)
    return replace(found, judge_model=verdict.model)
